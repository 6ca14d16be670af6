"""The `neuron` recipe: splits one layer's experts into bases and residuals (docs/method.md)."""

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert.codebooks import BASE, RESIDUAL, Codebook
from rapidmoe.convert.observe import ObservedExperts
from rapidmoe.convert.quantize import feedback_matrix, quantize
from rapidmoe.convert.recipe import Recipe, SplitLayer
from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.reference import ReferenceDevice
from rapidmoe.moe.arbiter import score_table
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.weights.codes import CodedExperts, vector_bytes
from rapidmoe.weights.config import ModelConfig
from rapidmoe.weights.files import Part

KEPT_NEURONS = 64
ROUGH_GAIN = 1.15
_DAMPING = 0.3  # more than GPTQ's 0.01: feedback widens the base's error, which the residual must then code
_SAMPLED = slice(None, None, 31)  # of gate and up vectors, for the noise
_THRESHOLD_ROWS = 4096
_THRESHOLD_SCORES = 1 << 20


def split_layer(host: Host, config: ModelConfig, layer: int, observed: ObservedExperts) -> SplitLayer:
    twins = ReferenceDevice()
    signs = torch.from_numpy(np.random.default_rng(layer).choice(np.array([-1, 1], np.float32), config.hidden))
    covariance = observed.inputs.T @ observed.inputs / len(observed.inputs)

    def rotated(matrix: Tensor) -> Tensor:
        return twins.rotate(twins.rotate(matrix, signs).T, signs)

    steady = rotated(steadied(covariance, observed.inputs))
    stages = [(book, _blank(config, book), feedback_matrix(steady, book)) for book in (BASE, RESIDUAL)]

    strongest = observed.energy.flatten().topk(_kept_count(config)).indices.sort().values
    owners, kept, misses = strongest // config.expert_width, [], []
    for expert in range(config.experts):
        neurons, own = observed.read(expert), strongest[owners == expert] % config.expert_width
        kept.append(neurons[own])
        neurons[own] = 0
        neurons = twins.rotate(neurons, signs)
        gate_up, down = neurons[:, :2].flatten(0, 1), neurons[:, 2].contiguous()
        for book, coded, feedback in stages:  # each codes what the one before left over
            for left, used, codes, scales in (
                (gate_up, feedback, coded.gate_up[expert], coded.gate_up_scales[expert]),
                (down, None, coded.down[expert], coded.down_scales[expert]),
            ):
                result = quantize(host.stream, left, book, used)
                codes[:], scales[:] = result.codes.reshape(codes.shape), result.scales.view(scales.shape)
                left -= result.values
            if book is BASE:
                units = torch.from_numpy(coded.gate_up_scales[expert]).view(-1, 1).clamp_min(1e-20)
                misses.append(gate_up[_SAMPLED] / units[_SAMPLED])

    (_, base, _), (_, residual, _) = stages
    noise = _noise(torch.cat(misses), rotated(covariance))
    arrays = {
        "experts.signs": signs.numpy(),
        "experts.rough_gain": np.array([ROUGH_GAIN], np.float32),
        "experts.noise": np.array([noise], np.float32),
        "experts.kept_owners": owners.int().numpy(),
        "experts.kept_vectors": torch.cat(kept).numpy(),
    }
    scores = _scores(CpuDevice(host, private_mailbox(config.mailbox_shape(1))), base, signs, noise, observed)
    return SplitLayer(Part(arrays=arrays, experts={"base": base}), Part(experts={"residual": residual}), scores)


def layer_bytes(config: ModelConfig) -> tuple[int, int]:
    vectors = config.experts * config.expert_width * 3
    base, residual = (vectors * (vector_bytes(book.dims, config.hidden) + 4) for book in (BASE, RESIDUAL))
    return base + _kept_count(config) * (3 * config.hidden + 1) * 4 + (config.hidden + 2) * 4, residual


def _kept_count(config: ModelConfig) -> int:
    return min(KEPT_NEURONS, -(-config.experts * config.expert_width // 16))


def _noise(misses: Tensor, covariance: Tensor) -> float:
    """For `Device.score_neurons`, from what the base misses of some gate and up vectors, each over its scale."""
    return float(((misses @ covariance) * misses).sum(1).mean()) / BASE.error


def steadied(covariance: Tensor, inputs: Tensor) -> Tensor:
    """Shrunk toward its diagonal, or feedback would fit the calibration text's accidents.

    It shrinks by the share of its correlations that is sampling noise (Ledoit and Wolf, 2004). That takes samples for
    independent, which tokens are not, so it also shrinks as they thin out.
    """
    (samples, hidden), diagonal, squares = inputs.shape, covariance.diagonal(), inputs.square()
    seen = float((covariance - diagonal.diag()).square().sum())
    noise = (float(squares.sum(1).square().sum() - squares.square_().sum()) / samples - seen) / samples
    shrunk = covariance.lerp(diagonal.diag(), max(noise / seen if noise < seen else 1, hidden / (hidden + samples)))
    return shrunk + torch.eye(hidden) * (_DAMPING * diagonal.mean()).clamp_min(1e-20)


def _blank(config: ModelConfig, book: Codebook) -> CodedExperts:
    neurons, size = (config.experts, config.expert_width), vector_bytes(book.dims, config.hidden)
    return CodedExperts(
        book.entries,
        gate_up=np.empty((*neurons, 2, size), np.uint8),
        gate_up_scales=np.empty((*neurons, 2), np.float32),
        down=np.empty((*neurons, size), np.uint8),
        down_scales=np.empty(neurons, np.float32),
    )


def _scores(
    device: CpuDevice, base: CodedExperts, signs: Tensor, noise: float, observed: ObservedExperts
) -> list[float]:
    """From the scores that the serving kernels give a sample of the calibration rows."""
    random = np.random.default_rng(0)
    rows = torch.from_numpy(random.permutation(len(observed.inputs))[:_THRESHOLD_ROWS])
    routing = Routing(*(part[rows] for part in observed.routing))
    rotated = device.rotate(observed.inputs[rows], signs)
    held = _native.CodedExperts(*vars(base).values())
    _, scores = device.score_neurons(*device.base_gate_up(rotated, routing, held), routing, held, noise, ROUGH_GAIN)
    return score_table(random.choice(scores.flatten().numpy(), _THRESHOLD_SCORES))


RECIPE = Recipe(split_layer, layer_bytes, weights_per_core_second=2.5e6, equal_shares=True)
