"""The split MoE layer of each recipe: every routed expert from its base, and what matters refined by the CPU."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from rapidmoe.kernels.device import Base, Batch, Device, Gating, Meanwhile, Routing
from rapidmoe.weights.blocks import BlockExperts
from rapidmoe.weights.files import Part
from rapidmoe.weights.profile import RuleName

# From a layer's scores [T, units] and the dial's thresholds [T], the thresholds that its rows really get.
Rule = Callable[[Tensor, Tensor], Tensor]


def per_token(scores: Tensor, thresholds: Tensor) -> Tensor:
    return thresholds


def _nothing(out: Tensor) -> Tensor:
    return out


def named_rule(device: Device, name: RuleName) -> Rule:
    return device.averaged_thresholds if name == "averaged" else per_token


@dataclass(frozen=True)
class NeuronSplit:
    device: Device
    layer: int  # among the MoE layers
    base: Base
    rule: Rule
    rough_gain: float  # undoes the shrinkage of a neuron that is left at its base
    noise: float  # see `Device.score_neurons`
    signs: Tensor  # [H], of the rotation in which bases and residuals are stored
    kept_owners: Tensor
    kept_vectors: Tensor

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, meanwhile: Meanwhile = _nothing) -> Tensor:
        device = self.device
        routing, rotated = device.route(x, gating), device.rotate(x, self.signs)
        gate, up = device.base_gate_up(rotated, routing, self.base)
        activations, scores = device.score_neurons(gate, up, routing, self.base, self.noise, self.rough_gain)
        thresholds = self.rule(scores.flatten(1), batch.thresholds[self.layer])
        device.select(self.layer, rotated, routing, gate, up, scores, thresholds, batch)
        begun = device.begin_down(activations, routing, self.base)
        kept = meanwhile(device.kept_neurons(x, routing, self.kept_owners, self.kept_vectors))
        from_residuals = device.join(activations)
        from_bases = device.base_down(activations, routing, self.base, begun)
        return device.add(kept, device.rotate(device.add(from_bases, from_residuals), self.signs, inverse=True))


@dataclass(frozen=True)
class ExpertSplit:
    """The paper's Figure 9. Only the critical experts' gate and up come before the hand-off."""

    device: Device
    layer: int  # among the MoE layers
    base: Base
    rule: Rule
    rough_gain: float = 1.0

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, meanwhile: Meanwhile = _nothing) -> Tensor:
        device, thresholds = self.device, batch.thresholds[self.layer]
        routing, scores, critical, rest = device.arbitrate(x, gating, thresholds)
        if self.rule is not per_token:  # it has to see the scores first
            thresholds = self.rule(scores, thresholds)
            routing, scores, critical, rest = device.arbitrate(x, gating, thresholds)
        gate, up = self.critical_gate_up(x, critical)
        device.select(self.layer, x, routing, gate, up, scores[..., None], thresholds, batch)
        activations = device.activate(*device.base_gate_up(x, rest, self.base), self.rough_gain)
        from_bases = meanwhile(device.base_down(activations, rest, self.base))
        return device.add(from_bases, device.join(activations))

    def critical_gate_up(self, x: Tensor, critical: Routing) -> tuple[Tensor, Tensor]:
        return self.device.base_gate_up(x, critical, self.base)


def load_split(device: Device, layer: int, part: Part, rule: Rule) -> NeuronSplit | ExpertSplit:
    base = device.load_base(part.experts["base"])
    if isinstance(part.experts["base"], BlockExperts):
        return ExpertSplit(device, layer, base, rule)
    gain, noise = (float(part.arrays[f"experts.{name}"][0]) for name in ("rough_gain", "noise"))
    tensors = (device.load_array(part.arrays[f"experts.{name}"]) for name in ("signs", "kept_owners", "kept_vectors"))
    return NeuronSplit(device, layer, base, rule, gain, noise, *tensors)
