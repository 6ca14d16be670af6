"""Says which tensors each file of a bundle holds (docs/internals/bundle.md), from the config and the recipe alone."""

from typing import NamedTuple

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import TensorSpecs
from rapidmoe.moe.recipes import SplitRecipe, block_tensors
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.tensor_spec import TensorSpec

EMBEDDING = "embedding.gguf"
HEAD = "head.gguf"
MTP_HEAD = "draft.gguf"
MTP_KIND = Kind.Q4_K  # The MTP head's experts have this type. They only guess, and take a GPU's memory.

# A large table is cut into files of this size, so that all cores can hash it, and its copying can resume.
TABLE_FILE_BYTES = 2 << 30


class TableFile(NamedTuple):
    """Says which rows of which table a file holds. Its one tensor has the table's name."""

    table: str
    rows: range
    spec: TensorSpec

    @property
    def tensors(self) -> TensorSpecs:
        return {self.table: self.spec}


def layer_file(layer: int) -> str:
    return f"layer-{layer:03}.gguf"


def residual_file(layer: int, stage: int) -> str:
    return f"residual-{layer:03}.gguf" if stage == 1 else f"residual{stage}-{layer:03}.gguf"


def residual_files(layer: int, stages: int) -> list[str]:
    """Returns the files of a layer's first so many stages."""
    return [residual_file(layer, stage) for stage in range(1, stages + 1)]


def table_files(config: ModelConfig) -> dict[str, TableFile]:
    """Returns the files that hold the model's tables, by name. Those of one table are in the order of its rows."""
    files = []
    for name, table in config.tables.items():
        total_rows, columns = table.spec.shape
        rows_per_file = max(TABLE_FILE_BYTES * total_rows // table.spec.size_bytes, 1)
        for first in range(0, total_rows, rows_per_file):
            rows = range(first, min(first + rows_per_file, total_rows))
            files.append(TableFile(table=name, rows=rows, spec=TensorSpec(table.spec.kind, (len(rows), columns))))
    return {f"table-{number:03}.gguf": file for number, file in enumerate(files)}


def mtp_head_tensors(head: ModelConfig) -> TensorSpecs:
    """Returns the tensors of `MTP_HEAD`, given the head's own config."""
    experts = block_tensors("base", head.expert_shape, gate_up=MTP_KIND, down=MTP_KIND)
    return head.layer_tensors(0) | head.head_tensors() | experts


def bundle_tensors(config: ModelConfig, recipe: SplitRecipe, stages: int) -> dict[str, TensorSpecs]:
    """Returns the tensors of each GGUF file, by the file's name, if the residuals have so many stages."""
    recipe.check_shape(config.expert_shape)
    files = {EMBEDDING: config.embedding_tensors(), HEAD: config.head_tensors()}
    for layer in range(config.num_layers):
        files[layer_file(layer)] = config.layer_tensors(layer)
    for layer in config.moe_layers:
        files[layer_file(layer)] |= recipe.device_tensors(config.expert_shape)
        for stage in range(1, stages + 1):
            files[residual_file(layer, stage)] = recipe.host_tensors(config.expert_shape, stage)
    return files | {name: file.tensors for name, file in table_files(config).items()}
