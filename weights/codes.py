"""Holds the `neuron` recipe's bases and residuals, as vectors of codes (docs/internals/bundle.md)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.planes import TILE_CODES, CodedFormat, Planes, tile_bytes

ROTATION_BLOCK = 256  # Before a vector is coded, each block of this many elements gets a Hadamard rotation.


@dataclass(frozen=True)
class CodedExperts:
    """Holds one layer's bases or residuals: E experts of I neurons, in coded vectors of B bytes."""

    codebook: NDArray[np.int8]  # [16, dims]
    gate_up: NDArray[np.uint8]  # [E, I, 2, B]
    gate_up_scales: NDArray[np.float32]  # [E, I, 2]
    down: NDArray[np.uint8]  # [E, I, B]
    down_scales: NDArray[np.float32]  # [E, I]

    @property
    def format(self) -> CodedFormat:
        _, width, vector_bytes = self.down.shape
        dims = self.codebook.shape[1]
        # A vector is made of whole tiles, and each code of a tile stands for `dims` weights.
        hidden = vector_bytes // tile_bytes(dims) * TILE_CODES * dims
        return CodedFormat(width=width, hidden=hidden, codebook_bytes=self.codebook.tobytes())

    @property
    def count(self) -> int:
        return len(self.down)

    def planes(self, expert: int) -> Planes:
        """Returns views of one expert's arrays: [I, 2, B], [I, 2], [I, B] and [I], in the order of the fields."""
        return self.gate_up[expert], self.gate_up_scales[expert], self.down[expert], self.down_scales[expert]


def decode(codebook: NDArray[np.int8], codes: NDArray[np.uint8]) -> NDArray[np.int8]:
    """Decodes [..., B] bytes to [..., hidden] unscaled weights. This defines the format, but serving never calls it.

    A tile holds 64 codes. Its first 32 bytes hold their codebook entries, four bits each, and the rest hold dims - 1
    sign flips for each code. Weight p of code c is element 64p + c of the decoded tile.
    """
    dims = codebook.shape[1]
    tiles = codes.reshape(-1, tile_bytes(dims))
    entry_bytes, flip_bytes = np.split(tiles, [TILE_CODES // 2], axis=1)
    entries = np.concatenate([entry_bytes & 15, entry_bytes >> 4], axis=1)

    bit_numbers = np.arange(8, dtype=np.uint8)[:, None]
    stored_flips = (flip_bytes.reshape(-1, dims - 1, 1, 8) >> bit_numbers & 1).reshape(-1, dims - 1, TILE_CODES)
    last_flip = np.bitwise_xor.reduce(stored_flips, axis=1, keepdims=True)  # It makes the number of flips even.
    flips = np.concatenate([stored_flips, last_flip], axis=1)

    weights = codebook[entries].transpose(0, 2, 1)  # [tiles, dims, codes]
    return np.asarray(np.where(flips, -weights, weights), np.int8).reshape(*codes.shape[:-1], -1)
