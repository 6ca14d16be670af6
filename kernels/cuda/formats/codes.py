"""Unpacks the `neuron` recipe's two codes, which docs/internals/bundle.md describes."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from rapidmoe.kernels.cuda.formats.fields import superblock
from rapidmoe.kernels.cuda.ptx import pick_bytes, unshared_zero

TOP_LEVEL = 31  # This is the largest magnitude in a codebook.


@triton.jit
def base_codes(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Unpacks one group of a base: eight codes of four weights, in the order of `base_column`.

    A tile has eight groups in 14 words. The scales are 1, because a coded vector has one scale for its whole row.
    """
    index, word = superblock(row, group, groups)
    one = tl.full(group.shape, 1.0, tl.float32)
    return _eight_codes(words + 14 * index, word, table, DIMS=4), (one, one)


@triton.jit
def residual_codes(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Unpacks one group of a residual: 16 codes of two weights, in the order of `residual_column`.

    A tile has four groups in 10 words. The scales are 1, because a coded vector has one scale for its whole row.
    """
    tile = words + (row * (groups >> 2) + (group >> 2)) * 10
    word = (group & 3) * 2
    one = tl.full(group.shape, 1.0, tl.float32)
    return _eight_codes(tile, word, table, DIMS=2) + _eight_codes(tile, word + 1, table, DIMS=2), (one, one)


@triton.jit
def _eight_codes(tile: tl.tensor, word: tl.tensor, table: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """Decodes one word of a tile's entry numbers. Quad 2p + h holds weight p of the four codes in the word's half h.

    A code is a 4-bit number of a codebook entry, which has DIMS weights, and the flips that negate some of them.
    `pick_bytes` indexes only eight bytes, so the 16 entries take two look-ups, of which one gives 0.
    """
    entries = tl.load(tile + word)
    flip_words = tile + (word & 1)
    flips = 0  # A code's flips end up in one nibble, in the same position as its entry number.
    for p in tl.static_range(DIMS - 1):
        flips |= (tl.load(flip_words + (8 + 2 * p)) >> (word >> 1) & 0x11111111) << p

    quads = ()
    for p in tl.static_range(DIMS):
        weight_table = table + 6 * p  # `code_table` gives each weight four words of levels and two of negations.
        for h in tl.static_range(2):
            nibbles = entries >> 16 * h
            levels = _look_up(weight_table, nibbles) | _look_up(weight_table + 2, nibbles ^ 0x8888)
            quads += (levels ^ _look_up(weight_table + 4, flips >> 16 * h),)
    return quads


@triton.jit
def _look_up(eight_bytes: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Indexes a table of eight bytes with four nibbles.

    The compiler hoists the loads out of the loop. If it kept both words in the warp's uniform registers, each use would
    cost a copy of the first, so `unshared_zero` hides that the first is the same in every lane.
    """
    return pick_bytes(tl.load(eight_bytes + unshared_zero()), tl.load(eight_bytes + 1), nibbles)


def code_table(codebook: NDArray[np.int8]) -> NDArray[np.int32]:
    """Returns the table of a coded format, which has 24 bytes for each of a code's weights.

    The first 16 are the weight's levels, which are the codebook's entries plus 31. The other 8 say, for each value of
    the code's flips, what to XOR the level with: 62 negates it, and 0 leaves it.
    """
    stored_flips = np.arange(8) >> np.arange(codebook.shape[1] - 1)[:, None] & 1
    last_flip = stored_flips.sum(0) & 1  # It makes the number of flips even.
    negations = 2 * TOP_LEVEL * np.vstack([stored_flips, last_flip])
    return np.hstack([codebook.T + TOP_LEVEL, negations]).astype(np.int8).ravel().view(np.int32)


@triton.jit
def base_column(position: tl.tensor) -> tl.tensor:
    """Returns the column of the weight that `base_codes` gives at this position of a row."""
    code = (position & 1) * 32 + (position >> 5 & 7) * 4 + (position >> 1 & 3)
    return (position & -256) + (position >> 3 & 3) * 64 + code


@triton.jit
def residual_column(position: tl.tensor) -> tl.tensor:
    """Returns the column of the weight that `residual_codes` gives at this position of a row."""
    code = (position & 1) * 32 + (position >> 4 & 7) * 4 + (position >> 1 & 3)
    return (position & -128) + (position >> 3 & 1) * 64 + code
