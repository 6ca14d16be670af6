"""The converter's codebook search, with error feedback inside a tile. cpu/csrc/isa/search.hpp has the operands."""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cpu._native import SEARCH_ROWS


def search(
    codebook: Tensor, targets: Tensor, feedback: Tensor | None, codes: Tensor, chosen: Tensor, errors: Tensor
) -> None:
    rows = targets.shape[1]
    _search[(rows // SEARCH_ROWS,)](
        codebook, targets, feedback, codes, chosen, errors, rows, codebook.shape[1], SEARCH_ROWS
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
    """Tries every code: its entry in the low four bits, and then its flips."""
    WEIGHTS: tl.constexpr = 64 * DIMS
    row, dim = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIMS)[:, None]
    every = _decode(codebook, tl.arange(0, 8 << DIMS)[None, :], dim, DIMS)
    earlier, place = tl.arange(0, WEIGHTS)[:, None], tl.arange(0, 64)[None, :]
    missed, picked = tl.zeros((WEIGHTS, ROWS), tl.float32), tl.zeros((ROWS, 64), tl.int32)
    for at in range(64):
        here = (at * DIMS + dim) * rows + row
        x = tl.load(targets + here)
        if feedback is not None:
            factors = tl.load(feedback + earlier * WEIGHTS + at * DIMS + tl.arange(0, DIMS), earlier < at * DIMS, 0.0)
            x -= tl.sum(factors[:, :, None] * missed[:, None, :], 0)
        distance = x[:, :, None] - every[:, None, :]
        code = tl.argmin(tl.sum(distance * distance, 0), 1)
        weights = _decode(codebook, code[None, :], dim, DIMS)
        tl.store(chosen + here, weights)
        tl.store(errors + here, x - weights)
        picked = tl.where(place == at, code[:, None], picked)
        if feedback is not None:
            again = tl.reshape(tl.broadcast_to((x - weights)[None, :, :], (64, DIMS, ROWS)), (WEIGHTS, ROWS))
            missed = tl.where(earlier // DIMS == at, again, missed)

    tile = codes + row[:, None] * (24 + 8 * DIMS)
    entries = tl.sum(tl.reshape((picked & 15) << place // 32 * 4, (ROWS, 2, 32)), 1)
    tl.store(tile + tl.arange(0, 32), entries.to(tl.uint8))
    for p in tl.static_range(DIMS - 1):
        plane = tl.sum(tl.reshape((picked >> 4 + p & 1) << place // 8, (ROWS, 8, 8)), 1)
        tl.store(tile + 32 + 8 * p + tl.arange(0, 8), plane.to(tl.uint8))


@triton.jit
def _decode(codebook: tl.tensor, code: tl.tensor, dim: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    flips = code >> 4
    flips |= (0x96 >> flips & 1) << DIMS - 1  # the constant lists the parity of 0 to 7
    entry = tl.load(codebook + (code & 15) * DIMS + dim).to(tl.float32)
    return tl.where(flips >> dim & 1 == 0, entry, -entry)
