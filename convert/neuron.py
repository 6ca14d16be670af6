"""The `neuron` recipe: splits one layer's experts into bases and residuals (docs/method.md)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from rapidmoe.convert.codebooks import BASE, RESIDUAL, Codebook
from rapidmoe.convert.observe import ObservedExperts
from rapidmoe.convert.quantize import feedback_matrix, quantize
from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.reference import ReferenceDevice
from rapidmoe.moe.arbiter import fit_thresholds
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.weights.codes import CodedExperts, vector_bytes
from rapidmoe.weights.config import ModelConfig
from rapidmoe.weights.files import Part

KEPT_NEURONS = 64
ROUGH_GAIN = 1.15
_DAMPING = 0.01
_THRESHOLD_ROWS = 4096
_THRESHOLD_SCORES = 1 << 20


@dataclass(frozen=True)
class SplitLayer:
    device_side: Part
    host_side: Part
    thresholds: list[float]


def split_layer(host: Host, config: ModelConfig, layer: int, observed: ObservedExperts) -> SplitLayer:
    twins = ReferenceDevice()
    signs = torch.from_numpy(np.random.default_rng(layer).choice(np.array([-1, 1], np.float32), config.hidden))
    covariance = twins.rotate(twins.rotate(_covariance(observed.inputs), signs).T, signs)
    stages = [(book, _blank(config, book), feedback_matrix(covariance, book)) for book in (BASE, RESIDUAL)]

    strongest = (
        observed.energy.flatten().topk(min(KEPT_NEURONS, -(-observed.energy.numel() // 16))).indices.sort().values
    )
    owners, kept = strongest // config.expert_width, []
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

    (_, base, _), (_, residual, _) = stages
    arrays = {
        "experts.signs": signs.numpy(),
        "experts.rough_gain": np.array([ROUGH_GAIN], np.float32),
        "experts.kept_owners": owners.int().numpy(),
        "experts.kept_vectors": torch.cat(kept).numpy(),
    }
    thresholds = _thresholds(CpuDevice(host, private_mailbox(config.mailbox_shape(1))), base, signs, observed)
    return SplitLayer(Part(arrays=arrays, coded={"base": base}), Part(coded={"residual": residual}), thresholds)


def _covariance(inputs: Tensor) -> Tensor:
    """Shrunk toward its diagonal as samples thin out, or feedback would fit the calibration text's accidents."""
    samples, hidden = inputs.shape
    sample = inputs.T @ inputs / samples
    diagonal = sample.diagonal()
    shrunk = sample.lerp(diagonal.diag(), hidden / (hidden + samples))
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


def _thresholds(device: CpuDevice, base: CodedExperts, signs: Tensor, observed: ObservedExperts) -> list[float]:
    """From the scores that the serving kernels give a sample of the calibration rows."""
    random = np.random.default_rng(0)
    rows = torch.from_numpy(random.permutation(len(observed.inputs))[:_THRESHOLD_ROWS])
    routing = Routing(*(part[rows] for part in observed.routing))
    rotated = device.rotate(observed.inputs[rows], signs)
    gate, up = device.base_gate_up(rotated, routing, _native.CodedExperts(*vars(base).values()))
    scores = silu(gate, inplace=True).mul_(up).abs_().mul_(routing.weights[..., None])
    return fit_thresholds(random.choice(scores.flatten().numpy(), _THRESHOLD_SCORES))
