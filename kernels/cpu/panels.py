"""Lays quantized matrices out for the C++ kernels, in panels of 16 interleaved rows (csrc/matrices.hpp).

Dense matrices and experts share this layout. The CPU worker imports this module, so it must not need torch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu._native import PANEL_ROWS
from rapidmoe.weights.blocks import QuantMatrix
from rapidmoe.weights.parallel import on_all_cores
from rapidmoe.weights.planes import BlockFormat, MatrixFormat
from rapidmoe.weights.quant_types import QUANT_TYPES, WORD_BYTES

Allocate = Callable[[int], NDArray[np.uint8]]  # It returns that many zeroed bytes.

_PANELS_PER_TASK = 32


class _Stack(NamedTuple):
    """Holds matrices for the kernels, with the two views through which they are filled."""

    native: _native.BlockMatrices
    words: NDArray[np.uint32]  # [matrices, panels, blocks, words, 16]
    scales: NDArray[Any]  # [matrices, panels, blocks, 0 or 1, 16]


def panel_count(rows: int) -> int:
    return -(-rows // PANEL_ROWS)


def load_matrix(allocate: Allocate, matrix: QuantMatrix) -> _native.BlockMatrices:
    """Copies a dense matrix into new panels, on all cores."""
    stack = _new_stack(allocate, MatrixFormat(matrix.kind, matrix.rows, matrix.columns), count=1)

    def fill(first_panel: int) -> None:
        panels = slice(first_panel, first_panel + _PANELS_PER_TASK)
        rows = slice(panels.start * PANEL_ROWS, panels.stop * PANEL_ROWS)
        words, scales = matrix[rows].planes()
        stack.words[0, panels] = interleaved(words)
        stack.scales[0, panels] = interleaved(scales)

    on_all_cores(fill, range(0, panel_count(matrix.rows), _PANELS_PER_TASK))
    return stack.native


def new_block_experts(allocate: Allocate, format: BlockFormat, count: int) -> _native.BlockExperts:
    """Returns room for `count` experts. Each of its `planes` takes the matching plane of an expert, `interleaved`."""
    gate, up, down = (_new_stack(allocate, matrix, count) for matrix in format.matrices)
    experts = _native.BlockExperts(gate=gate.native, up=up.native, down=down.native)
    experts.planes = [gate.words, up.words, down.words, gate.scales, up.scales, down.scales]
    return experts


def interleaved(plane: NDArray[Any]) -> NDArray[Any]:
    """Returns [rows, blocks, n] as [panels, blocks, n, 16]. Rows of zeros fill the last panel."""
    rows, blocks, block_items = plane.shape
    missing_rows = -rows % PANEL_ROWS
    if missing_rows:
        plane = np.pad(plane, ((0, missing_rows), (0, 0), (0, 0)))
    return plane.reshape(panel_count(rows), PANEL_ROWS, blocks, block_items).transpose(0, 2, 3, 1)


def _new_stack(allocate: Allocate, format: MatrixFormat, count: int) -> _Stack:
    """Allocates `count` zeroed matrices in panels, with views of their words and scales for filling them."""
    quant_type = QUANT_TYPES[format.kind]
    panels = panel_count(format.rows)
    blocks = quant_type.row_blocks(format.columns)
    memory = allocate(count * panels * blocks * PANEL_ROWS * quant_type.block_bytes)
    memory = memory.reshape(count, panels, blocks, PANEL_ROWS * quant_type.block_bytes)
    native = _native.BlockMatrices(
        kind=format.kind,
        rows=format.rows,
        columns=format.columns,
        panels=memory,
        table=quant_type.lookup_table,
    )

    # A panel's block holds the 32-bit words of its 16 rows, and then their scales, if the type stores those apart.
    word_bytes = PANEL_ROWS * quant_type.block_words * WORD_BYTES
    words = memory[..., :word_bytes].view(np.uint32)
    scales = memory[..., word_bytes:].view(quant_type.scale_dtype)
    return _Stack(native=native, words=_with_row_axis(words), scales=_with_row_axis(scales))


def _with_row_axis(items: NDArray[Any]) -> NDArray[Any]:
    """Views [..., n x 16] as [..., n, 16], whose last axis is the row within a panel."""
    return items.reshape(*items.shape[:-1], items.shape[-1] // PANEL_ROWS, PANEL_ROWS)
