"""Implements the reference `ExpertOps`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.device import ExpertSelection, Gating, Routing
from rapidmoe.kernels.reference.activation import activate, factors
from rapidmoe.kernels.reference.dense import ReferenceDense
from rapidmoe.kernels.router_config import Router, ScoreFunction
from rapidmoe.kernels.stages import BASE_ERROR
from rapidmoe.kernels.unfused import UnfusedExperts
from rapidmoe.weights.blocks import BlockExperts
from rapidmoe.weights.codes import ROTATION_BLOCK, CodedExperts, decode
from rapidmoe.weights.files import StoredExperts
from rapidmoe.weights.planes import TAIL_BLOCK, BlockFormat, ExpertFormat, ExpertSource, Planes


class FloatExperts(NamedTuple):
    """Holds a layer's bases or residuals, decoded to float32."""

    vectors: Tensor  # [E, I, 3, H]: each neuron's gate, up and down
    scales: Tensor  # [E, I, 3]: the scales of the vectors' codes, or ones if they came from blocks
    format: ExpertFormat | None = None  # `new_base` sets this, so that `fill_base` can decode planes.


def by_expert(routing: Routing) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yields each routed expert, the rows that chose it, and its rank among each of those rows' experts."""
    for expert in torch.unique(routing.experts).tolist():
        rows, ranks = torch.where((routing.experts == expert) & (routing.weights != 0))
        yield expert, rows, ranks


def normalized(weights: Tensor) -> Tensor:
    """Divides routing weights by their row's sum."""
    return weights / (weights.sum(-1, keepdim=True) + 1e-20)


