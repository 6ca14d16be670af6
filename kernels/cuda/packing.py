"""Defines how matrices and experts lie in a GPU's memory.

A dense matrix is laid out like a stack of one expert's matrix.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.cuda.formats.codes import code_table
from rapidmoe.kernels.cuda.formats.table import BLOCKS, Format, coded_format
from rapidmoe.weights.blocks import QuantMatrix
from rapidmoe.weights.parallel import prefetched
from rapidmoe.weights.planes import BlockFormat, CodedFormat, ExpertFormat, MatrixFormat, PlaneSpec
from rapidmoe.weights.quant_types import QUANT_TYPES

_ROWS_PER_COPY = 4096  # Each piece is copied on the host first, and a model's head can be a gigabyte.
_TORCH_DTYPES: dict[type[np.generic], torch.dtype] = {
    np.uint8: torch.uint8,
    np.uint16: torch.int16,
    np.uint32: torch.int32,
    np.float32: torch.float32,
}


@dataclass(frozen=True, kw_only=True)
class Packed:
    """Holds a stack of matrices in one format."""

    format: Format
    words: Tensor  # int32 [matrices, rows, words]
    columns: int  # A row, with its padding, has this many weights.
    block_scales: Tensor | None = None  # [matrices, rows, blocks], if the type holds them apart from its words
    table: Tensor | None = None  # This is the format's lookup table.
    row_scales: Tensor | None = None  # [matrices, rows], for coded vectors and for the types that have them

    @property
    def rows(self) -> int:
        return self.words.shape[1]

    @property
    def groups(self) -> int:
        """Returns the number of groups that the format unpacks from one row."""
        return self.columns // self.format.group_weights

    @property
    def stride(self) -> int:
        """Returns the words from one matrix to the next.

        Triton specializes a kernel on this number's alignment. A lone matrix gives 0, so that all share one kernel.
        """
        return self.words.stride(0) if len(self.words) > 1 else 0

    @property
    def matrix_bytes(self) -> int:
        """Returns the size of one matrix, with its scales."""
        return sum(plane[0].nbytes for plane in (self.words, self.block_scales, self.row_scales) if plane is not None)

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments by which a kernel reads the stack."""
        return {
            "words": self.words,
            "block_scales": self.block_scales,
            "table": self.table,
            "row_scales": self.row_scales,
            "outputs": self.rows,
            "groups": self.groups,
            "stride": self.stride,
            "block_scales_stride": 0 if self.block_scales is None else self.block_scales.stride(0),
            "unpack": self.format.unpack,
            "FLOATS": self.format.floats,
            "OFFSET": self.format.offset,
        }

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        """Returns a stack whose words and scales are the result of `change`. It shares this one's table."""
        return replace(
            self,
            words=change(self.words),
            block_scales=None if self.block_scales is None else change(self.block_scales),
            row_scales=None if self.row_scales is None else change(self.row_scales),
        )

    def split_rows(self, matrices: int) -> "Packed":
        """Returns a view of a lone matrix as a stack of this many, each with an equal part of the rows."""
        return self.map(lambda plane: plane.view(matrices, -1, *plane.shape[2:]))


PackedMatrix = tuple[Packed, ...]  # A dense matrix has a part for each run of rows that share a type.


@dataclass(frozen=True, kw_only=True)
class PackedExperts:
    """Holds slots for one layer's bases or residuals, as experts of I neurons with hidden size H."""

    inward: tuple[Packed, ...]  # These hold gate's I rows and then up's, in one stack unless their formats differ.
    down: Packed  # It has H rows or, if it is coded, I rows: a vector for each neuron.
    planes: list[Tensor]  # These are views [slots, ...] of the stacks, in the order of weights/planes.py.
    coded: bool  # The experts are in the `neuron` recipe's codes, and not in ggml's quant types.


class _BlockStack(NamedTuple):
    """Holds matrices of a quant type, with the two views through which they are filled."""

    packed: Packed
    words: Tensor  # [matrices, rows, blocks, words]
    scales: Tensor  # [matrices, *the shape of `MatrixFormat.scales`]


