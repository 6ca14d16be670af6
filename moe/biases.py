"""Adds the routed experts' biases, in the same way under every recipe.

They are never quantized, and a device holds those of all a layer's experts, however few of the bases it has. It adds
gate's and up's to the rough projections, so a refinement needs none. Down's depend only on the routing, so it adds
them even for the experts that the CPU computes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from rapidmoe.moe.shape import DOWN_BIASES, GATE_UP_BIASES

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from rapidmoe.kernels.device import Device, ExpertOps, Routing


class Biases(Protocol):
    """Adds one layer's biases. A routing names experts here, and not slots."""

    def add_to_gate_up(self, gate: Tensor, up: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Returns the projections [T, K, I] with their biases."""

    def add_to_output(self, out: Tensor, routing: Routing) -> Tensor:
        """Returns `out` [T, H] plus the weighted sum of down's biases. `out` must not be rotated."""


class _NoBiases:
    """Implements `Biases` for experts that have none, and launches nothing."""

    def add_to_gate_up(self, gate: Tensor, up: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return gate, up

    def add_to_output(self, out: Tensor, routing: Routing) -> Tensor:
        return out


NO_BIASES: Biases = _NoBiases()


@dataclass(frozen=True, kw_only=True)
class _LoadedBiases:
    """Implements `Biases` with tensors on a device."""

    ops: ExpertOps
    gate_up: Tensor  # [E, 2, I]
    down: Tensor  # [E, H]

    def add_to_gate_up(self, gate: Tensor, up: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return self.ops.add_gate_up_biases(gate, up, routing, self.gate_up)

    def add_to_output(self, out: Tensor, routing: Routing) -> Tensor:
        return self.ops.add_down_biases(out, routing, self.down)


def load_biases(device: Device, arrays: Mapping[str, NDArray[Any]]) -> Biases:
    """Loads the biases that are among a layer's `arrays`, if there are any."""
    if GATE_UP_BIASES not in arrays:
        return NO_BIASES
    return _LoadedBiases(
        ops=device.experts,
        gate_up=device.load_array(arrays[GATE_UP_BIASES]),
        down=device.load_array(arrays[DOWN_BIASES]),
    )
