"""Runs the converter's codebook search, with error feedback inside a tile.

`search_tile` in cpu/csrc/isa/search.hpp describes the operands, and docs/internals/bundle.md the layout of a tile.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cpu._native import SEARCH_ROWS


def search(
    codebook: Tensor, targets: Tensor, feedback: Tensor | None, codes: Tensor, chosen: Tensor, errors: Tensor
) -> None:
    """Codes one tile of every row, and writes `codes`, `chosen` and `errors`.

    `targets`, `chosen` and `errors` are [the tile's weights, rows], and `codes` is [rows, the tile's bytes]. `feedback`
    [weights, weights] passes each weight's error on to the later ones. With None, every code is simply the nearest.
    """
    rows = targets.shape[1]
    _search[(rows // SEARCH_ROWS,)](
        codebook=codebook,
        targets=targets,
        feedback=feedback,
        codes=codes,
        chosen=chosen,
        errors=errors,
        rows=rows,
        DIMS=codebook.shape[1],
        ROWS=SEARCH_ROWS,
    )


@triton.jit
def _search(
    codebook: tl.tensor,
    targets: tl.tensor,
    feedback: tl.tensor,
    codes: tl.tensor,
    chosen: tl.tensor,
    errors: tl.tensor,
    rows: tl.tensor,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Chooses a tile's 64 codes in turn, by trying every code: an entry in the low four bits, and then flips."""
    WEIGHTS: tl.constexpr = 64 * DIMS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    dim = tl.arange(0, DIMS)[:, None]
    candidates = _decode(codebook, tl.arange(0, 8 << DIMS)[None, :], dim, DIMS)
    weight_index = tl.arange(0, WEIGHTS)[:, None]
    code_index = tl.arange(0, 64)[None, :]
    tile_errors = tl.zeros((WEIGHTS, ROWS), tl.float32)
    tile_codes = tl.zeros((ROWS, 64), tl.int32)

    for step in range(64):
        offsets = (step * DIMS + dim) * rows + row
        x = tl.load(targets + offsets)
        if feedback is not None:
            factor_offsets = weight_index * WEIGHTS + step * DIMS + tl.arange(0, DIMS)
            factors = tl.load(feedback + factor_offsets, mask=weight_index < step * DIMS, other=0.0)
            x -= tl.sum(factors[:, :, None] * tile_errors[:, None, :], 0)
        difference = x[:, :, None] - candidates[:, None, :]
        code = tl.argmin(tl.sum(difference * difference, 0), 1)
        weights = _decode(codebook, code[None, :], dim, DIMS)
        error = x - weights
        tl.store(chosen + offsets, weights)
        tl.store(errors + offsets, error)
        tile_codes = tl.where(code_index == step, code[:, None], tile_codes)
        if feedback is not None:
            repeated_error = tl.reshape(tl.broadcast_to(error[None, :, :], (64, DIMS, ROWS)), (WEIGHTS, ROWS))
            tile_errors = tl.where(weight_index // DIMS == step, repeated_error, tile_errors)

    # The sums gather bit fields that do not overlap into bytes.
    tile = codes + row[:, None] * (32 + 8 * (DIMS - 1))
    entry_bytes = tl.sum(tl.reshape((tile_codes & 15) << (code_index // 32 * 4), (ROWS, 2, 32)), 1)
    tl.store(tile + tl.arange(0, 32), entry_bytes.to(tl.uint8))
    for p in tl.static_range(DIMS - 1):
        flips = (tile_codes >> (4 + p)) & 1
        flip_bytes = tl.sum(tl.reshape(flips << (code_index // 8), (ROWS, 8, 8)), 1)
        tl.store(tile + 32 + 8 * p + tl.arange(0, 8), flip_bytes.to(tl.uint8))


@triton.jit
def _decode(codebook: tl.tensor, code: tl.tensor, dim: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    """Returns weight `dim` of a code, whose low four bits name an entry and whose others negate its weights.

    The last weight's flip is not stored. It makes the number of flips even.
    """
    flips = code >> 4
    last_flip = (0x96 >> flips) & 1  # The constant's bits are the parities of 0 to 7.
    flips |= last_flip << (DIMS - 1)
    entry = tl.load(codebook + (code & 15) * DIMS + dim).to(tl.float32)
    return tl.where((flips >> dim) & 1 == 0, entry, -entry)
