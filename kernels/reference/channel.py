"""Implements the reference `CpuChannel`, which computes a request's answer as soon as it is submitted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import PendingMisses, PendingRefinement, Routing
from rapidmoe.kernels.reference.activation import activate
from rapidmoe.kernels.reference.experts import FloatExperts, ReferenceExperts
from rapidmoe.kernels.stages import FIRST_STAGE_COST, SECOND_STAGE_COST, SECOND_STAGE_FACTOR


class _Layer(NamedTuple):
    """Holds what a CPU worker would know of one MoE layer."""

    residuals: Sequence[FloatExperts]  # These are the stages.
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
        residuals: Sequence[FloatExperts],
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
        stages: int = 1,
        vector_gain: float = 1.0,
    ) -> PendingRefinement:
        """Selects what reaches each row's threshold, and refines it at once.

        `gate` and `up` [T, K, I] are the rough projections of x. `scores` is [T, K, 3, I] to select single vectors, or
        [T, K] to select whole experts, in which case each expert's score stands for all of its vectors.
        """
        if scores.ndim == 2:
            scores = scores[..., None, None].expand(-1, -1, 3, gate.shape[2])
        depths = _depths(scores, thresholds, routing, stages)
        batch.refined.add_(_cost(depths))
        held = self._layers[layer]
        return self._refine(held, x=x, routing=routing, gate=gate, up=up, depths=depths, vector_gain=vector_gain)

    def submit_misses(
        self, layer: int, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, noted: Routing, batch: Batch
    ) -> PendingMisses:
        """Computes the experts whose slot in `table` [E] is -1 at once, and copies the routing into `noted`.

        If the layer has residuals, it refines by `limits`, which holds thresholds for vectors [T] or the weights of the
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
        activations, scores = self._experts.score_vectors(
            gate, up, routing=missed, base=held.bases, noise=held.noise, gain=held.gain, activation=held.activation
        )
        if not held.residuals:
            output = self._experts.base_down(activations, missed, held.bases)
            return _Misses(output, refined=torch.zeros_like(batch.refined), batch=batch)

        whole_experts = limits.ndim == 2
        if whole_experts:
            is_critical = (limits != 0) & (missed.weights != 0)
            depths = is_critical[..., None, None].expand_as(scores).int()
        else:
            depths = _depths(scores, limits, missed, stages=len(held.residuals))
        vector_gain = math.cbrt(held.gain)
        refinement = self._refine(held, x=x, routing=missed, gate=gate, up=up, depths=depths, vector_gain=vector_gain)
        from_residuals = refinement.join(activations)
        if whole_experts:  # The CPU's down replaces that of a whole expert's base.
            activations[refinement.selection] = 0
        output = from_residuals + self._experts.base_down(activations, missed, held.bases)
        return _Misses(output, refined=_cost(depths), batch=batch)

    def _refine(
        self, held: _Layer, *, x: Tensor, routing: Routing, gate: Tensor, up: Tensor, depths: Tensor, vector_gain: float
    ) -> "_Refinement":
        """Adds as many stages to the rough gate and up as `depths` [T, K, 3, I] says, and applies as many of down."""
        gate_depths, up_depths, down_depths = depths.unbind(2)
        for earlier_stages, stage in enumerate(held.residuals):
            stage_gate, stage_up = self._experts.base_gate_up(x, routing, stage)
            gate = gate + stage_gate.where(gate_depths > earlier_stages, 0)
            up = up + stage_up.where(up_depths > earlier_stages, 0)
        rough_vectors = (depths == 0).sum(2)
        activations = activate(gate, up, held.activation) * vector_gain**rough_vectors
        output = torch.zeros(x.shape)
        for earlier_stages, stage in enumerate(held.residuals):
            output += self._experts.base_down(activations.where(down_depths > earlier_stages, 0), routing, stage)
        return _Refinement(selection=rough_vectors < 3, activations=activations, output=output)


def _depths(scores: Tensor, thresholds: Tensor, routing: Routing, stages: int) -> Tensor:
    """Returns how many of the `stages` each vector reads [T, K, 3, I]. An expert of weight 0 reads none."""
    thresholds = thresholds[:, None, None, None]
    depths = (scores >= thresholds).int() + (scores >= thresholds * SECOND_STAGE_FACTOR)
    return depths.clamp_max(stages).where(routing.weights[..., None, None] != 0, 0)


def _cost(depths: Tensor) -> Tensor:
    """Returns what each row's `depths` add to `Batch.refined`."""
    return (FIRST_STAGE_COST * (depths > 0) + SECOND_STAGE_COST * (depths > 1)).sum((1, 2, 3))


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
