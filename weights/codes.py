"""Holds the `neuron` recipe's bases and residuals, as vectors of codes (docs/internals/bundle.md)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.planes import OCTET_CODES, TILE_CODES, Code, CodedFormat, Planes

ROTATION_BLOCK = 256  # Before a vector is coded, each block of this many elements gets a Hadamard rotation.


@dataclass(frozen=True)
class CodedExperts:
    """Holds one layer's bases, or one stage of its residuals: E experts of I neurons, in coded vectors of B bytes."""

    codebook: NDArray[np.int8]  # [entries, dims]
    gate_up: NDArray[np.uint8]  # [E, I, 2, B]
    gate_up_scales: NDArray[np.float32]  # [E, I, 2]
    down: NDArray[np.uint8]  # [E, I, B]
    down_scales: NDArray[np.float32]  # [E, I]

    @property
    def format(self) -> CodedFormat:
        _, width, vector_bytes = self.down.shape
        code = Code(*self.codebook.shape)
        return CodedFormat(
            width=width, hidden=code.vector_weights(vector_bytes), code=code, codebook_bytes=self.codebook.tobytes()
        )

    @property
    def count(self) -> int:
        return len(self.down)

    def planes(self, expert: int) -> Planes:
        """Returns views of one expert's arrays: [I, 2, B], [I, 2], [I, B] and [I], in the order of the fields."""
        return self.gate_up[expert], self.gate_up_scales[expert], self.down[expert], self.down_scales[expert]


def nibble_table(codebook: NDArray[np.int8]) -> NDArray[np.int8]:
    """Returns the weights [16, dims] that each nibble stands for. With 8 entries, its top bit flips both signs."""
    return codebook if len(codebook) == 16 else np.concatenate([codebook, -codebook])


def decode(codebook: NDArray[np.int8], codes: NDArray[np.uint8]) -> NDArray[np.int8]:
    """Decodes [..., B] bytes to [..., hidden] unscaled weights. This defines the format, but serving never calls it.

    A vector is as many whole tiles as fit, and then a tail of octets.
    """
    size_bytes = codes.shape[-1]
    tiles, tail = np.split(codes, [size_bytes - size_bytes % Code(*codebook.shape).tile_bytes], axis=-1)
    parts = [_decode_tiles(codebook, tiles), _decode_octets(codebook, tail)]
    vectors = codes.size // size_bytes
    return np.concatenate([part.reshape(*codes.shape[:-1], part.size // vectors) for part in parts], axis=-1)


def _decode_tiles(codebook: NDArray[np.int8], codes: NDArray[np.uint8]) -> NDArray[np.int8]:
    """Decodes tiles of 64 codes, in which weight p of code c is element 64p + c.

    A tile's first 32 bytes hold the codes' nibbles, and the rest hold the sign planes.
    """
    code = Code(*codebook.shape)
    tiles = codes.reshape(-1, code.tile_bytes)
    nibble_bytes, flip_bytes = np.split(tiles, [TILE_CODES // 2], axis=1)
    nibbles = np.concatenate([nibble_bytes & 15, nibble_bytes >> 4], axis=1)
    bit_numbers = np.arange(8, dtype=np.uint8)[:, None]
    flips = flip_bytes.reshape(len(tiles), code.sign_planes, 1, 8) >> bit_numbers & 1
    return _weights(codebook, nibbles, flips.reshape(len(tiles), code.sign_planes, TILE_CODES))


def _decode_octets(codebook: NDArray[np.int8], codes: NDArray[np.uint8]) -> NDArray[np.int8]:
    """Decodes octets of 8 codes, in which weight p of code c is element 8p + c.

    An octet is a row of nibbles, with the low one of each byte first. Nibble c belongs to code c. If there are sign
    planes, eight more follow, and bit p of nibble 8 + c is flip p of code c.
    """
    code = Code(*codebook.shape)
    words = np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, code.octet_bytes // 4, OCTET_CODES)
    bit_numbers = np.arange(code.sign_planes, dtype=np.uint8)[:, None]
    return _weights(codebook, nibbles=words[:, 0], stored_flips=words[:, 1:] >> bit_numbers & 1)


def _weights(codebook: NDArray[np.int8], nibbles: NDArray[Any], stored_flips: NDArray[Any]) -> NDArray[np.int8]:
    """Returns the weights [n, dims, codes] of `nibbles` [n, codes] with their `stored_flips` [n, planes, codes]."""
    last_flip = np.bitwise_xor.reduce(stored_flips, axis=1, keepdims=True)  # It makes the number of flips even.
    flips = np.concatenate([stored_flips, last_flip], axis=1)
    weights = nibble_table(codebook)[nibbles].transpose(0, 2, 1)
    return np.asarray(np.where(flips, -weights, weights), np.int8)
