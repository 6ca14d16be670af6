"""Implements the reference `CpuChannel`, which computes a request's answer as soon as it is submitted."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import PendingMisses, PendingRefinement, Routing
from rapidmoe.kernels.reference.activation import activate
from rapidmoe.kernels.reference.experts import FloatExperts, ReferenceExperts


class _Layer(NamedTuple):
    """Holds what a CPU worker would know of one MoE layer."""

    residuals: FloatExperts | None
    bases: FloatExperts | None
    noise: float
    gain: float
    activation: Activation
    biases: Tensor | None


class ReferenceChannel:
    """Implements `CpuChannel`, and also does the CPU worker's part."""

    def __init__(self, experts: ReferenceExperts) -> None:
        self._experts = experts
        self._layers: dict[int, _Layer] = {}

    def add_layer(
        self,
        layer: int,
        residuals: FloatExperts | None,
        bases: FloatExperts | None = None,
        noise: float = 0.0,
        gain: float = 1.0,
        activation: Activation = SWIGLU,
        biases: Tensor | None = None,
    ) -> None:
        """Holds a layer as the C++ `Refiner` does. Only misses need `bases`, `noise`, `gain` and `biases`."""
        self._layers[layer] = _Layer(
            residuals=residuals, bases=bases, noise=noise, gain=gain, activation=activation, biases=biases
        )

    def submit_refinement(
        self,
        layer: int,
        x: Tensor,
        routing: Routing,
        gate: Tensor,
        up: Tensor,
        scores: Tensor,
        thresholds: Tensor,
        batch: Batch,
    ) -> PendingRefinement:
        """Selects what reaches each row's threshold, and refines it at once.

        `gate` and `up` [T, K, I] are the rough projections of x. `scores` is [T, K, I] to select single neurons, or
        [T, K, 1] to select whole experts, in which case each expert's verdict is repeated for all of its neurons.
        """
        routed = routing.weights[..., None] != 0
        selected = ((scores >= thresholds[:, None, None]) & routed).expand_as(gate)
        batch.refined.add_(selected.sum((1, 2)))
        return self._refine(self._layers[layer], x=x, routing=routing, gate=gate, up=up, selected=selected)

    def submit_misses(
        self, layer: int, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, noted: Routing, batch: Batch
    ) -> PendingMisses:
        """Computes the experts whose slot in `table` [E] is -1 at once, and copies the routing into `noted`.

        If the layer has residuals, it refines by `limits`, which holds thresholds for neurons [T] or the weights of the
        experts to refine whole [T, K].
        """
        noted.experts.copy_(routing.experts)
        noted.weights.copy_(routing.weights)
        held = self._layers[layer]
        assert held.bases
        missed = Routing(routing.experts, routing.weights.where(table[routing.experts] < 0, 0))
        gate, up = self._experts.base_gate_up(x, missed, held.bases)
        if held.biases is not None:
            gate, up = self._experts.add_gate_up_biases(gate, up, missed, held.biases)
        activations, scores = self._experts.score_neurons(
            gate, up, routing=missed, base=held.bases, noise=held.noise, gain=held.gain, activation=held.activation
        )
        if not held.residuals:
            output = self._experts.base_down(activations, missed, held.bases)
            return _Misses(output, refined=torch.zeros_like(batch.refined), batch=batch)

        by_neuron = limits.ndim == 1
        selected = scores >= limits[:, None, None] if by_neuron else (limits[..., None] != 0).expand_as(gate)
        selected = selected & (missed.weights[..., None] != 0)
        refinement = self._refine(held, x=x, routing=missed, gate=gate, up=up, selected=selected)
        from_residuals = refinement.join(activations)
        if not by_neuron:  # The CPU's down replaces that of a whole expert's base.
            activations[selected] = 0
        output = from_residuals + self._experts.base_down(activations, missed, held.bases)
        return _Misses(output, refined=selected.sum((1, 2)), batch=batch)

    def _refine(
        self, held: _Layer, *, x: Tensor, routing: Routing, gate: Tensor, up: Tensor, selected: Tensor
    ) -> "_Refinement":
        """Adds the residuals to the rough gate and up, and applies their down to the `selected` neurons [T, K, I]."""
        assert held.residuals
        residual_gate, residual_up = self._experts.base_gate_up(x, routing, held.residuals)
        activations = activate(gate + residual_gate, up + residual_up, held.activation)
        output = self._experts.base_down(activations * selected, routing, held.residuals)
        return _Refinement(selection=selected, activations=activations, output=output)


@dataclass(frozen=True)
class _Refinement:
    """Implements `PendingRefinement`."""

    selection: Tensor  # [T, K, I] of bool
    activations: Tensor
    output: Tensor

    def join(self, activations: Tensor) -> Tensor:
        activations[self.selection] = self.activations[self.selection]
        return self.output


@dataclass(frozen=True)
class _Misses:
    """Implements `PendingMisses`."""

    output: Tensor
    refined: Tensor
    batch: Batch

    def join(self) -> Tensor:
        self.batch.refined.add_(self.refined)
        return self.output
