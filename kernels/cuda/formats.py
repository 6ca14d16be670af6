"""Quantized matrices on the GPU. A format is one function, which every product kernel calls.

It unpacks "groups" of 32 weights. Given a matrix and some row and group numbers, it returns eight quads for each, the
scale of the first four and the scale of the rest. A weight is (its byte - the format's offset) x its scale. The numbers
come flat: on two axes, Triton may lay a warp down the rows, and then no load is coalesced.

Codes and IQ1_M blocks are read as the bundle stores them (docs/bundle.md).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.cuda.ptx import load_four, pick_bytes, stack, unshared_zero
from rapidmoe.weights.blocks import IQ1_M, BlockExperts, ternary_grid
from rapidmoe.weights.codes import CodedExperts
from rapidmoe.weights.files import StoredExperts

GROUP = 32
_Q8_BLOCK_BYTES = 34
_ROWS_AT_ONCE = 4096  # reordering makes copies, and a head is a gigabyte
_TOP_LEVEL = 31


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _q8_0(words: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor, table: tl.tensor) -> tl.tuple:
    """A row holds each block's first 16 weights, each block's last 16, and the scales. So loads are aligned."""
    start = words + row * (2 * groups + tl.cdiv(groups, 8)) * 4
    scale = _half(tl.load(start + 8 * groups + (group >> 1)) >> (group & 1) * 16)
    return load_four(start + 4 * group) + load_four(start + 4 * (groups + group)), scale, scale


@triton.jit
def _iq1_m(words: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor, grid: tl.tensor) -> tl.tuple:
    """Eight times t ± 1/8, plus 9, is a byte."""
    block, j = words + (row * (groups >> 3) + (group >> 3)) * 14, group & 7
    indices, nibbles = tl.load(block + j), tl.load(block + 8 + (j >> 1)) >> (j & 1) * 16
    first, last = tl.load(block + 12), tl.load(block + 13)
    d = _half((first >> 12 & 15) | (first >> 24 & 0xF0) | (last >> 4 & 0xF00) | (last >> 16 & 0xF000)) * 0.125
    s = tl.where(j < 4, first, last) >> (j & 2) * 8 + (j & 1) * 6
    quads = ()
    for i in tl.static_range(4):
        nibble = nibbles >> 4 * i
        point = tl.load(grid + ((indices >> 8 * i & 255) | (nibble & 7) << 8))
        delta = tl.where(nibble & 8 == 0, 0x02020202, 0)
        quads += (point << 3 & 0x18181818 | delta, point >> 1 & 0x18181818 | delta)
    return quads, d * (2 * (s & 7) + 1), d * (2 * (s >> 3 & 7) + 1)


@triton.jit
def unpack_codes(words: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor, table: tl.tensor) -> tl.tuple:
    """A group is one word of entries: eight codes. Quad 2p + h is weight p of the codes in the word's half h."""
    tile, word = words + (row * (groups >> 3) + (group >> 3)) * 14, group & 7
    entries, planes, flips = tl.load(tile + word), tile + (word & 1), 0
    for p in tl.static_range(3):  # a code's three flips end up in one nibble, placed as its entry is
        flips |= (tl.load(planes + (8 + 2 * p)) >> (word >> 1) & 0x11111111) << p
    quads = ()
    for p in tl.static_range(4):
        for h in tl.static_range(2):
            nibbles = entries >> 16 * h
            level = _look_up(table + 6 * p, nibbles) | _look_up(table + 6 * p + 2, nibbles ^ 0x8888)
            quads += (level ^ _look_up(table + 6 * p + 4, flips >> 16 * h),)
    one = tl.full(group.shape, 1.0, tl.float32)
    return quads, one, one


