"""Matrices in ggml's block types, and experts that are made of them. docs/internals/bundle.md describes the blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.kinds import Kind, dequantize
from rapidmoe.weights.parallel import fill_rows
from rapidmoe.weights.planes import BlockFormat, MatrixFormat, Planes
from rapidmoe.weights.quant_types import QUANT_TYPES

# The converter writes these types.
IQ1_M = Kind.IQ1_M
Q2_K = Kind.Q2_K
Q4_K = Kind.Q4_K
Q8_0 = Kind.Q8_0


@dataclass(frozen=True, eq=False)
class QuantMatrix:
    """Holds a matrix of one quant type as GGUF stores it, with a row for each output.

    Leading axes make it a stack of matrices. If the columns do not fill a row's last block, the rest is padding.
    """

    kind: Kind
    data: NDArray[np.uint8]  # [..., rows, bytes of a row]
    columns: int
    row_scales: NDArray[np.float32] | None = None  # [..., rows], if the type has them

    def __post_init__(self) -> None:
        if self.kind not in QUANT_TYPES:
            raise ValueError(f"no kernel reads a matrix of type {self.kind.name}")
        quant_type = QUANT_TYPES[self.kind]
        row_bytes = quant_type.row_bytes(self.columns)
        if self.data.shape[-1] != row_bytes:
            raise ValueError(
                f"{self.columns} weights of {self.kind.name} take {row_bytes} bytes, not {self.data.shape[-1]}"
            )
        if quant_type.has_row_scales != (self.row_scales is not None):
            raise ValueError(f"a matrix of {self.kind.name} takes row scales only if its type has them")

    @classmethod
    def empty(cls, format: MatrixFormat) -> "QuantMatrix":
        """Returns a matrix whose bytes are yet to be written."""
        quant_type = QUANT_TYPES[format.kind]
        return cls(
            kind=format.kind,
            data=np.empty((format.rows, quant_type.row_bytes(format.columns)), np.uint8),
            columns=format.columns,
            row_scales=np.empty(format.rows, np.float32) if quant_type.has_row_scales else None,
        )

    @classmethod
    def from_planes(cls, format: MatrixFormat, words: NDArray[np.uint32], scales: NDArray[Any]) -> "QuantMatrix":
        """Returns the matrix whose `planes` are these."""
        matrix = cls.empty(format)
        for view, plane in zip(matrix.planes(), (words, scales), strict=True):
            view[...] = plane
        return matrix

    @property
    def rows(self) -> int:
        return int(self.data.shape[-2])

    @property
    def format(self) -> MatrixFormat:
        return MatrixFormat(self.kind, rows=self.rows, columns=self.columns)

    @property
    def parts(self) -> tuple["QuantMatrix", ...]:
        """Returns the runs of rows that have one type each, as `MixedMatrix` does. Here that is the whole matrix."""
        return (self,)

    def __getitem__(self, index: int | slice | list[int] | None) -> "QuantMatrix":
        """Indexes the first axis as numpy does. That selects rows of a matrix, or matrices of a stack."""
        row_scales = None if self.row_scales is None else self.row_scales[index]
        return replace(self, data=self.data[index], row_scales=row_scales)

    def copy_from(self, source: "QuantMatrix") -> None:
        """Overwrites this matrix with another of the same format."""
        self.data[...] = source.data
        if self.row_scales is not None:
            self.row_scales[...] = source.row_scales

    def planes(self) -> tuple[NDArray[np.uint32], NDArray[Any]]:
        """Returns views of the words and the scales that devices read, with the shapes that `format` gives."""
        words, block_scales = QUANT_TYPES[self.kind].split(self.data)
        return words, block_scales if self.row_scales is None else self.row_scales[:, None, None]

    def dequantize(self) -> NDArray[np.float32]:
        """Returns the weights, [..., rows, columns], as ggml decodes them."""
        quant_type = QUANT_TYPES[self.kind]
        rows = self.data.reshape(-1, self.data.shape[-1])
        padded = np.empty((len(rows), quant_type.row_blocks(self.columns) * quant_type.block_weights), np.float32)
        fill_rows(padded, lambda chunk: dequantize(rows[chunk], self.kind))
        if self.row_scales is not None:
            padded *= self.row_scales.reshape(-1, 1)
        return padded[:, : self.columns].reshape(*self.data.shape[:-1], self.columns)

    def row_reader(self) -> Callable[[list[int]], NDArray[np.float32]]:
        """Returns a function that dequantizes some rows.

        Every decode step reads a row of the embedding while the CPU's caches are cold, where the general way takes 0.2
        ms. So a bundle's type gets a short one.
        """
        if self.kind != Q8_0:
            return lambda rows: self[rows].dequantize()
        blocks = self.data.view([("scale", np.float16, (1,)), ("levels", np.int8, 32)])
        scales = blocks["scale"]
        levels = blocks["levels"]
        return lambda rows: np.multiply(levels[rows], scales[rows], dtype=np.float32).reshape(len(rows), self.columns)


@dataclass(frozen=True, eq=False)
class MixedMatrix:
    """Holds a matrix whose rows differ in type, as when a GGUF's Q, K and V are joined. Its parts follow in turn."""

    parts: tuple[QuantMatrix, ...]


DenseMatrix = QuantMatrix | MixedMatrix


def quantize_matrix(matrix: NDArray[np.float32]) -> QuantMatrix:
    """Quantizes a matrix, [rows, columns], to Q8_0. The columns must fill whole blocks of 32."""

    def quantize(rows: slice) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # A block of subnormals overflows, but its scale is 0 anyway.
            return gguf.quantize(matrix[rows].ravel(), gguf.GGMLQuantizationType.Q8_0)

    quantized = QuantMatrix.empty(MatrixFormat(Q8_0, rows=len(matrix), columns=matrix.shape[-1]))
    fill_rows(quantized.data, quantize)
    return quantized


def expert_planes(matrices: Sequence[QuantMatrix]) -> Planes:
    """Splits an expert's gate, up and down into views of the six planes of words and scales that devices read."""
    words, scales = zip(*(matrix.planes() for matrix in matrices), strict=True)
    return [*words, *scales]


@dataclass(frozen=True)
class BlockExperts:
    """Holds one layer's bases or residuals as three stacks of matrices: E experts of I neurons, with hidden size H."""

    gate: QuantMatrix  # [E, I, H]
    up: QuantMatrix  # [E, I, H]
    down: QuantMatrix  # [E, H, I]

    @classmethod
    def of_one(cls, format: BlockFormat, planes: Planes) -> "BlockExperts":
        """Returns a layer that has only the expert with these planes."""
        by_matrix = zip(format.matrices, planes[:3], planes[3:], strict=True)
        return cls(*(QuantMatrix.from_planes(*fields)[None] for fields in by_matrix))

    @property
    def width(self) -> int:
        return self.gate.rows

    @property
    def hidden(self) -> int:
        return self.down.rows

    @property
    def format(self) -> BlockFormat:
        return BlockFormat(width=self.width, hidden=self.hidden, kinds=(self.gate.kind, self.up.kind, self.down.kind))

    @property
    def count(self) -> int:
        return len(self.down.data)

    def planes(self, expert: int) -> Planes:
        return expert_planes([self.gate[expert], self.up[expert], self.down[expert]])
