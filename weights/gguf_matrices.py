"""Reads a GGUF's matrices for the kernels, without rounding any weight.

A matrix keeps its type, with two exceptions. Ternary types become Q2_K, which has the same values. Whatever cannot stay
in its blocks, such as a transposed matrix, is held in float32.
"""

from collections.abc import Iterable
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.blocks import DenseMatrix, MixedMatrix, QuantMatrix
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import LazyTensor, StoredRows
from rapidmoe.weights.parallel import on_all_cores
from rapidmoe.weights.planes import MatrixFormat, MatrixParts
from rapidmoe.weights.quant_types import QUANT_TYPES
from rapidmoe.weights.tensors import Floats
from rapidmoe.weights.ternary import TERNARY_KINDS, ternary_as_q2_k


def held_kind(rows: StoredRows) -> Kind:
    """Returns the type in which the kernels get these rows. Raises if they would leave out a scale."""
    tensor = rows.tensor
    stored_kind = Kind[tensor.kind]
    kind = Kind.Q2_K if stored_kind in TERNARY_KINDS else stored_kind
    if tensor.matrix_scales and not QUANT_TYPES[kind].has_row_scales:
        raise RapidMoEError(
            f"{tensor.name} in {tensor.path} is {tensor.kind} and comes with {tensor.matrix_scales.name}. Only NVFP4 "
            "can be served with such a scale. Convert the file with --recipe neuron, or choose another GGUF."
        )
    return kind


def common_kind(matrices: Iterable[StoredRows]) -> Kind:
    """Returns the one type in which a stack can hold all these matrices. If theirs differ, only float32 can."""
    kinds = set(map(held_kind, matrices))
    return kinds.pop() if len(kinds) == 1 else Kind.F32


def matrix_parts(tensor: LazyTensor, shape: tuple[int, ...]) -> MatrixParts:
    """Returns the formats of the parts that `read_matrix` would give, without reading anything."""
    rows, columns = shape
    if tensor.stored_rows is None:
        return (MatrixFormat(Kind.F32, rows=rows, columns=columns),)
    return tuple(_format_of(run) for run in _runs_of_one_kind(tensor.stored_rows))


def read_matrix(tensor: LazyTensor, shape: tuple[int, ...]) -> DenseMatrix:
    """Reads a dense matrix of this shape. Neighbouring tensors of one type become one part."""
    if tensor.stored_rows is None:
        return _float_matrix(tensor.read().reshape(shape))
    parts = tuple(_read_run(run) for run in _runs_of_one_kind(tensor.stored_rows))
    return parts[0] if len(parts) == 1 else MixedMatrix(parts)


def read_rows(rows: StoredRows, kind: Kind) -> QuantMatrix:
    """Reads rows as a matrix of `kind`, which is either their `held_kind` or float32."""
    if kind != held_kind(rows):
        return _float_matrix(rows())
    tensor = rows.tensor
    stored_kind = Kind[tensor.kind]
    data = rows.picked(tensor.stored(rows.span))
    if stored_kind in TERNARY_KINDS:
        data = ternary_as_q2_k(data, stored_kind)
    row_scales = rows.picked(tensor.row_scales(rows.span)) if QUANT_TYPES[kind].has_row_scales else None
    return _padded_matrix(kind, data, columns=tensor.shape[-1], row_scales=row_scales)


def _runs_of_one_kind(chunks: list[StoredRows]) -> list[list[StoredRows]]:
    return [list(run) for _, run in groupby(chunks, held_kind)]


def _format_of(run: list[StoredRows]) -> MatrixFormat:
    first = run[0]
    return MatrixFormat(held_kind(first), rows=sum(chunk.rows for chunk in run), columns=first.tensor.shape[-1])


def _read_run(run: list[StoredRows]) -> QuantMatrix:
    """Reads chunks of one type into one matrix, on all cores. Every token meets a dense matrix, so a NaN is refused."""
    matrix = QuantMatrix.empty(_format_of(run))
    first_rows = [0, *accumulate(chunk.rows for chunk in run)]

    def read_chunk(index: int) -> None:
        chunk = read_rows(run[index], matrix.kind)
        if not QUANT_TYPES[chunk.kind].is_finite(chunk.data):
            raise run[index].tensor.not_finite()
        matrix[first_rows[index] : first_rows[index + 1]].copy_from(chunk)

    on_all_cores(read_chunk, range(len(run)))
    return matrix


def _float_matrix(weights: Floats) -> QuantMatrix:
    return _padded_matrix(Kind.F32, weights.view(np.uint8), columns=weights.shape[-1])


def _padded_matrix(kind: Kind, data: NDArray[np.uint8], columns: int, row_scales: Floats | None = None) -> QuantMatrix:
    """Fills the last block of each row with zeros. Only a row of floats can end within one of the kernels' blocks."""
    missing_bytes = QUANT_TYPES[kind].row_bytes(columns) - data.shape[-1]
    if missing_bytes:
        data = np.pad(data, ((0, 0), (0, missing_bytes)))
    return QuantMatrix(kind=kind, data=data, columns=columns, row_scales=row_scales)
