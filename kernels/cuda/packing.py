"""How matrices and experts lie in a GPU's memory."""

from dataclasses import dataclass

import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.cuda import formats
from rapidmoe.kernels.cuda.formats import GROUP, Format
from rapidmoe.weights.blocks import ternary_grid
from rapidmoe.weights.planes import BLOCK_WORDS, BlockFormat, CodedFormat, ExpertFormat

_Q8_BLOCK_BYTES = 34
_ROWS_AT_ONCE = 4096  # reordering makes copies, and a head is a gigabyte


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
    inward: tuple[Packed, ...]  # gate's I rows, then up's: in one stack, unless their formats differ
    down: Packed  # H rows or, if coded, I: a vector for each neuron
    planes: list[Tensor]  # views of those, [slots, ...]

    @property
    def coded(self) -> bool:
        return self.down.row_scales is not None


def pack_matrix(blocks: NDArray[np.uint8], device: torch.device) -> Packed:
    groups = blocks.shape[1] // _Q8_BLOCK_BYTES
    row_bytes = groups * _Q8_BLOCK_BYTES + -groups % 8 * 2  # a multiple of 16
    packed = torch.empty(len(blocks), row_bytes, dtype=torch.uint8, device=device)
    for first in range(0, len(blocks), _ROWS_AT_ONCE):
        some = blocks[first : first + _ROWS_AT_ONCE].reshape(-1, groups, _Q8_BLOCK_BYTES)
        parts = [some[..., 2:18], some[..., 18:], some[..., :2], np.zeros((len(some), -groups % 8, 2), np.uint8)]
        rows = np.concatenate([part.reshape(len(some), -1) for part in parts], axis=1)
        packed[first : first + len(some)] = torch.from_numpy(rows)
    return Packed(formats.Q8_0, packed.view(torch.int32)[None], groups)


def empty_experts(format: ExpertFormat, slots: int, device: torch.device) -> PackedExperts:
    return _coded(format, slots, device) if isinstance(format, CodedFormat) else _in_blocks(format, slots, device)


def _coded(format: CodedFormat, slots: int, device: torch.device) -> PackedExperts:
    kind, table = (
        formats.CODES[format.codebook.shape[1]],
        torch.from_numpy(formats.code_table(format.codebook)).to(device),
    )
    width, size = format.shapes[2][1]

    def vectors(rows: int) -> tuple[Packed, Tensor, Tensor]:
        codes = torch.empty(slots, rows, size, dtype=torch.uint8, device=device)
        scales = torch.empty(slots, rows, device=device)
        return Packed(kind, codes.view(torch.int32), format.hidden // GROUP, table, scales), codes, scales

    (gate_up, *inward), (down, *outward) = vectors(2 * width), vectors(width)
    planes = [torch.unflatten(each, 1, (2, width)).transpose(1, 2) for each in inward] + outward
    return PackedExperts((gate_up,), down, planes)


def _in_blocks(format: BlockFormat, slots: int, device: torch.device) -> PackedExperts:
    def matrices(plane: int, stacked: int = 1) -> Packed:
        kind, (_, (rows, words)) = format.kinds[plane], format.shapes[plane]
        grid = torch.from_numpy(ternary_grid().view(np.int32)).to(device) if kind == Kind.IQ1_M else None
        empty = torch.empty(slots, stacked * rows, words, dtype=torch.int32, device=device)
        return Packed(formats.BLOCKS[kind], empty, words // BLOCK_WORDS[kind] * 8, grid)

    inward = (matrices(0, stacked=2),) if format.kinds[0] == format.kinds[1] else (matrices(0), matrices(1))
    gate, up = (rows for each in inward for rows in torch.split(each.words, format.width, 1))
    return PackedExperts(inward, down := matrices(2), [gate, up, down.words])
