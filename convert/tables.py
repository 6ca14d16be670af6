"""Copies a model's tables into a bundle, a few rows at a time."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rapidmoe.convert.workspace import ProgressCallback
from rapidmoe.layers.common.lookup import read_indices
from rapidmoe.models.common.source import SourceModel
from rapidmoe.store.layout import TableFile, table_files
from rapidmoe.weights.blocks import quantize_matrix
from rapidmoe.weights.files import writing_part
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import StoredRows
from rapidmoe.weights.parallel import prefetched
from rapidmoe.weights.quant_types import QUANT_TYPES
from rapidmoe.weights.row_table import chunks_of, plain_kind

_CHUNK_WEIGHTS = 1 << 20
_CHUNK_BYTES = 12 * _CHUNK_WEIGHTS  # This allows for a chunk in float32, and for the temporaries of its decoding.
_STAGE = "Copying tables"


def write_tables(model: SourceModel, out: Path, report: ProgressCallback) -> None:
    """Writes those of the tables' files that an interrupted conversion has not already finished."""
    files = table_files(model.config)
    for done, (name, file) in enumerate(files.items()):
        report(_STAGE, done, len(files))
        if not (out / name).exists():
            _write_file(model, file, out / name)
    if files:
        report(_STAGE, len(files), len(files))


def _write_file(model: SourceModel, file: TableFile, path: Path) -> None:
    table = model.config.tables[file.table]
    shards = model.tables[file.table]
    with writing_part(path, file.tensors) as write:
        if table.index_limit is not None:
            write[file.table](read_indices(table, shards)[file.rows.start : file.rows.stop])
            return
        chunks = chunks_of(shards, file.rows, chunk_rows=max(_CHUNK_WEIGHTS // table.spec.shape[1], 1))
        for data in prefetched(partial(_in_kind, table.spec.kind), chunks, _CHUNK_BYTES):
            write[file.table](data)


def _in_kind(kind: Kind, chunk: StoredRows) -> NDArray[np.uint8]:
    """Returns the chunk's bytes as they are if it already has this type, and otherwise rounds it to Q8_0."""
    if plain_kind([chunk.tensor]) != kind:
        assert kind == Kind.Q8_0
        return quantize_matrix(chunk()).data
    data = chunk.tensor.stored(chunk.span)
    if not QUANT_TYPES[kind].is_finite(data):
        raise chunk.tensor.not_finite()
    return data
