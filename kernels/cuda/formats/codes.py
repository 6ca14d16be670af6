"""Unpacks the `neuron` recipe's three codes, which docs/internals/bundle.md describes."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from rapidmoe.kernels.cuda.formats.fields import superblock
from rapidmoe.kernels.cuda.ptx import pick_bytes, unshared_zero
from rapidmoe.weights.codes import nibble_table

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
def first_stage_codes(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Unpacks one group of a residual's first stage: 16 codes of two weights, in the order of `residual_column`.

    A tile has four groups in 10 words. The scales are 1, because a coded vector has one scale for its whole row.
    """
    tile = words + (row * (groups >> 2) + (group >> 2)) * 10
    word = (group & 3) * 2
    one = tl.full(group.shape, 1.0, tl.float32)
    return _eight_codes(tile, word, table, DIMS=2) + _eight_codes(tile, word + 1, table, DIMS=2), (one, one)


@triton.jit
def second_stage_codes(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Does the same for the second stage, which has no sign planes. So any group is two words, even in a tail."""
    entries = words + 2 * (row * groups + group)
    one = tl.full(group.shape, 1.0, tl.float32)
    first = _decode(tl.load(entries), None, table, DIMS=2)
    second = _decode(tl.load(entries + 1), None, table, DIMS=2)
    return first + second, (one, one)


@triton.jit
def base_codes_with_tail(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Does what `base_codes` does, for vectors that end in a tail. There a group is one octet, in two words."""
    tiles = groups >> 3
    tile = words + row * (14 * tiles + 2 * (groups & 7)) + 14 * (group >> 3)
    one = tl.full(group.shape, 1.0, tl.float32)
    return _eight_codes_or_octet(tile, group & 7, group >> 3 == tiles, table, DIMS=4), (one, one)


@triton.jit
def first_stage_codes_with_tail(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Does what `first_stage_codes` does, for vectors that end in a tail. There a group is two octets: four words."""
    tiles = groups >> 2
    tile = words + row * (10 * tiles + 4 * (groups & 3)) + 10 * (group >> 2)
    word = (group & 3) * 2
    in_tail = group >> 2 == tiles
    first = _eight_codes_or_octet(tile, word, in_tail, table, DIMS=2)
    second = _eight_codes_or_octet(tile, word + 1, in_tail, table, DIMS=2)
    one = tl.full(group.shape, 1.0, tl.float32)
    return first + second, (one, one)


@triton.jit
def _eight_codes(tile: tl.tensor, word: tl.tensor, table: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """Decodes one word of a tile's entry numbers, with the flips that the tile's sign planes have for it."""
    entries = tl.load(tile + word)
    flip_words = tile + (word & 1)
    flips = 0  # A code's flips end up in one nibble, in the same position as its entry number.
    for p in tl.static_range(DIMS - 1):
        flips |= (tl.load(flip_words + (8 + 2 * p)) >> (word >> 1) & 0x11111111) << p
    return _decode(entries, flips, table, DIMS)


@triton.jit
def _eight_codes_or_octet(
    tile: tl.tensor, word: tl.tensor, in_tail: tl.tensor, table: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """Does what `_eight_codes` does or, where `tile` is a vector's tail, decodes its octet number `word`.

    Only addresses and shifts differ between the two, so a warp does not diverge.
    """
    entries = tl.load(tile + tl.where(in_tail, 2 * word, word))
    flips = 0
    for p in tl.static_range(DIMS - 1):
        flip_word = tl.load(tile + tl.where(in_tail, 2 * word + 1, (word & 1) + (8 + 2 * p)))
        flips |= (flip_word >> tl.where(in_tail, p, word >> 1) & 0x11111111) << p
    return _decode(entries, flips, table, DIMS)


@triton.jit
def _decode(entries: tl.tensor, flips: tl.tensor, table: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """Decodes eight codes. Quad 2p + h holds weight p of the four that are in half h of `entries` and `flips`.

    A code is a 4-bit number of a codebook entry, which has DIMS weights, and any flips that negate some of them.
    `pick_bytes` indexes only eight bytes, so the 16 entries take two look-ups, of which one gives 0.
    """
    quads = ()
    for p in tl.static_range(DIMS):
        weight_table = table + 6 * p  # `code_table` gives each weight four words of levels and two of negations.
        for h in tl.static_range(2):
            nibbles = entries >> 16 * h
            levels = _look_up(weight_table, nibbles) | _look_up(weight_table + 2, nibbles ^ 0x8888)
            if flips is not None:
                levels ^= _look_up(weight_table + 4, flips >> 16 * h)
            quads += (levels,)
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
    return np.hstack([nibble_table(codebook).T + TOP_LEVEL, negations]).astype(np.int8).ravel().view(np.int32)


@triton.jit
def base_column(position: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Returns the column of the weight that `base_codes` gives at this position of a row."""
    code = (position & 1) * 32 + (position >> 5 & 7) * 4 + (position >> 1 & 3)
    return (position & -256) + (position >> 3 & 3) * 64 + code


@triton.jit
def residual_column(position: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Returns the column of the weight that either stage gives at this position of a row."""
    code = (position & 1) * 32 + (position >> 4 & 7) * 4 + (position >> 1 & 3)
    return (position & -128) + (position >> 3 & 1) * 64 + code


@triton.jit
def base_column_with_tail(position: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Does what `base_column` does, in a row of `columns` weights. Its tail unpacks in the order of the columns."""
    return tl.where(position < (columns & -256), base_column(position, columns), position)


@triton.jit
def residual_column_with_tail(position: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Does what `residual_column` does, in a row of `columns` weights. Its tail unpacks in the order of the columns."""
    return tl.where(position < (columns & -128), residual_column(position, columns), position)
