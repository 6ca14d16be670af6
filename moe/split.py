"""The split MoE layer: every routed expert from its base, and the neurons that matter refined from their residuals."""

from dataclasses import dataclass

from torch import Tensor

from rapidmoe.kernels.device import Base, Batch, Device, Routing
from rapidmoe.weights.files import Part


@dataclass(frozen=True)
class SplitExperts:
    device: Device
    layer: int
    base: Base
    signs: Tensor  # [H], of the rotation in which bases and residuals are stored
    rough_gain: float  # undoes the shrinkage of a neuron that is left at its base
    kept_owners: Tensor
    kept_vectors: Tensor

    @classmethod
    def load(cls, device: Device, layer: int, part: Part) -> "SplitExperts":
        return cls(
            device,
            layer,
            base=device.load_base(part.coded["base"]),
            signs=device.load_array(part.arrays["experts.signs"]),
            rough_gain=float(part.arrays["experts.rough_gain"][0]),
            kept_owners=device.load_array(part.arrays["experts.kept_owners"]),
            kept_vectors=device.load_array(part.arrays["experts.kept_vectors"]),
        )

    def __call__(self, x: Tensor, routing: Routing, batch: Batch) -> Tensor:
        device = self.device
        rotated = device.rotate(x, self.signs)
        gate, up = device.base_gate_up(rotated, routing, self.base)
        activations = device.select(self.layer, rotated, routing, gate, up, self.rough_gain, batch)
        kept = device.kept_neurons(x, routing, self.kept_owners, self.kept_vectors)  # while the CPU refines
        from_residuals = device.join(activations)
        from_bases = device.base_down(activations, routing, self.base)
        return device.add(kept, device.rotate(device.add(from_bases, from_residuals), self.signs, inverse=True))
