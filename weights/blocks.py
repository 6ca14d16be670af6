"""Matrices in ggml's block types, and experts that are made of them. docs/internals/bundle.md describes the blocks."""

from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from rapidmoe.weights.parallel import fill_rows
from rapidmoe.weights.planes import BlockFormat, Planes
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

    def __post_init__(self) -> None:
        if self.kind not in QUANT_TYPES:
            raise ValueError(f"no kernel reads a matrix of type {self.kind.name}")
        row_bytes = QUANT_TYPES[self.kind].row_bytes(self.columns)
        if self.data.shape[-1] != row_bytes:
            raise ValueError(
                f"{self.columns} weights of {self.kind.name} take {row_bytes} bytes, not {self.data.shape[-1]}"
            )

    @property
    def rows(self) -> int:
        return int(self.data.shape[-2])

    def dequantize(self) -> NDArray[np.float32]:
        """Returns the weights, [..., rows, columns], as ggml decodes them."""
        rows = self.data.reshape(-1, self.data.shape[-1])
        padded = np.empty(gguf.quant_shape_from_byte_shape(rows.shape, self.kind), np.float32)
        fill_rows(padded, lambda chunk: gguf.dequantize(rows[chunk].ravel(), self.kind))
        return padded[:, : self.columns].reshape(*self.data.shape[:-1], self.columns)

    def dequantize_rows(self, rows: list[int]) -> NDArray[np.float32]:
        """Returns the weights of the listed rows, as an embedding lookup does."""
        if not rows:
            return np.empty((0, self.columns), np.float32)
        # The library decodes one long row in one pass, but several rows in batches of 16.
        padded = gguf.dequantize(self.data[rows].ravel(), self.kind)
        return np.asarray(padded, np.float32).reshape(len(rows), -1)[:, : self.columns]


def quantize_matrix(matrix: NDArray[np.float32]) -> QuantMatrix:
    """Quantizes a matrix, [rows, columns], to Q8_0. The columns must fill whole blocks of 32."""

    def quantize(rows: slice) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # A block of subnormals overflows, but its scale is 0 anyway.
            return gguf.quantize(matrix[rows].ravel(), Q8_0)

    data = np.empty(gguf.quant_shape_to_byte_shape(matrix.shape, Q8_0), np.uint8)
    fill_rows(data, quantize)
    return QuantMatrix(kind=Q8_0, data=data, columns=matrix.shape[-1])


@dataclass(frozen=True)
class BlockExperts:
    """Holds one layer's bases or residuals as three stacks of matrices: E experts of I neurons, with hidden size H."""

    gate: QuantMatrix  # [E, I, H]
    up: QuantMatrix  # [E, I, H]
    down: QuantMatrix  # [E, H, I]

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
        """Returns one expert's gate, up and down, split into the six arrays of words and scales that devices read."""
        return self.format.from_gguf_bytes([stack.data[expert] for stack in (self.gate, self.up, self.down)])
