"""Quantizes matrices to ggml's block types, with less error in the columns whose inputs are large."""

from functools import cache

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from rapidmoe.kernels.cpu import _native
from rapidmoe.weights.blocks import QuantMatrix
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.quant_types import QUANT_TYPES

# These bounds are relative to the median. A column that calibration left silent may be active on other text.
_MIN_IMPORTANCE = 0.01
_MAX_IMPORTANCE = 1e8


@cache
def _search_grid() -> _native.TernaryGrid:
    """Returns the grid of ternary vectors among which IQ1_M's quantizer searches. It is built only once."""
    grid = QUANT_TYPES[Kind.IQ1_M].lookup_table
    assert grid is not None
    return _native.TernaryGrid(grid)


def quantize_blocks(stream: _native.Stream, kind: Kind, matrix: Tensor, importance: Tensor) -> QuantMatrix:
    """Quantizes a matrix to IQ1_M, Q2_K or Q4_K, padding its rows with zeros to whole blocks.

    `importance` is each column's mean squared input, in any unit. If it is all zeros, all columns count the same.
    """
    rows, columns = matrix.shape
    quant_type = QUANT_TYPES[kind]
    relative_importance = importance / importance.median().clamp_min(1e-30)
    relative_importance = relative_importance.clamp(_MIN_IMPORTANCE, _MAX_IMPORTANCE)

    padding = (0, -columns % quant_type.block_weights)
    padded_matrix = pad(matrix, padding).contiguous().numpy()
    padded_importance = pad(relative_importance, padding).contiguous().numpy()
    data = np.empty((rows, quant_type.row_bytes(columns)), np.uint8)
    _native.quantize_blocks(stream, kind, _search_grid(), padded_matrix, padded_importance, data)
    return QuantMatrix(kind=kind, data=data, columns=columns)
