"""The MoE layer of each recipe: every routed expert from its base, and what matters refined by the CPU."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

import torch
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Base, Device, Gating, OverlapCallback, PendingMisses, Routing
from rapidmoe.moe.profile import RuleName
from rapidmoe.moe.recipes import ServedRecipe
from rapidmoe.weights.files import Part

# From a layer's scores [T, units] and the dial's thresholds [T], the thresholds that its rows really get.
Rule = Callable[[Tensor, Tensor], Tensor]


def per_token(scores: Tensor, thresholds: Tensor) -> Tensor:
    return thresholds


def _nothing(out: Tensor) -> Tensor:
    return out


def named_rule(device: Device, name: RuleName) -> Rule:
    return device.experts.averaged_thresholds if name == "averaged" else per_token


class Residency(Protocol):
    """Which of a layer's bases its device has, and in which slots."""

    def submit_misses(
        self, x: Tensor, inputs: Tensor, routing: Routing, limits: Tensor, batch: Batch
    ) -> PendingMisses | None:
        """As `CpuChannel.submit_misses`. `inputs` is x as the experts take it."""

    def look_up(self, routing: Routing) -> Routing: ...


class _WhollyResident:
    def submit_misses(
        self, x: Tensor, inputs: Tensor, routing: Routing, limits: Tensor, batch: Batch
    ) -> PendingMisses | None:
        return None

    def look_up(self, routing: Routing) -> Routing:
        return routing


WHOLLY_RESIDENT: Residency = _WhollyResident()


@dataclass(frozen=True)
class Split:
    """As it stands, the `exact` recipe: a base is the whole expert.

    A streamed step does not call it, but uses `begin`, `refine_fully` for one expert a row, and `restore`.
    """

    device: Device
    layer: int  # among the MoE layers
    base: Base
    _: KW_ONLY
    residency: Residency = WHOLLY_RESIDENT

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback = _nothing) -> Tensor:
        routing = self.device.experts.route(x, gating)
        misses = self.residency.submit_misses(x, x, routing, batch.thresholds[self.layer], batch)
        return self._add_misses(overlap(self._from_bases(x, self.residency.look_up(routing))), misses)

    def begin(self, x: Tensor, gating: Gating) -> tuple[Routing, Tensor, Tensor]:
        """The routing, the experts' input, and what is known of the output without them."""
        return self.device.experts.route(x, gating), x, torch.zeros_like(x)

    def refine_fully(self, x: Tensor, bases: Routing, residuals: Routing, held: Base) -> Tensor:
        """The routings are by slot: of the bases, and of the residuals in `held`."""
        return self._from_bases(x, bases)

    def restore(self, out: Tensor) -> Tensor:
        return out

    def _add_misses(self, out: Tensor, misses: PendingMisses | None) -> Tensor:
        return self.device.dense.add(out, misses.join()) if misses else out

    def _from_bases(self, x: Tensor, routing: Routing) -> Tensor:
        activations = self.device.dense.activate(*self.device.experts.base_gate_up(x, routing, self.base), 1.0)
        return self.device.experts.base_down(activations, routing, self.base)

    def _fine_activations(self, x: Tensor, bases: Routing, residuals: Routing, held: Base) -> Tensor:
        device = self.device
        pairs = zip(
            device.experts.base_gate_up(x, bases, self.base),
            device.experts.base_gate_up(x, residuals, held),
            strict=True,
        )
        gate, up = (device.dense.add(rough[:, 0], more[:, 0])[:, None] for rough, more in pairs)
        return device.dense.activate(gate, up, 1.0)


