"""Serves a GGUF model as it is, for the `exact` recipe. To the workers it looks like a bundle without residuals."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from rapidmoe.layers.common.spec import LazyTensors, TensorSpecs, is_matrix
from rapidmoe.models.common.source import SourceModel
from rapidmoe.moe.arbiter import whole_expert_profile
from rapidmoe.moe.profile import Profile
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import Plan
from rapidmoe.store import verified
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.layout import EMBEDDING, HEAD, MTP_HEAD, layer_file
from rapidmoe.store.manifest import HASHED_CHUNK_BYTES, json_digest
from rapidmoe.store.model_store import DenseFormats, Extent, ModelSpec, ModelStore
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.blocks import expert_planes
from rapidmoe.weights.files import Part
from rapidmoe.weights.gguf_matrices import common_kind, matrix_parts, read_matrix, read_rows
from rapidmoe.weights.gguf_model import GgufModel, shards_of
from rapidmoe.weights.lazy_tensor import StoredMatrix, StoredRows
from rapidmoe.weights.parallel import on_all_cores
from rapidmoe.weights.planes import BlockFormat, ExpertFormat, ExpertSource, MatrixParts, Planes
from rapidmoe.weights.row_table import Shards
from rapidmoe.weights.source import Source


@dataclass(frozen=True)
class _GgufExperts:
    """Reads one layer's routed experts from the file, an expert at a time."""

    format: BlockFormat
    matrices: Sequence[Sequence[StoredRows]]  # Each expert has its gate, up and down here.

    @property
    def count(self) -> int:
        return len(self.matrices)

    def planes(self, expert: int) -> Planes:
        by_matrix = zip(self.matrices[expert], self.format.kinds, strict=True)
        return expert_planes([read_rows(rows, kind) for rows, kind in by_matrix])


