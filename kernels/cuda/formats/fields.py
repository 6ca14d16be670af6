"""Reads the fields and bit patterns that several families of quant types share."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from rapidmoe.kernels.cuda.ptx import pick_bytes


def constant_quads(levels: Sequence[int]) -> tl.constexpr:
    """Packs a small table of int8 levels into quads, which are compiled into the kernels that use them."""
    return tl.constexpr(tuple(np.array(levels, np.int8).view(np.int32).tolist()))


@triton.jit
def half(bits: tl.tensor) -> tl.tensor:
    """Widens the fp16 value in the low 16 bits."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def superblock(row: tl.tensor, group: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """Returns the index in the matrix of a group's block of 256 weights, and j, the group's place among its eight."""
    return row * (groups >> 3) + (group >> 3), group & 7


@triton.jit
def byte_at(words: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Returns byte n of an array in the low 8 bits. The bits above them are not cleared."""
    return tl.load(words + (n >> 2)) >> (n & 3) * 8


@triton.jit
def byte_pair_at(words: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Returns bytes 2n and 2n + 1 of an array in the low 16 bits. The bits above them are not cleared."""
    return tl.load(words + (n >> 1)) >> (n & 1) * 16


@triton.jit
def spread_bits(bits: tl.tensor) -> tl.tensor:
    """Returns a quad whose byte i is bit i of `bits`. The product adds copies that are shifted by 0, 7, 14 and 21."""
    return (bits & 15) * 0x00204081 & 0x01010101


@triton.jit
def even_and_odd_bytes(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """Deals the eight bytes of two quads alternately into two quads."""
    return pick_bytes(first, second, 0x6420), pick_bytes(first, second, 0x7531)
