"""Implements the forward pass of the `neuron` recipe (docs/internals/method.md)."""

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
class NeuronExperts:
    """Implements `RoutedExperts` by computing every neuron from its base, and having the CPU refine what matters.

    Attributes:
        stages: The CPU holds this many stages of the residuals.
        rough_gain: Multiplies a neuron that is left wholly at its base, to undo the shrinkage of its codes.
        vector_gain: Multiplies any other neuron, once for each of its vectors that is left at its base.
        noise: Weighs the errors of gate and up in `ExpertOps.score_vectors`.
        signs: [H], the signs of the rotation in which bases and residuals are stored.
        kept_owners: [n], the expert of each of the layer's strongest neurons, which are not quantized.
        kept_vectors: [n, 3, H], those neurons' gate, up and down, without the rotation.
        kept_biases: [n, 2], the biases of their gate and up, if the experts have any.
    """

    device: Device
    layer: int
    base: Base
    stages: int
    rough_gain: float
    vector_gain: float
    noise: float
    signs: Tensor
    kept_owners: Tensor
    kept_vectors: Tensor
    kept_biases: Tensor | None = None
    rule: Rule = per_token
    activation: Activation = SWIGLU
    biases: Biases = NO_BIASES
    residency: Residency = WHOLLY_RESIDENT

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback = no_overlap) -> Tensor:
        """Routes x [T, H], and returns the weighted sum of its experts' outputs plus whatever `overlap` adds.

        The CPU refines the vectors whose scores reach their row's threshold, and computes any experts that the device
        lacks. Bases and residuals work in a rotated space, so x is rotated first and their sum is rotated back.
        """
        device = self.device
        thresholds = batch.thresholds[self.layer]
        routing, rotated = device.experts.route_and_rotate(x, gating, self.signs)
        misses = self.residency.submit_misses(x, inputs=rotated, routing=routing, limits=thresholds, batch=batch)
        hits = self.residency.look_up(routing)

        gate, up = device.experts.base_gate_up(rotated, hits, self.base)
        gate, up = self.biases.add_to_gate_up(gate, up, routing)
        activations, scores = device.experts.score_vectors(
            gate, up, routing=hits, base=self.base, noise=self.noise, gain=self.rough_gain, activation=self.activation
        )
        refinement = device.cpu.submit_refinement(
            layer=self.layer,
            x=rotated,
            routing=routing._replace(weights=hits.weights),  # The CPU knows experts by number, not by slot.
            gate=gate,
            up=up,
            scores=scores,
            thresholds=self.rule(scores.flatten(1), thresholds),
            batch=batch,
            stages=self.stages,
            vector_gain=self.vector_gain,
        )

        # The device does this much while the CPU refines.
        begun = device.experts.begin_down(activations, hits, self.base, refinement)
        unrotated_output = overlap(self._unquantized_output(x, routing))

        from_cpu = add_misses(device, refinement.join(activations), misses)
        return device.experts.finish_down(
            activations, hits, self.base, begun, from_cpu=from_cpu, signs=self.signs, onto=unrotated_output
        )

    def begin(self, x: Tensor, gating: Gating) -> StreamedRows:
        """Routes and rotates the rows for streamed prefill. What is not quantized needs nothing to be copied."""
        routing, rotated = self.device.experts.route_and_rotate(x, gating, self.signs)
        return StreamedRows(routing=routing, inputs=rotated, output=self._unquantized_output(x, routing))

    def refine_fully(
        self, x: Tensor, routing: Routing, base_slots: Routing, residual_slots: Routing, residuals: Sequence[Base]
    ) -> Tensor:
        device = self.device
        gate, up = refined_gate_up(
            device, x, base=self.base, base_slots=base_slots, residuals=residuals, residual_slots=residual_slots
        )
        gate, up = self.biases.add_to_gate_up(gate, up, routing)
        activations = device.dense.activate(gate, up, gain=1.0, activation=self.activation)
        out = device.experts.base_down(activations, base_slots, self.base)
        for stage in residuals:
            out = device.dense.add(out, device.experts.base_down(activations, residual_slots, stage))
        return out

    def restore(self, out: Tensor) -> Tensor:
        return self.device.experts.rotate(out, self.signs, inverse=True)

    def _unquantized_output(self, x: Tensor, routing: Routing) -> Tensor:
        """Returns what the kept neurons and down's biases add [T, H]. Neither x nor the result is rotated."""
        from_kept = self.device.experts.kept_neurons(
            x,
            routing,
            owners=self.kept_owners,
            vectors=self.kept_vectors,
            activation=self.activation,
            biases=self.kept_biases,
        )
        return self.biases.add_to_output(from_kept, routing)
