"""Writes the GGUF models of random weights that a peer is timed on."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import QuantMatrix

HEAD_DIM = 128
_VOCABULARY = 512


class ModelWriter:
    """Begins a model with a tiny vocabulary and one attention head. The caller adds the tensors of its layers."""

    def __init__(self, path: Path, architecture: str, hidden: int, sizes: dict[str, int]) -> None:
        self._path = path
        self._chunks_by_tensor: list[Iterable[NDArray[Any]]] = []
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

    def add(self, name: str, tensor: NDArray[np.float32], suffix: str = ".weight") -> None:
        """Adds a tensor of floats."""
        self.gguf.add_tensor_info(name + suffix, tensor.shape, tensor.dtype, tensor.nbytes)
        self._chunks_by_tensor.append([tensor])

    def add_matrix(self, name: str, outputs: int, inputs: int) -> None:
        """Adds a random Q8_0 matrix."""
        matrix = synthetic.matrix(self.random, outputs, inputs)
        self._add_quantized(name, matrix, chunks=[matrix.data])

    def add_experts(self, name: str, stack: QuantMatrix) -> None:
        """Adds a stack of matrices. They are written one by one, so a stack that repeats one matrix takes no memory."""
        self._add_quantized(name, stack, chunks=stack.data)
        if stack.row_scales is not None:
            self.add(name, stack.row_scales[:, 0].copy(), suffix=".scale")  # GGUF has one for each expert.

    def finish(self) -> Path:
        """Writes the file, and returns its path."""
        self.gguf.write_header_to_file()
        self.gguf.write_kv_data_to_file()
        self.gguf.write_ti_data_to_file()
        self.gguf.close()
        with self._path.open("ab") as file:
            for chunks in self._chunks_by_tensor:
                self.gguf.write_padding(file, file.tell())
                file.writelines(chunks)
            self.gguf.write_padding(file, file.tell())
        return self._path

    def _add_quantized(self, name: str, matrix: QuantMatrix, chunks: Iterable[NDArray[np.uint8]]) -> None:
        # Given the shape in bytes, the library would look the type up in its own table, which lacks Q2_0.
        shape = (*matrix.data.shape[:-1], matrix.columns)
        self.gguf.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), matrix.data.nbytes, matrix.kind)
        self._chunks_by_tensor.append(chunks)
