"""Holds quantized matrices for the C++ kernels, in panels of 16 interleaved rows (csrc/matrices.hpp).

Dense matrices and experts share this layout. The CPU worker imports this module, so it must not need torch.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu._native import PANEL_ROWS
from rapidmoe.weights.blocks import DenseMatrix, QuantMatrix
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.parallel import on_all_cores
from rapidmoe.weights.planes import BlockFormat, MatrixFormat, Planes
from rapidmoe.weights.quant_types import QUANT_TYPES

Allocate = Callable[[int], NDArray[np.uint8]]  # It returns that many zeroed bytes.
PanelMatrix = tuple[_native.BlockMatrices, ...]  # A loaded dense matrix has a part for each of the source's.

_ROWS_PER_TASK = 32 * PANEL_ROWS


def load_matrix(allocate: Allocate, matrix: DenseMatrix) -> PanelMatrix:
    """Copies a dense matrix into new panels, on all cores."""
    return tuple(_load_part(allocate, part) for part in matrix.parts)


def read_rows(matrix: PanelMatrix, rows: Sequence[int]) -> QuantMatrix:
    """Returns a copy of some rows of a loaded matrix, which must have one type, as GGUF stores them."""
    (part,) = matrix
    copy = QuantMatrix.empty(MatrixFormat(Kind(part.kind), rows=len(rows), columns=part.columns))
    words, scales = copy.planes()
    part.read(matrix=0, rows=rows, words=words, scales=scales)
    return copy


def new_block_experts(allocate: Allocate, format: BlockFormat, count: int) -> _native.BlockExperts:
    """Returns room for `count` experts, for `fill_expert`."""
    gate, up, down = (_new_stack(allocate, matrix, count) for matrix in format.matrices)
    experts = _native.BlockExperts(gate=gate, up=up, down=down)
    experts.stacks = [gate, up, down]
    return experts


def fill_expert(experts: _native.BlockExperts, slot: int, planes: Planes) -> None:
    """Copies an expert's planes into a slot, without the GIL. They may be views of GGUF's own blocks."""
    for stack, words, scales in zip(experts.stacks, planes[:3], planes[3:], strict=True):
        if len(words) != stack.rows:
            raise ValueError(f"the expert's matrix must have {stack.rows} rows, not {len(words)}")
        stack.write(matrix=slot, first_row=0, words=words, scales=scales)


def _load_part(allocate: Allocate, part: QuantMatrix) -> _native.BlockMatrices:
    stack = _new_stack(allocate, part.format, count=1)

    def fill(first_row: int) -> None:
        words, scales = part[first_row : first_row + _ROWS_PER_TASK].planes()
        stack.write(matrix=0, first_row=first_row, words=words, scales=scales)

    on_all_cores(fill, range(0, part.rows, _ROWS_PER_TASK))
    return stack


def _new_stack(allocate: Allocate, format: MatrixFormat, count: int) -> _native.BlockMatrices:
    """Allocates `count` zeroed matrices. Rows of zeros fill each one's last panel."""
    panels = -(-format.rows // PANEL_ROWS)
    panel_bytes = format._replace(rows=PANEL_ROWS).size_bytes
    memory = allocate(count * panels * panel_bytes).reshape(count, panels, panel_bytes)
    return _native.BlockMatrices(
        kind=format.kind,
        rows=format.rows,
        columns=format.columns,
        panels=memory.view(np.uint32),
        table=QUANT_TYPES[format.kind].lookup_table,
    )