class Packer:
    """Allocates matrices and experts on one GPU. They share its one copy of each lookup table."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: dict[bytes, Tensor] = {}

    def pack_matrix(self, matrix: QuantMatrix) -> Packed:
        """Copies a dense matrix to the GPU a piece at a time, while other threads read the next pieces."""

        def read(rows: slice) -> list[Tensor]:
            # torch needs strides of whole words, which the views from `split` may not have.
            planes = [plane.copy() for plane in matrix[rows].planes()]
            return [torch.from_numpy(plane).view(_TORCH_DTYPES[plane.dtype.type]) for plane in planes]

        stack = self._empty_blocks(matrix.format, count=1)
        pieces = [slice(first, first + _ROWS_PER_COPY) for first in range(0, matrix.rows, _ROWS_PER_COPY)]
        piece_bytes = matrix[:_ROWS_PER_COPY].format.size_bytes
        for rows, (words, scales) in zip(pieces, prefetched(read, pieces, piece_bytes), strict=True):
            stack.words[0, rows] = words
            stack.scales[0, rows] = scales
        return stack.packed

    def empty_experts(self, format: ExpertFormat, slots: int) -> PackedExperts:
        """Allocates room for `slots` experts, without clearing it."""
        if isinstance(format, CodedFormat):
            return self._empty_coded_experts(format, slots)
        return self._empty_block_experts(format, slots)

    def _empty_coded_experts(self, format: CodedFormat, slots: int) -> PackedExperts:
        """Allocates uncleared slots for experts in the `neuron` recipe's codes, with gate and up in one stack."""

        def packed(codes: Tensor, scales: Tensor) -> Packed:
            return Packed(
                format=coded_format(format.code, format.hidden),
                words=codes.view(torch.int32),
                columns=format.hidden,
                table=self._table(code_table(format.codebook)),
                row_scales=scales,
            )

        def by_neuron(gate_then_up: Tensor) -> Tensor:
            """Views [slots, 2 I, ...] as the plane's [slots, I, 2, ...]."""
            return torch.unflatten(gate_then_up, 1, (2, format.width)).transpose(1, 2)

        gate_up = self._empty(slots, PlaneSpec(np.uint8, (2 * format.width, format.vector_bytes)))
        gate_up_scales = self._empty(slots, PlaneSpec(np.float32, (2 * format.width,)))
        down = self._empty(slots, PlaneSpec(np.uint8, (format.width, format.vector_bytes)))
        down_scales = self._empty(slots, PlaneSpec(np.float32, (format.width,)))
        return PackedExperts(
            inward=(packed(gate_up, gate_up_scales),),
            down=packed(down, down_scales),
            planes=[by_neuron(gate_up), by_neuron(gate_up_scales), down, down_scales],
            coded=True,
        )

    def _empty_block_experts(self, format: BlockFormat, slots: int) -> PackedExperts:
        """Allocates uncleared slots for experts in ggml's quant types."""
        gate_format, up_format, down_format = format.matrices
        if gate_format == up_format:  # One kernel call then computes both.
            inward = [self._empty_blocks(gate_format._replace(rows=2 * format.width), slots)]
        else:
            inward = [self._empty_blocks(gate_format, slots), self._empty_blocks(up_format, slots)]
        down = self._empty_blocks(down_format, slots)

        # Splitting by I rows gives gate and then up, whether they are in one stack or in two.
        gate_words, up_words = (half for stack in inward for half in torch.split(stack.words, format.width, dim=1))
        gate_scales, up_scales = (half for stack in inward for half in torch.split(stack.scales, format.width, dim=1))
        return PackedExperts(
            inward=tuple(stack.packed for stack in inward),
            down=down.packed,
            planes=[gate_words, up_words, down.words, gate_scales, up_scales, down.scales],
            coded=False,
        )

    def _empty_blocks(self, format: MatrixFormat, count: int) -> _BlockStack:
        """Allocates `count` uncleared matrices of a quant type."""
        quant_type = QUANT_TYPES[format.kind]
        words = self._empty(count, format.words)
        scales = self._empty(count, format.scales)
        packed = Packed(
            format=BLOCKS[format.kind],
            words=words.flatten(2),
            columns=quant_type.row_blocks(format.columns) * quant_type.block_weights,
            block_scales=scales.flatten(2) if quant_type.scale_bytes else None,
            table=None if quant_type.lookup_table is None else self._table(quant_type.lookup_table.view(np.int32)),
            row_scales=scales.flatten(1) if quant_type.has_row_scales else None,
        )
        return _BlockStack(packed=packed, words=words, scales=scales)

    def _empty(self, count: int, plane: PlaneSpec) -> Tensor:
        """Allocates a plane for `count` matrices. It is a tensor of its own, so it starts at an aligned address."""
        return torch.empty(count, *plane.shape, dtype=_TORCH_DTYPES[plane.dtype], device=self._device)

    def _table(self, words: NDArray[np.int32]) -> Tensor:
        """Returns the GPU's copy of a lookup table, which it makes on the first call."""
        key = words.tobytes()
        if key not in self._tables:
            self._tables[key] = torch.from_numpy(words).to(self._device)
        return self._tables[key]