@triton.jit
def _look_up(eight_bytes: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """The loads leave the loop. Were both words held once for the warp, each use would cost a copy of the first."""
    return pick_bytes(tl.load(eight_bytes + unshared_zero()), tl.load(eight_bytes + 1), nibbles)


def _code_table(codebook: NDArray[np.int8]) -> NDArray[np.int32]:
    """For each of a code's weights: its 16 levels, which are the entries plus 31, and what negates a level by XOR.

    That is 62 or 0, for each value of the code's three flips. The fourth weight's flip is their parity.
    """
    flips = np.arange(8) >> np.arange(3)[:, None] & 1
    negations = 2 * _TOP_LEVEL * np.vstack([flips, flips.sum(0) & 1])
    return np.hstack([codebook.T + _TOP_LEVEL, negations]).astype(np.int8).ravel().view(np.int32)


@triton.jit
def coded_column(place: tl.tensor) -> tl.tensor:
    """The weight that `unpack_codes` yields at a place in its row."""
    return (place & -256) + (place >> 3 & 3) * 64 + (place & 1) * 32 + (place >> 5 & 7) * 4 + (place >> 1 & 3)


@triton.jit
def _same_column(place: tl.tensor) -> tl.tensor:
    return place


@triton.jit
def as_tile(quads: tl.tuple, low: tl.tensor, high: tl.tensor, OFFSET: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """What a format unpacked, as rows of bf16 for the tensor cores."""
    words, scales = stack(quads, 3), tl.join(low, high)[:, :, None, None]
    weights = ()
    for i in tl.static_range(4):
        weights += ((((words << 24 - 8 * i >> 24) - OFFSET) * scales).to(tl.bfloat16),)
    return tl.reshape(stack(weights, 2), (ROWS, words.shape[0] // ROWS * 32))


class Format(NamedTuple):
    unpack: Any
    column: Any  # from a place among the unpacked weights to its column
    offset: int


_Q8_0 = Format(_q8_0, _same_column, 0)
_IQ1_M = Format(_iq1_m, _same_column, 9)
CODES = Format(unpack_codes, coded_column, _TOP_LEVEL)


@dataclass(frozen=True)
class Packed:
    """A stack of matrices."""

    format: Format
    words: Tensor  # int32 [matrices, rows, words]
    groups: int  # in a row, with its padding
    table: Tensor | None = None
    row_scales: Tensor | None = None  # [matrices, rows]

    @property
    def stride(self) -> int:
        """From one matrix to the next. Triton specializes on its alignment, which for a lone one must not vary."""
        return self.words.stride(0) if len(self.words) > 1 else 0


@dataclass(frozen=True)
class PackedExperts:
    gate_up: Packed  # gate's I rows, then up's
    down: Packed  # H rows or, if coded, I: a vector for each neuron


def pack_matrix(blocks: NDArray[np.uint8], device: torch.device) -> Packed:
    groups = blocks.shape[1] // _Q8_BLOCK_BYTES
    row_bytes = groups * _Q8_BLOCK_BYTES + -groups % 8 * 2  # a multiple of 16
    packed = torch.empty(len(blocks), row_bytes, dtype=torch.uint8, device=device)
    for first in range(0, len(blocks), _ROWS_AT_ONCE):
        some = blocks[first : first + _ROWS_AT_ONCE].reshape(-1, groups, _Q8_BLOCK_BYTES)
        parts = [some[..., 2:18], some[..., 18:], some[..., :2], np.zeros((len(some), -groups % 8, 2), np.uint8)]
        rows = np.concatenate([part.reshape(len(some), -1) for part in parts], axis=1)
        packed[first : first + len(some)] = torch.from_numpy(rows)
    return Packed(_Q8_0, packed.view(torch.int32)[None], groups)


def pack_experts(base: StoredExperts, device: torch.device) -> PackedExperts:
    def joined(*arrays: NDArray[Any]) -> Tensor:
        return _upload(arrays, device)

    def packed(kind: Format, table: Tensor, data: Tensor, scales: Tensor | None = None) -> Packed:
        return Packed(kind, data.view(torch.int32), data.shape[-1] // 7, table, scales)  # both take 7 bytes a group

    if isinstance(base, CodedExperts) and base.codebook.shape[1] == 4:
        table = torch.from_numpy(_code_table(base.codebook)).to(device)
        gate_up, scales = (joined(array[:, :, 0], array[:, :, 1]) for array in (base.gate_up, base.gate_up_scales))
        down = packed(CODES, table, joined(base.down), joined(base.down_scales))
        return PackedExperts(packed(CODES, table, gate_up, scales), down)
    if isinstance(base, BlockExperts) and {base.gate.kind, base.up.kind, base.down.kind} == {IQ1_M}:
        grid = torch.from_numpy(ternary_grid().view(np.int32)).to(device)
        gate_up = joined(base.gate.data, base.up.data)
        return PackedExperts(packed(_IQ1_M, grid, gate_up), packed(_IQ1_M, grid, joined(base.down.data)))
    raise ValueError("the cuda device reads only bases: codes of four weights, or IQ1_M")


def _upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Joined along their second axis, an expert at a time: the host never holds a copy of a layer."""
    experts, rows, *rest = arrays[0].shape
    dtype = torch.uint8 if arrays[0].dtype == np.uint8 else torch.float32
    whole = torch.empty(experts, len(arrays) * rows, *rest, dtype=dtype, device=device)
    for expert in range(experts):
        whole[expert] = torch.from_numpy(np.concatenate([array[expert] for array in arrays]))
    return whole
