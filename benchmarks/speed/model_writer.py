"""Writes the GGUF models of random weights that a peer is timed on."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights import synthetic

HEAD_DIM = 128
_VOCABULARY = 512


class ModelWriter:
    """Begins a model with a tiny vocabulary and one attention head. The caller adds the tensors of its layers."""

    def __init__(self, path: Path, architecture: str, hidden: int, sizes: dict[str, int]) -> None:
        self._path = path
        self.random = np.random.default_rng(0)
        self.gguf = gguf.GGUFWriter(path, architecture)
        self.gguf.add_tokenizer_model("no_vocab")
        self.gguf.add_layer_norm_rms_eps(1e-6)
        common_sizes = {
            "vocab_size": _VOCABULARY,
            "context_length": 4096,
            "embedding_length": hidden,
            "attention.head_count": 1,
            "attention.head_count_kv": 1,
            "attention.key_length": HEAD_DIM,
            "attention.value_length": HEAD_DIM,
        }
        for key, size in (common_sizes | sizes).items():
            self.gguf.add_uint32(f"{architecture}.{key}", size)
        # The embeddings outweigh what the layers add, so that tokens spread evenly over any experts.
        self.add("token_embd", 100 * self.random.standard_normal((_VOCABULARY, hidden), np.float32))
        self.add("output_norm", np.ones(hidden, np.float32))
        self.add_matrix("output", _VOCABULARY, hidden)

    def add(self, name: str, tensor: NDArray[Any], quant_type: gguf.GGMLQuantizationType | None = None) -> None:
        """Adds a tensor of floats or, with `quant_type`, of that type's bytes."""
        self.gguf.add_tensor(f"{name}.weight", tensor, raw_dtype=quant_type)

    def add_matrix(self, name: str, outputs: int, inputs: int) -> None:
        """Adds a random Q8_0 matrix."""
        self.add(name, synthetic.matrix(self.random, outputs, inputs).data, gguf.GGMLQuantizationType.Q8_0)

    def finish(self) -> Path:
        """Writes the file, and returns its path."""
        self.gguf.write_header_to_file()
        self.gguf.write_kv_data_to_file()
        self.gguf.write_tensors_to_file()
        self.gguf.close()
        return self._path
