"""Defines how matrices and experts lie in a GPU's memory.

A dense matrix is laid out like a stack of one expert's matrix.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.cuda import formats
from rapidmoe.kernels.cuda.formats import GROUP, Format
from rapidmoe.weights.blocks import QuantMatrix
from rapidmoe.weights.planes import BlockFormat, CodedFormat, ExpertFormat, MatrixFormat
from rapidmoe.weights.quant_types import QUANT_TYPES

_ROWS_PER_COPY = 4096  # Each piece is copied on the host first, and a model's head can be a gigabyte.
_TORCH_DTYPES: dict[type[np.generic], torch.dtype] = {
    np.uint8: torch.uint8,
    np.uint16: torch.int16,
    np.uint32: torch.int32,
}


@dataclass(frozen=True, kw_only=True)
class Packed:
    """Holds a stack of matrices in one format."""

    format: Format
    words: Tensor  # int32 [matrices, rows, words]
    groups: int  # A row, with its padding, has this many groups of 32 weights.
    block_scales: Tensor | None = None  # [matrices, rows, blocks], if the type holds them apart from its words
    table: Tensor | None = None  # This is the format's lookup table.
    row_scales: Tensor | None = None  # [matrices, rows], for coded vectors

    @property
    def stride(self) -> int:
        """Returns the words from one matrix to the next.

        Triton specializes a kernel on this number's alignment. A lone matrix gives 0, so that all share one kernel.
        """
        return self.words.stride(0) if len(self.words) > 1 else 0

    @property
    def block_scales_stride(self) -> int:
        return 0 if self.block_scales is None else self.block_scales.stride(0)

    @property
    def matrix_bytes(self) -> int:
        """Returns the size of one matrix's blocks or codes."""
        block_scale_bytes = 0 if self.block_scales is None else self.block_scales[0].nbytes
        return self.words[0].nbytes + block_scale_bytes

    def split_rows(self, matrices: int) -> "Packed":
        """Returns a view of a lone matrix as a stack of this many, each with an equal part of the rows."""

        def split(tensor: Tensor) -> Tensor:
            return tensor.view(matrices, -1, tensor.shape[2])

        block_scales = None if self.block_scales is None else split(self.block_scales)
        return replace(self, words=split(self.words), block_scales=block_scales)


@dataclass(frozen=True)
class PackedExperts:
    """Holds slots for one layer's bases or residuals, as experts of I neurons with hidden size H."""

    inward: tuple[Packed, ...]  # These hold gate's I rows and then up's, in one stack unless their formats differ.
    down: Packed  # It has H rows or, if it is coded, I rows: a vector for each neuron.
    planes: list[Tensor]  # These are views [slots, ...] of the stacks, in the order of weights/planes.py.

    @property
    def coded(self) -> bool:
        """Tells whether the experts are in the `neuron` recipe's codes, and not in ggml's quant types."""
        return self.down.row_scales is not None


class _BlockStack(NamedTuple):
    """Holds matrices of a quant type, with the two views through which they are filled."""

    packed: Packed
    words: Tensor  # [matrices, rows, blocks, words]
    scales: Tensor  # [matrices, rows, blocks, 0 or 1]


def pack_matrix(matrix: QuantMatrix, device: torch.device) -> Packed:
    """Copies a dense matrix to the GPU."""

    def as_tensor(plane: NDArray[Any]) -> Tensor:
        # torch needs strides of whole words, which the views from `split` may not have.
        return torch.from_numpy(plane.copy()).view(_TORCH_DTYPES[plane.dtype.type])

    stack = _empty_blocks(MatrixFormat(matrix.kind, matrix.rows, matrix.columns), count=1, device=device)
    for first_row in range(0, matrix.rows, _ROWS_PER_COPY):
        rows = slice(first_row, first_row + _ROWS_PER_COPY)
        words, scales = matrix[rows].planes()
        stack.words[0, rows] = as_tensor(words)
        stack.scales[0, rows] = as_tensor(scales)
    return stack.packed


