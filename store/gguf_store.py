"""Serves a GGUF model as it is, for the `exact` recipe. To the workers it looks like a bundle without residuals."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Kind

from rapidmoe.layers.spec import GROUP_SIZE, LazyTensors, TensorSpecs, is_matrix
from rapidmoe.models.common.source import SourceModel
from rapidmoe.moe.profile import Profile
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import EMBEDDING, HEAD, Bundle, layer_file
from rapidmoe.store.model_store import Extent, ModelSpec, ModelStore
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.blocks import Q8_0, QuantMatrix, quantize_matrix
from rapidmoe.weights.files import Part
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.lazy_tensor import LazyTensor, RowRange
from rapidmoe.weights.planes import BlockFormat, Planes
from rapidmoe.weights.quant_types import QUANT_TYPES
from rapidmoe.weights.source import Source
from rapidmoe.weights.tensor_spec import TensorSpec

_TYPES_WITH_KERNELS = {kind.name: kind for kind in QUANT_TYPES}


@dataclass(frozen=True)
class _GgufExperts:
    """Reads one layer's routed experts from the file, an expert at a time."""

    format: BlockFormat
    matrices: Sequence[Sequence[RowRange]]  # Each expert has its gate, up and down here.

    @property
    def count(self) -> int:
        return len(self.matrices)

    def planes(self, expert: int) -> Planes:
        """Reads one expert in the kernels' layout. A matrix that is not of the format's type is rounded to Q8_0."""
        blocks = [
            matrix.stored() if matrix.tensor.kind == kind.name else quantize_matrix(matrix.read()).data
            for kind, matrix in zip(self.format.kinds, self.matrices[expert], strict=True)
        ]
        return self.format.from_gguf_bytes(blocks)

    def widened_matrices(self) -> Iterator[RowRange]:
        """Yields the matrices that are rounded to Q8_0 as they load, because the file's type cannot be served."""
        for expert_matrices in self.matrices:
            for kind, matrix in zip(self.format.kinds, expert_matrices, strict=True):
                if matrix.tensor.kind != kind.name:
                    yield matrix


