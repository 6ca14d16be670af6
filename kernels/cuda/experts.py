"""Implements the `cuda` device's `ExpertOps`."""

import numpy as np
import torch
from torch import Tensor

from rapidmoe.kernels.cuda import arbiter, biases, down, kept_neurons, products, requests, rotation, router, rows
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.inputs import FEW_ROWS
from rapidmoe.kernels.cuda.packing import PackedExperts, Packer
from rapidmoe.kernels.device import PartialDown, PendingRefinement, Routing
from rapidmoe.weights.expert_reader import read_experts
from rapidmoe.weights.planes import ExpertFormat, ExpertSource, Planes


class CudaExperts:
    """Implements `ExpertOps`."""

    route = staticmethod(router.route)
    arbitrate = staticmethod(router.arbitrate)
    look_up = staticmethod(requests.look_up)
    rotate = staticmethod(rotation.rotate)
    route_and_rotate = staticmethod(router.route_and_rotate)
    kept_neurons = staticmethod(kept_neurons.kept_neurons)
    add_gate_up_biases = staticmethod(biases.add_gate_up_biases)
    add_down_biases = staticmethod(biases.add_down_biases)
    score_vectors = staticmethod(arbiter.score_vectors)
    averaged_thresholds = staticmethod(arbiter.averaged_thresholds)

    def __init__(self, gpu: Gpu, packer: Packer) -> None:
        self._gpu = gpu
        self._packer = packer

    def load_base(self, source: ExpertSource) -> PackedExperts:
        base = self.new_base(source.format, source.count)
        for expert, planes in enumerate(read_experts(source, range(source.count))):
            self.fill_base(base, expert, planes)
        return base

    def new_base(self, format: ExpertFormat, slots: int) -> PackedExperts:
        return self._packer.empty_experts(format, slots)

    def fill_base(self, base: PackedExperts, slot: int, planes: Planes) -> None:
        """Copies one expert into a slot on the calling thread's stream, and waits for the copy.

        A thread other than the one that runs steps has the default stream, which neither waits for the step's stream
        nor holds it up.
        """
        torch.cuda.set_device(self._gpu.device)  # A new thread starts on GPU 0, and could open a context there.
        for target, plane in zip(base.planes, planes, strict=True):
            if not plane.size:  # This type keeps its scales in its words.
                continue
            # torch warns about a read-only array. In a tray, scales may follow an odd number of one-byte scales.
            source = np.require(plane, requirements=["WRITEABLE", "ALIGNED"])
            target[slot].copy_(torch.from_numpy(source).view(target.dtype), non_blocking=True)
        torch.cuda.current_stream(self._gpu.device).synchronize()

    def base_gate_up(self, x: Tensor, routing: Routing, base: PackedExperts) -> tuple[Tensor, Tensor]:
        gate, up = products.routed(x, routing, base.inward, weighted=False).chunk(2, 2)
        return gate, up

    def begin_down(
        self, activations: Tensor, routing: Routing, base: PackedExperts, refinement: PendingRefinement
    ) -> PartialDown | None:
        """Computes down for the neurons that stay rough, while the CPU refines. Returns None for a large step."""
        # With many rows, nearly every neuron is refined for one of them, so the second pass would read everything too.
        if len(activations) > FEW_ROWS:
            return None
        parts = down.stream_down(activations, routing, base.down, (refinement.selection, "rough"))
        return PartialDown(parts, refinement.selection)

    def finish_down(
        self,
        activations: Tensor,
        routing: Routing,
        base: PackedExperts,
        begun: PartialDown | None,
        *,
        from_cpu: Tensor,
        signs: Tensor,
        onto: Tensor,
    ) -> Tensor:
        if begun is None:
            return rotation.restore_sum(_down_parts(activations, routing, base), None, from_cpu, signs, onto)
        refined = down.stream_down(activations, routing, base.down, (begun.selection, "refined"))
        return rotation.restore_sum(refined, begun.parts, from_cpu, signs, onto)

    def base_down(self, activations: Tensor, routing: Routing, base: PackedExperts) -> Tensor:
        return rows.total(_down_parts(activations, routing, base))


def _down_parts(activations: Tensor, routing: Routing, base: PackedExperts) -> Tensor:
    """Applies down to every neuron, and returns partial sums [T, n, H]."""
    if not base.coded:
        return products.routed(activations, routing, [base.down], weighted=True)
    if len(activations) > FEW_ROWS:
        return down.grouped_down(activations, routing, base.down)
    return down.stream_down(activations, routing, base.down, None)
