"""Implements the `cpu` device's `ExpertOps`. Each operation allocates its result and launches one C++ kernel."""

import torch
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.dense import CpuDense
from rapidmoe.kernels.cpu.host import HeldExperts, Host, fill_experts
from rapidmoe.kernels.cpu.results import Results
from rapidmoe.kernels.device import ExpertSelection, Gating, Routing
from rapidmoe.kernels.unfused import UnfusedExperts
from rapidmoe.weights.planes import ExpertFormat, ExpertSource, Planes


class CpuExperts(UnfusedExperts):
    """Implements `ExpertOps`."""

    def __init__(self, host: Host, results: Results) -> None:
        self._dense = CpuDense(host, results)
        self._results = results
        self._host = host
        self._stream = host.stream

    def load_base(self, source: ExpertSource) -> HeldExperts:
        return self._host.hold_experts(source)

    def new_base(self, format: ExpertFormat, slots: int) -> HeldExperts:
        return self._host.new_experts(format, slots)

    def fill_base(self, base: HeldExperts, slot: int, planes: Planes) -> None:
        fill_experts(base, slot, planes)

    def route(self, x: Tensor, gating: Gating) -> Routing:
        router = gating.router
        experts = self._results.empty(len(x), router.top_k, dtype=torch.int32)
        weights = self._results.empty(len(x), router.top_k)
        _native.route(
            self._stream,
            x.numpy(),
            gating.matrix.numpy(),
            gating.bias.numpy(),
            None if gating.preset_experts is None else gating.preset_experts.numpy(),
            router,
            experts.numpy(),
            weights.numpy(),
        )
        return Routing(experts, weights)

    def arbitrate(self, x: Tensor, gating: Gating, thresholds: Tensor) -> ExpertSelection:
        """Routes, and picks the experts whose share of the row's routing weights reaches `thresholds` [T]."""
        routing = self.route(x, gating)
        scores = self._results.empty(*routing.weights.shape)
        critical = self._results.empty(*routing.weights.shape)
        rest = self._results.empty(*routing.weights.shape)
        _native.judge_experts(
            self._stream, routing.weights.numpy(), thresholds.numpy(), scores.numpy(), critical.numpy(), rest.numpy()
        )
        return ExpertSelection(
            routing=routing,
            scores=scores,
            critical=Routing(routing.experts, critical),
            rest=Routing(routing.experts, rest),
        )

    def look_up(self, routing: Routing, table: Tensor) -> Routing:
        """Replaces each expert by its cache slot in `table` [E]. One whose slot is -1 gets slot 0 and weight 0."""
        slots = self._results.empty(*routing.experts.shape, dtype=torch.int32)
        hit_weights = self._results.empty(*routing.weights.shape)
        _native.look_up(
            self._stream,
            routing.experts.numpy(),
            routing.weights.numpy(),
            table.numpy(),
            slots.numpy(),
            hit_weights.numpy(),
        )
        return Routing(slots, hit_weights)

    def rotate(self, x: Tensor, signs: Tensor, inverse: bool = False) -> Tensor:
        out = self._results.empty(*x.shape)
        _native.rotate(self._stream, x.numpy(), signs.numpy(), inverse, out.numpy())
        return out

    def kept_neurons(
        self,
        x: Tensor,
        routing: Routing,
        owners: Tensor,
        vectors: Tensor,
        activation: Activation = SWIGLU,
        biases: Tensor | None = None,
    ) -> Tensor:
        """Returns the output [T, H] of unquantized neurons `vectors` [n, 3, H], whose experts are `owners` [n]."""
        out = self._results.empty(*x.shape)
        _native.kept_neurons(
            self._stream,
            x.numpy(),
            routing.experts.numpy(),
            routing.weights.numpy(),
            owners.numpy(),
            vectors.numpy(),
            None if biases is None else biases.numpy(),
            activation,
            out.numpy(),
        )
        return out

    def base_gate_up(self, x: Tensor, routing: Routing, base: HeldExperts) -> tuple[Tensor, Tensor]:
        rows, top_k = routing.experts.shape
        gate = self._results.empty(rows, top_k, base.width)
        up = self._results.empty(rows, top_k, base.width)
        _native.base_gate_up(
            self._stream, x.numpy(), routing.experts.numpy(), routing.weights.numpy(), base, gate.numpy(), up.numpy()
        )
        return gate, up

    def add_gate_up_biases(self, gate: Tensor, up: Tensor, routing: Routing, biases: Tensor) -> tuple[Tensor, Tensor]:
        biased_gate = self._results.empty(*gate.shape)
        biased_up = self._results.empty(*up.shape)
        _native.add_gate_up_biases(
            self._stream,
            gate.numpy(),
            up.numpy(),
            routing.experts.numpy(),
            routing.weights.numpy(),
            biases.numpy(),
            biased_gate.numpy(),
            biased_up.numpy(),
        )
        return biased_gate, biased_up

    def add_down_biases(self, x: Tensor, routing: Routing, biases: Tensor) -> Tensor:
        out = self._results.empty(*x.shape)
        _native.add_down_biases(
            self._stream, x.numpy(), routing.experts.numpy(), routing.weights.numpy(), biases.numpy(), out.numpy()
        )
        return out

    def score_vectors(
        self,
        gate: Tensor,
        up: Tensor,
        routing: Routing,
        base: _native.CodedExperts,
        noise: float,
        gain: float,
        activation: Activation = SWIGLU,
    ) -> tuple[Tensor, Tensor]:
        """Returns the rough activations [T, K, I], and the scores [T, K, 3, I] (`ExpertOps.score_vectors`)."""
        rows, top_k, width = gate.shape
        activations = self._results.empty(*gate.shape)
        scores = self._results.empty(rows, top_k, 3, width)
        _native.score_vectors(
            self._stream,
            gate.numpy(),
            up.numpy(),
            routing.experts.numpy(),
            routing.weights.numpy(),
            base,
            noise,
            gain,
            activation,
            activations.numpy(),
            scores.numpy(),
        )
        return activations, scores

    def averaged_thresholds(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        out = self._results.empty(len(scores))
        _native.averaged_thresholds(self._stream, scores.numpy(), thresholds.numpy(), out.numpy())
        return out

    def base_down(self, activations: Tensor, routing: Routing, base: HeldExperts) -> Tensor:
        """Returns the weighted sum [T, H] of the experts' outputs."""
        out = self._results.empty(len(activations), base.hidden)
        _native.base_down(
            self._stream, activations.numpy(), routing.experts.numpy(), routing.weights.numpy(), base, out.numpy()
        )
        return out