class GgufStore(ModelStore):
    """Serves a GGUF as it is. Opening it reads only headers.

    Experts of a type without kernels become Q8_0, as do all the other matrices.
    """

    def __init__(self, source: Source, name: str) -> None:
        if not isinstance(source, GgufModel):
            raise RapidMoEError(
                f"--recipe exact serves a GGUF as it is, and {name} is a checkpoint. Name a GGUF of it, or leave the "
                "recipe out to convert it."
            )
        self._model = SourceModel(source)
        self.name = name
        self.path = source.path
        self.config = self._model.config
        width = self.config.expert_width
        if width % GROUP_SIZE:
            raise RapidMoEError(f"--recipe exact needs experts of a multiple of {GROUP_SIZE} neurons, not {width}.")
        self._experts = {layer: self._find_experts(layer) for layer in self.config.moe_layers}
        self.spec = ModelSpec(self.config, "exact", tuple(experts.format.kinds for experts in self._experts.values()))

    def widening(self) -> str | None:
        """Returns a notice for the user if any experts are rounded to Q8_0 as they load, and otherwise None."""
        widened = [matrix for experts in self._experts.values() for matrix in experts.widened_matrices()]
        if not widened:
            return None
        kinds = sorted({matrix.tensor.kind for matrix in widened})
        stored_bytes = sum(matrix.rows * matrix.tensor.row_bytes for matrix in widened)
        held_bytes = sum(matrix.rows * QUANT_TYPES[Q8_0].row_bytes(matrix.tensor.shape[-1]) for matrix in widened)
        return (
            f"Experts of type {' and '.join(kinds)} have no kernels, so they are rounded to Q8_0 as they load. "
            f"They take {held_bytes / 1e6:,.1f} MB, where the file has {stored_bytes / 1e6:,.1f} MB."
        )

    def part(self, name: str) -> Part:
        """Reads from the GGUF the tensors that a bundle would have in the file of this name."""
        model = self._model
        config = self.config
        if name == EMBEDDING:
            return _read_part({"embedding": model.embedding}, config.embedding_tensors(), experts={})
        if name == HEAD:
            return _read_part(model.head, config.head_tensors(), experts={})
        layer = next(layer for layer in range(config.num_layers) if layer_file(layer) == name)
        experts = {"base": self._experts[layer]} if layer in config.moe_layers else {}
        return _read_part(model.layers[layer], config.layer_tensors(layer), experts)

    def bases(self, layer: int) -> Part:
        return Part(matrices={}, arrays={}, experts={"base": self._experts[layer]})

    def residuals(self, layer: int) -> None:
        return None

    def residual_format(self, layer: int) -> None:
        return None

    def extents(self, layer: int) -> list[Extent]:
        return [
            Extent(path=tensor.path, offset=tensor.offset, size_bytes=tensor.rows * tensor.row_bytes)
            for tensor in self._model.source.tensors.values()
            if tensor.name.startswith(f"blk.{layer}.")
        ]

    def profile(self) -> Profile:
        """Returns a profile whose thresholds have no effect, since every expert is already whole."""
        top_k = self.config.top_k
        layers = len(self.config.moe_layers)
        return Profile(
            default_refine=top_k, refine_grid=[0, top_k], scores=[[1.0, 0.0]] * layers, layer_factors=[1.0] * layers
        )

    def tokenizer(self) -> Tokenizer:
        return self._model.source.tokenizer()

    def _find_experts(self, layer: int) -> _GgufExperts:
        """Locates a layer's experts in the file, and chooses the quant type in which to hold gate, up and down."""
        matrices = self._model.experts[layer]
        gate, up, down = (_held_type(same_part) for same_part in zip(*matrices, strict=True))
        format = BlockFormat(width=self.config.expert_width, hidden=self.config.hidden_size, kinds=(gate, up, down))
        return _GgufExperts(format, matrices)


def _held_type(matrices: Sequence[RowRange]) -> Kind:
    """Returns the matrices' own quant type if they share one that has kernels, and otherwise Q8_0."""
    kinds = {matrix.tensor.kind for matrix in matrices}
    return _TYPES_WITH_KERNELS.get(kinds.pop(), Q8_0) if len(kinds) == 1 else Q8_0


def _read_part(tensors: LazyTensors, specs: TensorSpecs, experts: Mapping[str, _GgufExperts]) -> Part:
    """Returns what a bundle's file of these tensors would hold."""
    matrices = {name: _quantized(tensors[name], spec) for name, spec in specs.items() if is_matrix(spec)}
    arrays = {name: tensors[name].read().reshape(spec.shape) for name, spec in specs.items() if not is_matrix(spec)}
    return Part(matrices=matrices, arrays=arrays, experts=experts)


def _quantized(tensor: LazyTensor, spec: TensorSpec) -> QuantMatrix:
    """Rounds a matrix to Q8_0 a chunk at a time, so that it is never whole in float32."""
    rows, columns = spec.shape
    data = np.empty((rows, spec.size_bytes // rows), np.uint8)
    first = 0
    for read in tensor.chunks:
        blocks = quantize_matrix(read()).data
        data[first : first + len(blocks)] = blocks
        first += len(blocks)
    return QuantMatrix(kind=Q8_0, data=data, columns=columns)


def open_store(path: Path, releases_files: bool = False) -> ModelStore:
    """Opens a bundle or a GGUF in one of the launcher's children. The launcher has already logged any warnings.

    `releases_files` drops each layer's files from Linux's page cache once the layer is loaded.
    """
    model_log = logging.getLogger("rapidmoe.models")
    level = model_log.level
    model_log.setLevel(logging.ERROR)
    try:
        model = Bundle(path) if path.is_dir() else GgufStore(GgufModel(path), path.name)
    finally:
        model_log.setLevel(level)
    model.releases_files = releases_files
    return model
