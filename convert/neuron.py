"""The `neuron` recipe: splits one layer's experts into bases and residuals (docs/method.md)."""

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert.codebooks import BASE, RESIDUAL
from rapidmoe.convert.observe import ObservedExperts
from rapidmoe.convert.products import product
from rapidmoe.convert.quantize import Quantized, feedback_matrix, quantize
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.reference.experts import FloatExperts
from rapidmoe.moe.arbiter import score_table
from rapidmoe.moe.recipes import NEURON
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.weights.files import Appenders

ROUGH_GAIN = 1.15
_DAMPING = 0.3  # more than GPTQ's 0.01: feedback widens the base's error, which the residual must then code
_SAMPLED = slice(None, None, 31)  # of gate and up vectors, for the noise
_SAMPLED_NEURONS = 1 << 23  # routed ones, for the scores
_SCORED_ROWS = 32  # at a time, so that the temporaries stay in the cache
_THRESHOLD_SCORES = 1 << 20


def split_layer(host: Host, shape: ExpertShape, layer: int, observed: ObservedExperts, write: Appenders) -> list[float]:
    reference = observed.device
    signs = reference.load_array(np.random.default_rng(layer).choice(np.array([-1, 1], np.float32), shape.hidden))
    covariance = observed.inputs.T @ observed.inputs / len(observed.inputs)

    def rotated(matrix: Tensor) -> Tensor:
        return reference.experts.rotate(reference.experts.rotate(matrix, signs).T, signs)

    steady = rotated(steadied(covariance, observed.inputs))
    stages = {name: (book, feedback_matrix(steady, book)) for name, book in (("base", BASE), ("residual", RESIDUAL))}
    scoring = _Scoring(shape, observed, signs, rotated(covariance))

    strongest = observed.energy.flatten().topk(NEURON.kept_count(shape)).indices.sort().values
    owners = strongest // shape.width
    for expert in range(shape.count):
        gate, up, down = (matrix.to(reference.torch_device) for matrix in observed.read(expert))
        neurons, own = torch.stack([gate, up, down.T], 1), strongest[owners == expert] % shape.width
        write["experts.kept_vectors"](neurons[own].cpu().numpy())
        neurons[own] = 0
        neurons = reference.experts.rotate(neurons, signs)
        gate_up, down = neurons[:, :2].flatten(0, 1), neurons[:, 2].contiguous()
        for name, (book, feedback) in stages.items():  # each codes what the one before left over
            inward, outward = quantize(host.stream, gate_up, book, feedback), quantize(host.stream, down, book)
            for part, left, coded in (("gate_up", gate_up, inward), ("down", down, outward)):
                write[f"{name}.{part}"](coded.codes.cpu().numpy())
                write[f"{name}.{part}_scales"](coded.scales.cpu().numpy())
                left -= coded.values
            if book is BASE:
                scoring.add(expert, inward, outward, missed=gate_up)

    for name, (book, _) in stages.items():
        write[f"{name}.codebook"](book.entries)
    write["experts.signs"](signs.cpu().numpy())
    write["experts.rough_gain"](np.array(ROUGH_GAIN, np.float32))
    write["experts.noise"](np.array(scoring.noise, np.float32))
    write["experts.kept_owners"](owners.int().cpu().numpy())
    return scoring.table()


class _Scoring:
    """Gathers, a base at a time, what `ExpertOps.score_neurons` needs and gives on a sample of the calibration rows."""

    def __init__(self, shape: ExpertShape, observed: ObservedExperts, signs: Tensor, covariance: Tensor) -> None:
        self._reference, self._random, self._covariance = observed.device, np.random.default_rng(0), covariance
        count = -(-_SAMPLED_NEURONS // (shape.top_k * shape.width))
        rows = torch.from_numpy(self._random.permutation(len(observed.inputs))[:count])
        self._inputs = self._reference.experts.rotate(observed.inputs[rows], signs)
        self._routing = Routing(*(part[rows] for part in observed.routing))
        self._gate_up = signs.new_zeros(len(rows), shape.top_k, shape.width, 2)
        self._scales = signs.new_zeros(shape.count, shape.width, 3)
        self.noise = 0.0

    def add(self, expert: int, gate_up: Quantized, down: Quantized, missed: Tensor) -> None:
        rows, slots = torch.where(self._routing.experts == expert)
        self._gate_up.flatten(2)[rows, slots] = product(self._inputs.index_select(0, rows), gate_up.values)
        self._scales[expert] = torch.cat([gate_up.scales.view(-1, 2), down.scales[:, None]], 1)
        misses = missed[_SAMPLED] / gate_up.scales[_SAMPLED, None].clamp_min(1e-20)
        self.noise += float(((misses @ self._covariance) * misses).sum(1).mean()) / BASE.error / len(self._scales)

    def table(self) -> list[float]:
        base, scores = FloatExperts(torch.empty(0), self._scales), []
        for rows in (slice(first, first + _SCORED_ROWS) for first in range(0, len(self._gate_up), _SCORED_ROWS)):
            gate, up = self._gate_up[rows].movedim(-1, 0).contiguous()
            routing = Routing(*(part[rows] for part in self._routing))
            scores.append(self._reference.experts.score_neurons(gate, up, routing, base, self.noise, ROUGH_GAIN)[1])
        return score_table(self._random.choice(torch.cat(scores).flatten().cpu().numpy(), _THRESHOLD_SCORES))


def steadied(covariance: Tensor, inputs: Tensor) -> Tensor:
    """Shrunk toward its diagonal, or feedback would fit the calibration text's accidents.

    It shrinks by the share of its correlations that is sampling noise (Ledoit and Wolf, 2004). That takes samples for
    independent, which tokens are not, so it also shrinks as they thin out.
    """
    (samples, hidden), diagonal, squares = inputs.shape, covariance.diagonal(), inputs.square()
    seen = float((covariance - diagonal.diag()).square().sum())
    noise = (float(squares.sum(1).square().sum() - squares.square_().sum()) / samples - seen) / samples
    shrunk = covariance.lerp(diagonal.diag(), max(noise / seen if noise < seen else 1, hidden / (hidden + samples)))
    return shrunk + torch.eye(hidden, device=inputs.device) * (_DAMPING * diagonal.mean()).clamp_min(1e-20)
