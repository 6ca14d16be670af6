"""Runs the converter's codebook search, with error feedback inside a tile.

`search_tile` in cpu/csrc/isa/search.hpp describes the operands, and docs/internals/bundle.md the layout of a tile.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cpu._native import SEARCH_ROWS
from rapidmoe.weights.planes import Code


def search(
    codebook: Tensor, tile: int, targets: Tensor, feedback: Tensor | None, codes: Tensor, errors: Tensor
) -> None:
    """Codes one `tile` of every row. It replaces the `targets` by the chosen weights, and writes `codes` and `errors`.

    `targets` and `errors` are [rows, tiles, the tile's weights], and `codes` is [rows, the tile's bytes]. `feedback`
    [to, from] passes each weight's error on to the later ones. With None, every code is simply the nearest.
    """
    rows = len(targets)
    code = Code(*codebook.shape)
    _search[(rows // SEARCH_ROWS,)](
        codebook=codebook,
        targets=targets[:, tile],
        feedback=feedback,
        codes=codes,
        errors=errors[:, tile],
        row_stride=targets.stride(0),
        DIMS=code.dims,
        BITS=code.bits,
        ROWS=SEARCH_ROWS,
    )


@triton.jit
def _search(
    codebook: tl.tensor,
    targets: tl.tensor,
    feedback: tl.tensor,
    codes: tl.tensor,
    errors: tl.tensor,
    row_stride: tl.tensor,
    DIMS: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Chooses a tile's 64 codes in turn, by trying every code: an entry in the low bits, and then flips."""
    WEIGHTS: tl.constexpr = 64 * DIMS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    dim = tl.arange(0, DIMS)[:, None]
    candidates = _decode(codebook, tl.arange(0, 1 << BITS)[None, :], dim, DIMS, BITS)
    weight_index = tl.arange(0, WEIGHTS)[:, None]
    code_index = tl.arange(0, 64)[None, :]
    tile_errors = tl.zeros((WEIGHTS, ROWS), tl.float32)
    tile_codes = tl.zeros((ROWS, 64), tl.int32)

    for step in range(64):
        offsets = row * row_stride + dim * 64 + step
        x = tl.load(targets + offsets)
        if feedback is not None:
            factor_offsets = weight_index + (step * DIMS + tl.arange(0, DIMS)) * WEIGHTS
            factors = tl.load(feedback + factor_offsets, mask=weight_index < step * DIMS, other=0.0)
            x -= tl.sum(factors[:, :, None] * tile_errors[:, None, :], 0)
        difference = x[:, :, None] - candidates[:, None, :]
        code = tl.argmin(tl.sum(difference * difference, 0), 1)
        weights = _decode(codebook, code[None, :], dim, DIMS, BITS)
        error = x - weights
        tl.debug_barrier()  # Several threads may load one target, which must not be replaced before they have.
        tl.store(targets + offsets, weights)
        tl.store(errors + offsets, error)
        tile_codes = tl.where(code_index == step, code[:, None], tile_codes)
        if feedback is not None:
            repeated_error = tl.reshape(tl.broadcast_to(error[None, :, :], (64, DIMS, ROWS)), (WEIGHTS, ROWS))
            tile_errors = tl.where(weight_index // DIMS == step, repeated_error, tile_errors)

    # The sums gather bit fields that do not overlap into bytes.
    tile = codes + row[:, None] * (8 * BITS)
    entry_bytes = tl.sum(tl.reshape((tile_codes & 15) << (code_index // 32 * 4), (ROWS, 2, 32)), 1)
    tl.store(tile + tl.arange(0, 32), entry_bytes.to(tl.uint8))
    for p in tl.static_range(BITS - 4):
        flips = (tile_codes >> (4 + p)) & 1
        flip_bytes = tl.sum(tl.reshape(flips << (code_index // 8), (ROWS, 8, 8)), 1)
        tl.store(tile + 32 + 8 * p + tl.arange(0, 8), flip_bytes.to(tl.uint8))


@triton.jit
def _decode(codebook: tl.tensor, code: tl.tensor, dim: tl.tensor, DIMS: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Returns weight `dim` of a code, whose low bits name an entry and whose top DIMS - 1 negate its weights.

    The last weight's flip is not stored. It makes the number of flips even.
    """
    ENTRY_BITS: tl.constexpr = BITS - (DIMS - 1)
    flips = code >> ENTRY_BITS
    last_flip = (0x96 >> flips) & 1  # The constant's bits are the parities of 0 to 7.
    flips |= last_flip << (DIMS - 1)
    entry = tl.load(codebook + (code & ((1 << ENTRY_BITS) - 1)) * DIMS + dim).to(tl.float32)
    return tl.where((flips >> dim) & 1 == 0, entry, -entry)
