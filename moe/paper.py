"""Implements the forward pass of the `paper` recipe (docs/internals/method.md)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.moe.biases import NO_BIASES, Biases
from rapidmoe.moe.experts import (
    WHOLLY_RESIDENT,
    Residency,
    Rule,
    StreamedRows,
    add_misses,
    no_overlap,
    per_token,
    refined_gate_up,
)

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Base, Device, Gating, OverlapCallback, Routing


@dataclass(frozen=True, kw_only=True)
class PaperExperts:
    """Implements `RoutedExperts` as in the paper's Figure 9, where the CPU refines the critical experts whole.

    A *critical* expert is one whose share of its row's routing weight reaches the threshold. The device computes their
    gate and up from the bases, and sends those to the CPU. While the CPU refines, the device computes the others.

    Attributes:
        rough_gain: Multiplies the experts that are left at their bases. A gain of 0 leaves them out.
    """

    device: Device
    layer: int
    base: Base
    rough_gain: float = 1.0
    rule: Rule = per_token
    activation: Activation = SWIGLU
    biases: Biases = NO_BIASES
    residency: Residency = WHOLLY_RESIDENT

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback = no_overlap) -> Tensor:
        """Routes x [T, H], and returns the weighted sum of its experts' outputs plus whatever `overlap` adds.

        The CPU refines the critical experts, and computes any experts that the device lacks.
        """
        device = self.device
        thresholds = batch.thresholds[self.layer]
        selection = device.experts.arbitrate(x, gating, thresholds)
        if self.rule is not per_token:  # Any other rule has to see the scores first.
            thresholds = self.rule(selection.scores, thresholds)
            selection = device.experts.arbitrate(x, gating, thresholds)
        routing = selection.routing
        misses = self.residency.submit_misses(
            x, inputs=x, routing=routing, limits=selection.critical.weights, batch=batch
        )

        critical = self.residency.look_up(selection.critical)
        gate, up = self.critical_gate_up(x, critical)
        gate, up = self.biases.add_to_gate_up(gate, up, routing)
        refinement = device.cpu.submit_refinement(
            layer=self.layer,
            x=x,
            routing=routing._replace(weights=critical.weights),  # The CPU knows experts by number, not by slot.
            gate=gate,
            up=up,
            scores=selection.scores,
            thresholds=thresholds,
            batch=batch,
        )

        # The device does this much while the CPU refines.
        rest = self.residency.look_up(selection.rest)
        rest_gate, rest_up = device.experts.base_gate_up(x, rest, self.base)
        rest_gate, rest_up = self.biases.add_to_gate_up(rest_gate, rest_up, routing)
        activations = device.dense.activate(rest_gate, rest_up, gain=self.rough_gain, activation=self.activation)
        from_bases = overlap(self.biases.add_to_output(device.experts.base_down(activations, rest, self.base), routing))

        from_critical = refinement.join(activations)
        return add_misses(device, device.dense.add(from_bases, from_critical), misses)

    def critical_gate_up(self, x: Tensor, critical: Routing) -> tuple[Tensor, Tensor]:
        """Returns the critical experts' rough gate and up [T, K, I], to which the CPU adds those of the residuals."""
        return self.device.experts.base_gate_up(x, critical, self.base)

    def begin(self, x: Tensor, gating: Gating) -> StreamedRows:
        routing = self.device.experts.route(x, gating)
        return StreamedRows(routing=routing, inputs=x, output=self.biases.add_to_output(x.new_zeros(x.shape), routing))

    def refine_fully(
        self, x: Tensor, routing: Routing, base_slots: Routing, residual_slots: Routing, residuals: Sequence[Base]
    ) -> Tensor:
        device = self.device
        gate, up = refined_gate_up(
            device, x, base=self.base, base_slots=base_slots, residuals=residuals, residual_slots=residual_slots
        )
        gate, up = self.biases.add_to_gate_up(gate, up, routing)
        activations = device.dense.activate(gate, up, gain=1.0, activation=self.activation)
        # This recipe's residual holds the whole down matrix and not a difference, so the base's down is not added.
        (only_stage,) = residuals
        return device.experts.base_down(activations, residual_slots, only_stage)

    def restore(self, out: Tensor) -> Tensor:
        return out