def empty_experts(format: ExpertFormat, slots: int, device: torch.device) -> PackedExperts:
    """Allocates room for `slots` experts, without clearing it."""
    if isinstance(format, CodedFormat):
        return _empty_coded_experts(format, slots, device)
    return _empty_block_experts(format, slots, device)


def _empty_coded_experts(format: CodedFormat, slots: int, device: torch.device) -> PackedExperts:
    """Allocates uncleared slots for experts in the `neuron` recipe's codes, with gate and up in one stack."""
    code_format = formats.CODES[format.codebook.shape[1]]
    table = torch.from_numpy(formats.code_table(format.codebook)).to(device)

    def packed(codes: Tensor, scales: Tensor) -> Packed:
        groups = format.hidden // GROUP
        return Packed(format=code_format, words=codes.view(torch.int32), groups=groups, table=table, row_scales=scales)

    def by_neuron(gate_then_up: Tensor) -> Tensor:
        """Views [slots, 2 I, ...] as the plane's [slots, I, 2, ...]."""
        return torch.unflatten(gate_then_up, 1, (2, format.width)).transpose(1, 2)

    gate_up = torch.empty(slots, 2 * format.width, format.vector_bytes, dtype=torch.uint8, device=device)
    gate_up_scales = torch.empty(slots, 2 * format.width, device=device)
    down = torch.empty(slots, format.width, format.vector_bytes, dtype=torch.uint8, device=device)
    down_scales = torch.empty(slots, format.width, device=device)
    return PackedExperts(
        inward=(packed(gate_up, gate_up_scales),),
        down=packed(down, down_scales),
        planes=[by_neuron(gate_up), by_neuron(gate_up_scales), down, down_scales],
    )


def _empty_block_experts(format: BlockFormat, slots: int, device: torch.device) -> PackedExperts:
    """Allocates uncleared slots for experts in ggml's quant types."""
    gate_format, up_format, down_format = format.matrices
    if gate_format == up_format:  # One kernel call then computes both.
        inward = [_empty_blocks(gate_format._replace(rows=2 * format.width), slots, device)]
    else:
        inward = [_empty_blocks(gate_format, slots, device), _empty_blocks(up_format, slots, device)]
    down = _empty_blocks(down_format, slots, device)

    # Splitting by I rows gives gate and then up, whether they are in one stack or in two.
    gate_words, up_words = (half for stack in inward for half in torch.split(stack.words, format.width, dim=1))
    gate_scales, up_scales = (half for stack in inward for half in torch.split(stack.scales, format.width, dim=1))
    return PackedExperts(
        inward=tuple(stack.packed for stack in inward),
        down=down.packed,
        planes=[gate_words, up_words, down.words, gate_scales, up_scales, down.scales],
    )


def _empty_blocks(format: MatrixFormat, count: int, device: torch.device) -> _BlockStack:
    """Allocates `count` uncleared matrices of a quant type, and copies its lookup table to the GPU if it has one."""
    quant_type = QUANT_TYPES[format.kind]
    words = torch.empty(count, *format.words.shape, dtype=_TORCH_DTYPES[format.words.dtype], device=device)
    scales = torch.empty(count, *format.scales.shape, dtype=_TORCH_DTYPES[format.scales.dtype], device=device)
    table = None
    if quant_type.lookup_table is not None:
        table = torch.from_numpy(quant_type.lookup_table.view(np.int32)).to(device)
    packed = Packed(
        format=formats.BLOCKS[format.kind],
        words=words.flatten(2),
        groups=quant_type.row_blocks(format.columns) * quant_type.block_weights // GROUP,
        block_scales=scales.flatten(2) if quant_type.scale_bytes else None,
        table=table,
    )
    return _BlockStack(packed=packed, words=words, scales=scales)
