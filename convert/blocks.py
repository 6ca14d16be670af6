"""Quantizes matrices to GGUF's block types, sparing the columns whose inputs are large."""

from functools import cache

import gguf
import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from rapidmoe.kernels.cpu import _native
from rapidmoe.weights.blocks import Blocks, row_bytes, ternary_grid
from rapidmoe.weights.planes import BLOCK_WEIGHTS

# Of the median. A column that calibration left silent may speak on other text.
_LEAST_IMPORTANCE = 0.01


@cache
def _grid() -> _native.TernaryGrid:
    return _native.TernaryGrid(ternary_grid())


def quantize_blocks(
    stream: _native.Stream, kind: gguf.GGMLQuantizationType, matrix: Tensor, importance: Tensor
) -> Blocks:
    """`importance` is each column's mean squared input, in any unit; all zeros count as all equal."""
    rows, columns = matrix.shape
    padding = (0, -columns % BLOCK_WEIGHTS)
    relative = (importance / importance.median().clamp_min(1e-30)).clamp(_LEAST_IMPORTANCE, 1e8)
    data = np.empty((rows, row_bytes(kind, columns)), np.uint8)
    weights, counts = (pad(tensor, padding).contiguous().numpy() for tensor in (matrix, relative))
    _native.quantize_blocks(stream, kind, _grid(), weights, counts, data)
    return Blocks(kind, data)
