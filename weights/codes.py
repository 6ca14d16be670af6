"""Holds the `neuron` recipe's bases and residuals, as vectors of codes (docs/internals/bundle.md)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.planes import TILE_CODES, CodedFormat, Planes, tile_bytes

ROTATION_BLOCK = 256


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
        hidden = vector_bytes // tile_bytes(dims) * TILE_CODES * dims
        return CodedFormat(width=width, hidden=hidden, codebook_bytes=self.codebook.tobytes())

    @property
    def count(self) -> int:
        return len(self.down)

    def planes(self, expert: int) -> Planes:
        return self.gate_up[expert], self.gate_up_scales[expert], self.down[expert], self.down_scales[expert]


def decode(codebook: NDArray[np.int8], codes: NDArray[np.uint8]) -> NDArray[np.int8]:
    """Decodes [..., B] bytes to [..., hidden] unscaled weights. This defines the format, but serving never calls it."""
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