class GgufStore(ModelStore):
    """Serves a GGUF as it is, and rounds none of its weights. Opening it reads only headers."""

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
        self._experts = {layer: self._find_experts(self._model.experts[layer]) for layer in self.config.moe_layers}
        self.spec = ModelSpec(
            config=self.config,
            recipe_name="exact",
            kinds=tuple(experts.format.kinds for experts in self._experts.values()),
            stored_formats=self._dense_formats(),
            stored_table_bytes=self._table_bytes(),
            mtp=self._mtp_spec(),
        )

    def part(self, name: str) -> Part:
        """Reads from the GGUF the tensors that a bundle would have in the file of this name."""
        model = self._model
        config = self.config
        if name == EMBEDDING:
            return _read_part({"embedding": model.embedding}, config.embedding_tensors())
        if name == HEAD:
            return _read_part(model.head, config.head_tensors())
        if name == MTP_HEAD:
            head = model.mtp_head
            assert head
            part = _read_part(head.tensors, head.config.layer_tensors(0) | head.config.head_tensors())
            return replace(part, experts={"base": self._find_experts(head.experts)})
        layer = next(layer for layer in range(config.num_layers) if layer_file(layer) == name)
        part = _read_part(model.layers[layer], config.layer_tensors(layer))
        if layer not in config.moe_layers:
            return part
        routed = self.bases(layer)
        return replace(part, arrays={**part.arrays, **routed.arrays}, experts=routed.experts)

    def bases(self, layer: int) -> Part:
        return Part(matrices={}, arrays=self._model.read_expert_biases(layer), experts={"base": self._experts[layer]})

    def residuals(self, layer: int) -> list[ExpertSource]:
        return []

    def residual_formats(self, layer: int) -> list[ExpertFormat]:
        return []

    def tables(self) -> Mapping[str, Shards]:
        return self._model.tables

    def extents(self, layer: int) -> list[Extent]:
        return [
            Extent(path=tensor.path, offset=tensor.offset, size_bytes=tensor.rows * tensor.row_bytes)
            for tensor in self._model.source.tensors.values()
            if tensor.name.startswith(f"blk.{layer}.")
        ]

    def weights_digest(self) -> str:
        return json_digest(on_all_cores(verified.checksum_of, shards_of(self.path), HASHED_CHUNK_BYTES))

    def profile(self) -> Profile:
        return whole_expert_profile(self.config.top_k, layers=len(self.config.moe_layers))

    def tokenizer(self) -> Tokenizer:
        return self._model.source.tokenizer()

    def _find_experts(self, experts: list[list[StoredMatrix]]) -> _GgufExperts:
        """Finds the types in which gate, up and down of a layer's experts are held."""
        matrices = cast(list[list[StoredRows]], experts)  # Only a checkpoint transposes experts.
        gate, up, down = (common_kind(same_part) for same_part in zip(*matrices, strict=True))
        format = BlockFormat(width=self.config.expert_width, hidden=self.config.hidden_size, kinds=(gate, up, down))
        return _GgufExperts(format, matrices)

    def _table_bytes(self) -> int:
        names = [name for name, table in self.config.tables.items() if table.index_limit is None]
        return sum(shard.rows * shard.row_bytes for name in names for shard in self._model.tables[name])

    def _dense_formats(self) -> DenseFormats:
        model = self._model
        config = self.config

        table_shape = (config.vocab_size, config.hidden_size)
        output = matrix_parts(model.head["output"], table_shape)
        return DenseFormats(
            embedding=matrix_parts(model.embedding, table_shape),
            head={"output": output} | _matrix_formats(model.head, config.head_tensors()),
            layers=tuple(
                _matrix_formats(tensors, config.layer_tensors(layer)) for layer, tensors in enumerate(model.layers)
            ),
        )

    def _mtp_spec(self) -> ModelSpec | None:
        head = self._model.mtp_head
        if head is None:
            return None
        formats = DenseFormats(
            embedding=(),
            head=_matrix_formats(head.tensors, head.config.head_tensors()),
            layers=(_matrix_formats(head.tensors, head.config.layer_tensors(0)),),
        )
        return ModelSpec(
            head.config, "exact", kinds=(self._find_experts(head.experts).format.kinds,), stored_formats=formats
        )


def _matrix_formats(tensors: LazyTensors, specs: TensorSpecs) -> dict[str, MatrixParts]:
    return {name: matrix_parts(tensors[name], spec.shape) for name, spec in specs.items() if is_matrix(spec)}


def _read_part(tensors: LazyTensors, specs: TensorSpecs) -> Part:
    """Returns what a bundle's file of these tensors would hold."""
    matrices = {name: read_matrix(tensors[name], spec.shape) for name, spec in specs.items() if is_matrix(spec)}
    arrays = {name: tensors[name].read().reshape(spec.shape) for name, spec in specs.items() if not is_matrix(spec)}
    return Part(matrices=matrices, arrays=arrays, experts={})


def open_store(path: Path, releases_files: bool = False, yarn: float = 1.0) -> ModelStore:
    """Opens a bundle or a GGUF in one of the launcher's children. The launcher has already logged any warnings.

    `releases_files` drops each layer's files from Linux's page cache once the layer is loaded. The store's
    config is the one that is served, so it has the context extended by `yarn`.
    """
    model_log = logging.getLogger("rapidmoe.models")
    level = model_log.level
    model_log.setLevel(logging.ERROR)
    try:
        model = Bundle(path) if path.is_dir() else GgufStore(GgufModel(path), path.name)
    finally:
        model_log.setLevel(level)
    model.releases_files = releases_files
    model.spec = model.spec.with_yarn(yarn)
    model.config = model.spec.config
    return model


def open_planned(path: Path, plan: Plan) -> ModelStore:
    """Opens the model as a plan serves it."""
    model = open_store(path, plan.releases_files, yarn=plan.yarn)
    model.use_second_stage(plan.second_stage_layers)
    return model