@dataclass(frozen=True)
class NeuronSplit(Split):
    rule: Rule
    rough_gain: float  # undoes the shrinkage of a neuron that is left at its base
    noise: float  # see `ExpertOps.score_neurons`
    signs: Tensor  # [H], of the rotation in which bases and residuals are stored
    kept_owners: Tensor
    kept_vectors: Tensor

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback = _nothing) -> Tensor:
        device, residency = self.device, self.residency
        routing, rotated = device.experts.route(x, gating), device.experts.rotate(x, self.signs)
        misses = residency.submit_misses(x, rotated, routing, batch.thresholds[self.layer], batch)
        hits = residency.look_up(routing)
        gate, up = device.experts.base_gate_up(rotated, hits, self.base)
        activations, scores = device.experts.score_neurons(gate, up, hits, self.base, self.noise, self.rough_gain)
        thresholds = self.rule(scores.flatten(1), batch.thresholds[self.layer])
        refinement = device.cpu.submit_refinement(
            self.layer, rotated, Routing(routing.experts, hits.weights), gate, up, scores, thresholds, batch
        )
        begun = device.experts.begin_down(activations, hits, self.base, refinement)
        kept = overlap(device.experts.kept_neurons(x, routing, self.kept_owners, self.kept_vectors))
        from_residuals = refinement.join(activations)
        from_hits = device.dense.add(device.experts.base_down(activations, hits, self.base, begun), from_residuals)
        return device.dense.add(kept, self.restore(self._add_misses(from_hits, misses)))

    def begin(self, x: Tensor, gating: Gating) -> tuple[Routing, Tensor, Tensor]:
        device, routing = self.device, self.device.experts.route(x, gating)
        return (
            routing,
            device.experts.rotate(x, self.signs),
            device.experts.kept_neurons(x, routing, self.kept_owners, self.kept_vectors),
        )

    def refine_fully(self, x: Tensor, bases: Routing, residuals: Routing, held: Base) -> Tensor:
        device, activations = self.device, self._fine_activations(x, bases, residuals, held)
        return device.dense.add(
            device.experts.base_down(activations, bases, self.base),
            device.experts.base_down(activations, residuals, held),
        )

    def restore(self, out: Tensor) -> Tensor:
        return self.device.experts.rotate(out, self.signs, inverse=True)


@dataclass(frozen=True)
class ExpertSplit(Split):
    """The paper's Figure 9. Only the critical experts' gate and up come before the hand-off."""

    rule: Rule
    rough_gain: float = 1.0

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback = _nothing) -> Tensor:
        device, residency, thresholds = self.device, self.residency, batch.thresholds[self.layer]
        routing, scores, critical, rest = device.experts.arbitrate(x, gating, thresholds)
        if self.rule is not per_token:  # it has to see the scores first
            thresholds = self.rule(scores, thresholds)
            routing, scores, critical, rest = device.experts.arbitrate(x, gating, thresholds)
        misses = residency.submit_misses(x, x, routing, critical.weights, batch)
        critical = residency.look_up(critical)
        gate, up = self.critical_gate_up(x, critical)
        chosen = Routing(routing.experts, critical.weights)
        refinement = device.cpu.submit_refinement(self.layer, x, chosen, gate, up, scores[..., None], thresholds, batch)
        rest = residency.look_up(rest)
        activations = device.dense.activate(*device.experts.base_gate_up(x, rest, self.base), self.rough_gain)
        from_bases = overlap(device.experts.base_down(activations, rest, self.base))
        return self._add_misses(device.dense.add(from_bases, refinement.join(activations)), misses)

    def critical_gate_up(self, x: Tensor, critical: Routing) -> tuple[Tensor, Tensor]:
        return self.device.experts.base_gate_up(x, critical, self.base)

    def refine_fully(self, x: Tensor, bases: Routing, residuals: Routing, held: Base) -> Tensor:
        return self.device.experts.base_down(self._fine_activations(x, bases, residuals, held), residuals, held)


def load_split(
    device: Device,
    layer: int,
    part: Part,
    recipe: ServedRecipe,
    rule: Rule = per_token,
    cached: tuple[Base, Residency] | None = None,
) -> Split:
    """It loads every base, unless they are `cached`."""
    base, residency = cached or (device.experts.load_base(part.experts["base"]), WHOLLY_RESIDENT)
    if recipe == "exact":
        return Split(device, layer, base, residency=residency)
    if recipe == "paper":
        return ExpertSplit(device, layer, base, rule, residency=residency)
    noise, gain = part.scoring
    signs, *kept = (
        device.load_array(part.arrays[f"experts.{name}"]) for name in ("signs", "kept_owners", "kept_vectors")
    )
    return NeuronSplit(device, layer, base, rule, gain, noise, signs, *kept, residency=residency)
