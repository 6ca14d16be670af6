"""The format of bases and residuals (docs/bundle.md): vectors of codes that each stand for a few weights."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.planes import TILE_CODES, CodedFormat, Planes, tile_bytes

ROTATION_BLOCK = 256


@dataclass(frozen=True)
class CodedExperts:
    """One layer's bases, or its residuals: E experts of I neurons, in vectors of B bytes."""

    codebook: NDArray[np.int8]  # [16, dims]
    gate_up: NDArray[np.uint8]  # [E, I, 2, B]
    gate_up_scales: NDArray[np.float32]  # [E, I, 2]
    down: NDArray[np.uint8]  # [E, I, B]
    down_scales: NDArray[np.float32]  # [E, I]

    @property
    def format(self) -> CodedFormat:
        (_, width, size), dims = self.down.shape, self.codebook.shape[1]
        return CodedFormat(width, size // tile_bytes(dims) * TILE_CODES * dims, self.codebook.tobytes())

    @property
    def count(self) -> int:
        return len(self.down)

    def planes(self, expert: int) -> Planes:
        return self.gate_up[expert], self.gate_up_scales[expert], self.down[expert], self.down_scales[expert]


def decode(codebook: NDArray[np.int8], codes: NDArray[np.uint8]) -> NDArray[np.int8]:
    """[..., B] bytes to [..., hidden] unscaled weights. This is the format's definition; serving never calls it."""
    dims = codebook.shape[1]
    tiles = codes.reshape(-1, tile_bytes(dims))
    entries = np.concatenate([tiles[:, :32] & 15, tiles[:, :32] >> 4], axis=1)
    planes = tiles[:, 32:].reshape(-1, dims - 1, 1, 8)
    flips = (planes >> np.arange(8, dtype=np.uint8)[:, None] & 1).reshape(-1, dims - 1, TILE_CODES)
    flips = np.concatenate([flips, np.bitwise_xor.reduce(flips, axis=1, keepdims=True)], axis=1)
    weights = codebook[entries].transpose(0, 2, 1)
    return np.asarray(np.where(flips, -weights, weights), np.int8).reshape(*codes.shape[:-1], -1)