class ReferenceExperts(UnfusedExperts):
    """Implements `ExpertOps`."""

    def __init__(self, torch_device: torch.device) -> None:
        self._dense = ReferenceDense(torch_device)
        self._hadamard = _hadamard(ROTATION_BLOCK).to(torch_device) / ROTATION_BLOCK**0.5
        self._tail_hadamard = _hadamard(TAIL_BLOCK).to(torch_device) / TAIL_BLOCK**0.5

    def load_base(self, source: ExpertSource) -> FloatExperts:
        if isinstance(source, StoredExperts):
            return _decoded(source)
        base = self.new_base(source.format, source.count)
        for expert in range(source.count):
            self.fill_base(base, expert, source.planes(expert))
        return base

    def new_base(self, format: ExpertFormat, slots: int) -> FloatExperts:
        vectors = torch.zeros(slots, format.width, 3, format.hidden)
        return FloatExperts(vectors=vectors, scales=torch.zeros(slots, format.width, 3), format=format)

    def fill_base(self, base: FloatExperts, slot: int, planes: Planes) -> None:
        assert base.format
        decoded = decoded_expert(base.format, planes)
        base.vectors[slot] = decoded.vectors[0]
        base.scales[slot] = decoded.scales[0]

    def route(self, x: Tensor, gating: Gating) -> Routing:
        """Chooses and weights each row's experts by the rule that `Router` describes."""
        router = gating.router
        logits = x @ gating.matrix.T
        scores = _scores(logits + gating.bias if router.logit_bias else logits, router.score_function)
        if gating.preset_experts is None:
            experts = _best_experts(scores if router.logit_bias else scores + gating.bias, router)
            weights = scores.gather(1, experts)
        else:
            exists = (gating.preset_experts >= 0) & (gating.preset_experts < len(gating.matrix))
            experts = gating.preset_experts.where(exists, 0).long()
            weights = _merge_repeats(experts, scores.gather(1, experts))
        if router.normalize:
            weights = normalized(weights)
        return Routing(experts.int(), router.scale * weights)

    def arbitrate(self, x: Tensor, gating: Gating, thresholds: Tensor) -> ExpertSelection:
        """Routes, and picks the experts whose share of the row's routing weights reaches `thresholds` [T]."""
        routing = self.route(x, gating)
        scores = normalized(routing.weights)
        critical = torch.where(scores >= thresholds[:, None], routing.weights, 0)
        return ExpertSelection(
            routing=routing,
            scores=scores,
            critical=Routing(routing.experts, critical),
            rest=Routing(routing.experts, routing.weights - critical),
        )

    def look_up(self, routing: Routing, table: Tensor) -> Routing:
        """Replaces each expert by its cache slot in `table` [E]. One whose slot is -1 gets slot 0 and weight 0."""
        slots = table[routing.experts]
        return Routing(slots.clamp_min(0), routing.weights.where(slots >= 0, 0))

    def rotate(self, x: Tensor, signs: Tensor, inverse: bool = False) -> Tensor:
        def by_blocks(vectors: Tensor, hadamard: Tensor) -> Tensor:
            return torch.matmul(vectors.reshape(-1, len(hadamard)), hadamard).view(vectors.shape)

        def transform(vectors: Tensor) -> Tensor:
            tail_size = len(signs) % ROTATION_BLOCK
            if not tail_size:
                return by_blocks(vectors, self._hadamard)
            whole, tail = vectors.tensor_split([-tail_size], -1)
            return torch.cat([by_blocks(whole, self._hadamard), by_blocks(tail, self._tail_hadamard)], -1)

        return transform(x) * signs if inverse else transform(x * signs)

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
        gate, up, down = vectors.unbind(1)
        is_owner = routing.experts[..., None] == owners  # [T, K, n]
        weights = torch.where(is_owner, routing.weights[..., None], 0).sum(1)
        gate_bias, up_bias = (0, 0) if biases is None else biases.unbind(1)
        return (activate(x @ gate.T + gate_bias, x @ up.T + up_bias, activation) * weights) @ down

    def base_gate_up(self, x: Tensor, routing: Routing, base: FloatExperts) -> tuple[Tensor, Tensor]:
        gate, up = torch.zeros(2, *routing.experts.shape, base.vectors.shape[1])
        for expert, rows, ranks in by_expert(routing):
            gate_vectors, up_vectors, _ = base.vectors[expert].unbind(1)
            gate[rows, ranks] = x[rows] @ gate_vectors.T
            up[rows, ranks] = x[rows] @ up_vectors.T
        return gate, up

    def add_gate_up_biases(self, gate: Tensor, up: Tensor, routing: Routing, biases: Tensor) -> tuple[Tensor, Tensor]:
        gate_biases, up_biases = biases[routing.experts].unbind(2)
        return gate + gate_biases, up + up_biases

    def add_down_biases(self, x: Tensor, routing: Routing, biases: Tensor) -> Tensor:
        return x + (routing.weights[..., None] * biases[routing.experts]).sum(1)

    def score_vectors(
        self,
        gate: Tensor,
        up: Tensor,
        routing: Routing,
        base: FloatExperts,
        noise: float,
        gain: float,
        activation: Activation = SWIGLU,
    ) -> tuple[Tensor, Tensor]:
        """Returns the rough activations [T, K, I], and the scores [T, K, 3, I] (`ExpertOps.score_vectors`)."""
        activations = activate(gate, up, activation, gain)
        gate, up = factors(gate, up, activation)
        gate_scale, up_scale, down_scale = base.scales[routing.experts].unbind(-1)
        logit = activation.alpha * gate
        sigmoid = logit.sigmoid()
        slope = 1 + (logit * (1 - sigmoid)).clamp_min(0)
        from_gate = noise * (gate_scale * up) ** 2
        from_up = noise * (up_scale * gate) ** 2
        variances = [
            from_gate * slope**2,
            from_up + BASE_ERROR * (noise * gate_scale * up_scale) ** 2,
            (gate * up) ** 2 + BASE_ERROR * (from_gate + from_up),
        ]
        common = routing.weights[..., None] * down_scale * sigmoid
        return activations, common[:, :, None] * torch.stack(variances, 2).sqrt()

    def averaged_thresholds(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        """Returns thresholds [T] at which each row of `scores` [T, n] passes as many as the mean sorted row would."""
        ranked = scores.sort(descending=True).values
        counts = (ranked.mean(0) >= thresholds[:, None]).sum(1)
        lowest_passing = torch.where(counts > 0, ranked[torch.arange(len(ranked)), counts - 1], torch.inf)
        return lowest_passing.where(thresholds > 0, 0)

    def base_down(self, activations: Tensor, routing: Routing, base: FloatExperts) -> Tensor:
        """Returns the weighted sum [T, H] of the experts' outputs."""
        out = torch.zeros(len(activations), base.vectors.shape[-1])
        for expert, rows, ranks in by_expert(routing):
            _, _, down_vectors = base.vectors[expert].unbind(1)
            out[rows] += activations[rows, ranks] @ down_vectors * routing.weights[rows, ranks, None]
        return out


def _scores(logits: Tensor, function: ScoreFunction) -> Tensor:
    match function:
        case ScoreFunction.SOFTMAX:
            return logits.softmax(-1)
        case ScoreFunction.SIGMOID:
            return logits.sigmoid()
        case ScoreFunction.SQRT_SOFTPLUS:
            return softplus(logits).sqrt()


def _best_experts(ranking_scores: Tensor, router: Router) -> Tensor:
    """Returns each row's best experts [T, K]. It first keeps the best groups, and then chooses within them."""
    grouped = ranking_scores.view(len(ranking_scores), router.groups, -1)
    counted_per_group = 1 if router.score_function == ScoreFunction.SOFTMAX else 2
    group_scores = grouped.sort(descending=True).values[..., :counted_per_group].sum(-1)
    dropped_groups = group_scores.topk(router.groups - router.kept_groups, largest=False).indices
    kept = grouped.scatter(1, dropped_groups[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf)
    return kept.flatten(1).topk(router.top_k).indices


def _merge_repeats(experts: Tensor, weights: Tensor) -> Tensor:
    """Moves the weight of an expert that a row names again to the first place that names it. Both are [T, K]."""
    same = experts[:, :, None] == experts[:, None, :]
    is_repeat = same.tril(-1).any(2)
    return torch.where(is_repeat, 0, weights * same.sum(2))


def _hadamard(size: int) -> Tensor:
    """Returns Sylvester's Hadamard matrix, whose entries are 1 and -1."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix


def decoded_expert(format: ExpertFormat, planes: Planes) -> FloatExperts:
    """Decodes one expert's planes, as a layer that has only that expert."""
    return _decoded(_one_expert(format, planes))


def _one_expert(format: ExpertFormat, planes: Planes) -> StoredExperts:
    """Views one expert's planes as a layer that has only that expert."""
    if isinstance(format, BlockFormat):
        return BlockExperts.of_one(format, planes)
    gate_up, gate_up_scales, down_codes, down_scales = (plane[None] for plane in planes)
    return CodedExperts(
        codebook=format.codebook,
        gate_up=gate_up,
        gate_up_scales=gate_up_scales,
        down=down_codes,
        down_scales=down_scales,
    )


def _decoded(stored: StoredExperts) -> FloatExperts:
    """Dequantizes stored experts. A down matrix in blocks is transposed, so that it has a vector for each neuron."""
    if isinstance(stored, BlockExperts):
        gate = stored.gate.dequantize()
        up = stored.up.dequantize()
        vectors = np.stack([gate, up, stored.down.dequantize().mT], axis=2)
        return FloatExperts(torch.from_numpy(vectors), torch.ones(vectors.shape[:3]))
    codes = np.concatenate([stored.gate_up, stored.down[:, :, None]], axis=2)
    scales = torch.from_numpy(np.concatenate([stored.gate_up_scales, stored.down_scales[:, :, None]], axis=2))
    return FloatExperts(torch.from_numpy(decode(stored.codebook, codes)) * scales[..., None], scales)
