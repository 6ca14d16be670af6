"""Computes an `Activation` in torch."""

from torch import Tensor
from torch.nn.functional import silu

from rapidmoe.kernels.activation import Activation


def factors(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """Returns gate and up as the activation multiplies them: within any limit, and with any offset."""
    if (limit := activation.limit) is not None:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    return gate, up + activation.up_offset if activation.up_offset else up


def activate(gate: Tensor, up: Tensor, activation: Activation, gain: float = 1.0) -> Tensor:
    """Returns `gain` times the activation of gate and up."""
    gate, up = factors(gate, up, activation)
    gated = silu(gate) if activation.alpha == 1 else gate * (activation.alpha * gate).sigmoid()
    return gated.mul_(gain).mul_(up)
