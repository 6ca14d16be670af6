"""The `exact` recipe: a GGUF model served as it is, behind the face of a bundle that has no residuals."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Kind

from rapidmoe.models.source import ExpertMatrix, LazyTensor, SourceModel, read_whole
from rapidmoe.moe.profile import Profile
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store import layout
from rapidmoe.store.bundle import EMBEDDING, HEAD, Bundle, layer_file
from rapidmoe.store.model_store import ModelSpec, ModelStore
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.blocks import Q8_0, QuantMatrix, quantize_matrix
from rapidmoe.weights.files import Part
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.planes import BlockFormat, Planes
from rapidmoe.weights.quant_types import QUANT_TYPES
from rapidmoe.weights.source import Source

_NATIVE = {kind.name: kind for kind in QUANT_TYPES}


@dataclass(frozen=True)
class _Experts:
    format: BlockFormat
    matrices: Sequence[Sequence[ExpertMatrix]]  # by expert: gate, up and down

    @property
    def count(self) -> int:
        return len(self.matrices)

    def planes(self, expert: int) -> Planes:
        stored = [
            matrix.stored() if matrix.tensor.kind == kind.name else quantize_matrix(matrix.read()).data
            for kind, matrix in zip(self.format.kinds, self.matrices[expert], strict=True)
        ]
        return self.format.from_gguf_bytes(stored)


class GgufStore(ModelStore):
    """Opening reads only headers. A type that has no kernels becomes Q8_0, as does every matrix but the experts'."""

    def __init__(self, source: Source, name: str) -> None:
        if not isinstance(source, GgufModel):
            raise RapidMoEError(
                f"--recipe exact serves a GGUF as it is, and {name} is a checkpoint. Name a GGUF of it, or leave the "
                "recipe out to convert it."
            )
        self.name, self.path, self._model = name, source.path, SourceModel(source)
        self.config = config = self._model.config
        if config.expert_width % 32:
            raise RapidMoEError(f"--recipe exact needs experts of a multiple of 32 neurons, not {config.expert_width}.")
        self._experts = {layer: self._layer_experts(layer) for layer in config.moe_layers}
        self.spec = ModelSpec(config, "exact", tuple(each.format.kinds for each in self._experts.values()))

    def widening(self) -> str | None:
        """A notice, if any experts are not held as the file has them."""
        if not (widened := list(self._widened())):
            return None
        kinds = sorted({matrix.tensor.kind for matrix in widened})
        stored = sum(matrix.rows * matrix.tensor.row_bytes for matrix in widened)
        held = sum(matrix.rows * QUANT_TYPES[Q8_0].row_bytes(matrix.tensor.shape[-1]) for matrix in widened)
        return (
            f"Experts of type {' and '.join(kinds)} have no kernels, so they are rounded to Q8_0 as they load. "
            f"They take {held / 1e6:,.1f} MB, where the file has {stored / 1e6:,.1f} MB."
        )

    def part(self, name: str) -> Part:
        model, config = self._model, self.config
        if name == EMBEDDING:
            return _part({"embedding": model.embedding}, layout.embedding_slots(config), {})
        if name == HEAD:
            return _part(model.head, layout.head_slots(config), {})
        layer = [layer_file(layer) for layer in range(config.layers)].index(name)
        experts = {"base": self._experts[layer]} if layer in config.moe_layers else {}
        return _part(model.layers[layer], layout.layer_slots(config, layer), experts)

    def bases(self, layer: int) -> Part:
        return Part({}, {}, {"base": self._experts[layer]})

    def residuals(self, layer: int) -> None:
        return None

    def residual_format(self, layer: int) -> None:
        return None

    def extents(self, layer: int) -> list[tuple[Path, int, int]]:
        own = (each for each in self._model.source.tensors.values() if each.name.startswith(f"blk.{layer}."))
        return [(tensor.path, tensor.offset, tensor.rows * tensor.row_bytes) for tensor in own]

    def profile(self) -> Profile:
        """Its thresholds select nothing that is not already whole."""
        top_k, layers = self.config.top_k, len(self.config.moe_layers)
        return Profile(top_k, [0, top_k], [[1.0, 0.0]] * layers, [1.0] * layers)

    def tokenizer(self) -> Tokenizer:
        return self._model.source.tokenizer()

    def _layer_experts(self, layer: int) -> _Experts:
        def held_as(matrices: Sequence[ExpertMatrix]) -> Kind:
            kind, *others = {matrix.tensor.kind for matrix in matrices}
            return Q8_0 if others else _NATIVE.get(kind, Q8_0)

        config, matrices = self.config, self._model.experts[layer]
        gate, up, down = map(held_as, zip(*matrices, strict=True))
        return _Experts(BlockFormat(config.expert_width, config.hidden, (gate, up, down)), matrices)

    def _widened(self) -> Iterator[ExpertMatrix]:
        for experts in self._experts.values():
            for matrices in experts.matrices:
                pairs = zip(experts.format.kinds, matrices, strict=True)
                yield from (matrix for kind, matrix in pairs if matrix.tensor.kind != kind.name)


def _part(tensors: Mapping[str, LazyTensor], slots: layout.TensorSpecs, experts: Mapping[str, _Experts]) -> Part:
    def matrix(name: str) -> QuantMatrix:
        out, first = np.empty(slots[name].size_bytes, np.uint8).reshape(slots[name].shape[0], -1), 0
        for read in tensors[name]:
            rows = quantize_matrix(read()).data
            out[first : first + len(rows)], first = rows, first + len(rows)
        return QuantMatrix(kind=Q8_0, data=out, columns=slots[name].shape[-1])

    matrices = {name: matrix(name) for name, slot in slots.items() if slot.kind == Q8_0}
    arrays = {name: read_whole(tensors[name]).reshape(slots[name].shape) for name in slots if name not in matrices}
    return Part(matrices, arrays, experts)


def open_store(path: Path, releases_files: bool = False) -> ModelStore:
    """For the launcher's children. It has opened the model before them, and said what there is to say."""
    logging.getLogger("rapidmoe.models").setLevel(logging.ERROR)
    model = Bundle(path) if path.is_dir() else GgufStore(GgufModel(path), path.name)
    model.releases_files = releases_files
    return model
