"""Defines the type and shape of a tensor, which are known without its values."""

import math
from typing import NamedTuple

from rapidmoe.weights.kinds import Kind, block_size


class TensorSpec(NamedTuple):
    """Describes a tensor. The shape is in torch's order and counts weights, not bytes."""

    kind: Kind
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        """Returns the tensor's size in a GGUF file."""
        block_weights, block_bytes = block_size(self.kind)
        return math.prod(self.shape) // block_weights * block_bytes


def floats(*shape: int) -> TensorSpec:
    """Declares a tensor that stays in float32, such as a norm, a bias or a table of scales."""
    return TensorSpec(Kind.F32, shape)
