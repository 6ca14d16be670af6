"""Implements rotary position embeddings (RoPE), plain or stretched by YaRN (Peng et al., 2023)."""

import math
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rapidmoe.kernels.rope_style import RopeStyle
from rapidmoe.layers.common.spec import KernelUse, require
from rapidmoe.protocols.keys import Positive, RopeTheta, Size

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import DenseOps, Device
    from rapidmoe.layers.common.decoder import Layer

_FREQUENCIES = "rope_frequencies"
_NEGATED_FREQUENCIES = "rope_negated_frequencies"


class Yarn(Struct, frozen=True, kw_only=True):
    """Slows the low frequencies, so that a model reaches `factor` times the positions that it was trained on."""

    factor: Positive
    original_positions: Size
    beta_fast: Positive  # A pair that rotates more often than this in the original length keeps its frequency.
    beta_slow: Positive  # A pair that rotates less often than this is slowed by the whole factor.
    truncate: bool = True  # The ramp between those two begins and ends at whole pairs.


class Rope(Struct, frozen=True, kw_only=True):
    """Rotates `dim` elements of each head, and scales them by `gain`.

    Those are the first elements, and element i is paired with i + dim / 2. With `trailing_neighbours` they are the
    last, and each is paired with its neighbour.
    """

    dim: Size
    theta: RopeTheta
    gain: Positive = 1.0
    yarn: Yarn | None = None
    trailing_neighbours: bool = False

    def __post_init__(self) -> None:
        require(self.dim % 2 == 0, f"its RoPE would rotate an odd number of elements, {self.dim}")

    def apply(self, layer: "Layer", x: "Tensor", batch: "Batch", lag: int = 0) -> "Tensor":
        """Rotates x [T, heads, head size], as if each row stood `lag` positions earlier.

        The block's constants must include `constants`.
        """
        return self._rotate(layer.ops, x, batch, layer.tensors[_FREQUENCIES], lag)

    def apply_inverse(self, layer: "Layer", x: "Tensor", batch: "Batch") -> "Tensor":
        """Rotates x the other way, with the same gain. The block's constants must include `inverse_constants`."""
        return self._rotate(layer.ops, x, batch, layer.tensors[_NEGATED_FREQUENCIES], lag=0)

    def loaded_frequencies(self, layer: "Layer") -> "Tensor":
        return layer.tensors[_FREQUENCIES]

    def constants(self) -> dict[str, "Tensor"]:
        return {_FREQUENCIES: self.frequencies()}

    def inverse_constants(self) -> dict[str, "Tensor"]:
        return {_NEGATED_FREQUENCIES: -self.frequencies()}

    def frequencies(self) -> "Tensor":
        """Returns each pair's angle per position. It uses torch's float32, so that it rounds as transformers does."""
        import torch

        frequencies = 1.0 / torch.pow(self.theta, torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim)
        if self.yarn is None:
            return frequencies
        first = max(self._pair_with_rotations(self.yarn.beta_fast, self.yarn), 0)
        last = min(self._pair_with_rotations(self.yarn.beta_slow, self.yarn), self.dim - 1)
        if self.yarn.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        # The ramp is 0 for the pairs that keep their frequency, and 1 for those that are slowed by the whole factor.
        ramp = (torch.arange(self.dim // 2) - first) / (last - first or 1e-3)
        return frequencies.lerp(frequencies / self.yarn.factor, ramp.clamp(0, 1))

    def source_order(self, interleaved: bool) -> NDArray[np.intp]:
        """Returns where a source has each rotated element. An interleaved source pairs element 2i with 2i + 1."""
        elements = np.arange(self.dim)
        return elements.reshape(-1, 2).T.ravel() if interleaved else elements

    def kernel_use(self, heads: int, head_dim: int, lag: int = 0) -> KernelUse:
        """Describes a call of RoPE on rows of [heads, head_dim], for the self-test."""

        def call(device: "Device", batch: "Batch", state: None, x: "Tensor") -> "Tensor":
            return self._rotate(device.dense, x, batch, device.upload(self.frequencies()), lag)

        return KernelUse(name="rope", row_shapes=[(heads, head_dim)], call=call)

    def _rotate(self, ops: "DenseOps", x: "Tensor", batch: "Batch", frequencies: "Tensor", lag: int) -> "Tensor":
        style = RopeStyle(trailing_neighbours=self.trailing_neighbours, lag=lag)
        return ops.rope(x, batch.positions, frequencies, self.gain, style)

    def _pair_with_rotations(self, rotations: float, yarn: Yarn) -> float:
        """Returns the fractional index of the pair that makes this many full turns over the original length."""
        return self.dim / 2 * math.log(yarn.original_positions / (rotations * math.tau), self.theta)
