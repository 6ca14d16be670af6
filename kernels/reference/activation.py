"""Computes an `Activation` in torch."""

from torch import Tensor
from torch.nn.functional import silu

from rapidmoe.kernels.activation import Activation


def clamp(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """Applies the activation's limit, if it has one."""
    limit = activation.limit
    if limit is None:
        return gate, up
    return gate.clamp(max=limit), up.clamp(-limit, limit)


def activate(gate: Tensor, up: Tensor, activation: Activation, gain: float = 1.0) -> Tensor:
    """Returns gain * silu(gate) * up, of the clamped values."""
    gate, up = clamp(gate, up, activation)
    return gain * silu(gate) * up
