"""Implements the forward pass of the `exact` recipe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.moe.biases import NO_BIASES, Biases
from rapidmoe.moe.experts import (
    WHOLLY_RESIDENT,
    Residency,
    StreamedRows,
    add_misses,
    no_overlap,
)

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Base, Device, Gating, OverlapCallback, Routing


@dataclass(frozen=True, kw_only=True)
class ExactExperts:
    """Implements `RoutedExperts` where a base is the whole expert, so that nothing is refined."""

    device: Device
    layer: int
    base: Base
    activation: Activation = SWIGLU
    biases: Biases = NO_BIASES
    residency: Residency = WHOLLY_RESIDENT

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback = no_overlap) -> Tensor:
        routing = self.device.experts.route(x, gating)
        misses = self.residency.submit_misses(
            x, inputs=x, routing=routing, limits=batch.thresholds[self.layer], batch=batch
        )
        from_hits = self.biases.add_to_output(self._compute(x, routing, self.residency.look_up(routing)), routing)
        return add_misses(self.device, overlap(from_hits), misses)

    def begin(self, x: Tensor, gating: Gating) -> StreamedRows:
        routing = self.device.experts.route(x, gating)
        return StreamedRows(routing=routing, inputs=x, output=self.biases.add_to_output(x.new_zeros(x.shape), routing))

    def refine_fully(
        self, x: Tensor, routing: Routing, base_slots: Routing, residual_slots: Routing, residuals: Sequence[Base]
    ) -> Tensor:
        """Computes one expert for each row from its base alone. There are no residuals, so those are ignored."""
        return self._compute(x, routing, base_slots)

    def restore(self, out: Tensor) -> Tensor:
        return out

    def _compute(self, x: Tensor, routing: Routing, slots: Routing) -> Tensor:
        """Returns the weighted sum of the experts' outputs, without down's biases. `slots` names them in `base`."""
        gate, up = self.device.experts.base_gate_up(x, slots, self.base)
        gate, up = self.biases.add_to_gate_up(gate, up, routing)
        activations = self.device.dense.activate(gate, up, gain=1.0, activation=self.activation)
        return self.device.experts.base_down(activations, slots, self.base)
