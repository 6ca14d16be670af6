"""Splits one layer's experts into the `neuron` recipe's bases and residuals (docs/internals/method.md)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert.codebooks import BASE, RESIDUAL, Codebook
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
# This is more than GPTQ's 0.01, because feedback widens the base's error, which the residual must then code.
_DAMPING = 0.3
_NOISE_STRIDE = 31  # One in this many gate and up vectors is sampled for the noise.
_SAMPLED_NEURONS = 1 << 23  # This many routed neurons are scored.
_SCORED_ROWS = 32  # Rows are scored this many at a time, so that the temporaries stay in the cache.
_TABLE_SAMPLES = 1 << 20  # The table of thresholds is made from this many of the scores.


class _Stage(NamedTuple):
    """Describes one pass of coding, which takes what the pass before it left over."""

    name: str  # The names of its tensors start with this.
    codebook: Codebook
    feedback: Tensor


def split_layer(host: Host, shape: ExpertShape, layer: int, observed: ObservedExperts, write: Appenders) -> list[float]:
    """Writes one layer's bases and residuals, and returns its row of `Profile.scores`. It is a `LayerSplitter`.

    The neurons with the largest outputs are kept in float32, and are coded as zeros. All vectors are rotated, with
    random signs that `layer` seeds. The base then codes them, and the residual codes what the base has missed.
    """
    device = observed.device
    signs = device.load_array(np.random.default_rng(layer).choice(np.array([-1, 1], np.float32), shape.hidden))

    def rotate_both_axes(matrix: Tensor) -> Tensor:
        return device.experts.rotate(device.experts.rotate(matrix, signs).T, signs)

    covariance = observed.inputs.T @ observed.inputs / len(observed.inputs)
    regularized = rotate_both_axes(regularize(covariance, observed.inputs))
    base = _Stage("base", BASE, feedback_matrix(regularized, BASE))
    residual = _Stage("residual", RESIDUAL, feedback_matrix(regularized, RESIDUAL))
    sampler = _ScoreSampler(shape, observed, signs, rotate_both_axes(covariance))

    strongest = observed.energy.flatten().topk(NEURON.kept_count(shape)).indices.sort().values
    kept_owners = strongest // shape.width
    for expert in range(shape.count):
        gate, up, down = (matrix.to(device.torch_device) for matrix in observed.read(expert))
        neurons = torch.stack([gate, up, down.T], 1)  # [I, 3, H]
        kept = strongest[kept_owners == expert] % shape.width
        write["experts.kept_vectors"](neurons[kept].cpu().numpy())
        neurons[kept] = 0

        neurons = device.experts.rotate(neurons, signs)
        gate_up = neurons[:, :2].flatten(0, 1)
        down = neurons[:, 2].contiguous()
        coded_gate_up, coded_down = _code(host, base, gate_up=gate_up, down=down, write=write)
        sampler.add_base(expert, coded_gate_up, coded_down, gate_up_errors=gate_up)
        _code(host, residual, gate_up=gate_up, down=down, write=write)

    for stage in (base, residual):
        write[f"{stage.name}.codebook"](stage.codebook.entries)
    write["experts.signs"](signs.cpu().numpy())
    write["experts.rough_gain"](np.array(ROUGH_GAIN, np.float32))
    write["experts.noise"](np.array(sampler.noise, np.float32))
    write["experts.kept_owners"](kept_owners.int().cpu().numpy())
    if observed.gate_up_biases is not None:
        write["experts.kept_biases"](observed.gate_up_biases.mT.flatten(0, 1)[strongest].cpu().numpy())
    return sampler.score_table()


def _code(host: Host, stage: _Stage, *, gate_up: Tensor, down: Tensor, write: Appenders) -> tuple[Quantized, Quantized]:
    """Codes and writes one expert's vectors, and replaces them in place by what the codes have missed.

    `gate_up` [2 I, H] has each neuron's gate and then its up, and `down` [I, H] is transposed. Down gets no error
    feedback, because its vectors run along the outputs and not the inputs.
    """
    coded_gate_up = quantize(host.stream, gate_up, stage.codebook, stage.feedback)
    coded_down = quantize(host.stream, down, stage.codebook)
    for name, vectors, coded in (("gate_up", gate_up, coded_gate_up), ("down", down, coded_down)):
        write[f"{stage.name}.{name}"](coded.codes.cpu().numpy())
        write[f"{stage.name}.{name}_scales"](coded.scales.cpu().numpy())
        vectors -= coded.values
    return coded_gate_up, coded_down


class _ScoreSampler:
    """Scores the neurons of a sample of the calibration rows, from bases that it is shown one at a time.

    Attributes:
        noise: The layer's constant for `ExpertOps.score_neurons`. It is complete once every base has been added.
    """

    def __init__(self, shape: ExpertShape, observed: ObservedExperts, signs: Tensor, covariance: Tensor) -> None:
        """`covariance` is that of the rotated inputs."""
        self._shape = shape
        self._experts = observed.device.experts
        self._random = np.random.default_rng(0)
        self._covariance = covariance
        self._biases = observed.gate_up_biases
        row_count = -(-_SAMPLED_NEURONS // (shape.top_k * shape.width))
        rows = torch.from_numpy(self._random.permutation(len(observed.inputs))[:row_count])
        self._inputs = self._experts.rotate(observed.inputs[rows], signs)
        self._routing = Routing(observed.routing.experts[rows], observed.routing.weights[rows])
        self._rough_gate_up = signs.new_zeros(len(rows), shape.top_k, shape.width, 2)
        self._scales = signs.new_zeros(shape.count, shape.width, 3)
        self.noise = 0.0

    def add_base(self, expert: int, gate_up: Quantized, down: Quantized, gate_up_errors: Tensor) -> None:
        """Runs the rows that chose an expert through its base, and measures the noise that the base's errors add.

        `gate_up_errors` is the original gate and up less their base. The noise is the variance that those errors add to
        a product with the inputs, for a vector of scale 1, divided by the codebook's own error.
        """
        rows, ranks = torch.where(self._routing.experts == expert)
        self._rough_gate_up.flatten(2)[rows, ranks] = product(self._inputs.index_select(0, rows), gate_up.values)
        self._scales[expert] = torch.cat([gate_up.scales.view(-1, 2), down.scales[:, None]], 1)
        relative_errors = gate_up_errors[::_NOISE_STRIDE] / gate_up.scales[::_NOISE_STRIDE, None].clamp_min(1e-20)
        variance = float(((relative_errors @ self._covariance) * relative_errors).sum(1).mean())
        self.noise += variance / BASE.error / self._shape.count

    def score_table(self) -> list[float]:
        """Returns the layer's row of `Profile.scores`."""
        base = FloatExperts(vectors=torch.empty(0), scales=self._scales)  # Scoring reads only the scales.
        all_scores = []
        for first in range(0, len(self._rough_gate_up), _SCORED_ROWS):
            rows = slice(first, first + _SCORED_ROWS)
            gate, up = self._rough_gate_up[rows].movedim(-1, 0).contiguous()
            routing = Routing(self._routing.experts[rows], self._routing.weights[rows])
            if self._biases is not None:
                gate, up = self._experts.add_gate_up_biases(gate, up, routing, self._biases)
            _, scores = self._experts.score_neurons(
                gate,
                up,
                routing=routing,
                base=base,
                noise=self.noise,
                gain=ROUGH_GAIN,
                activation=self._shape.activation,
            )
            all_scores.append(scores)
        return score_table(self._random.choice(torch.cat(all_scores).flatten().cpu().numpy(), _TABLE_SAMPLES))


def regularize(covariance: Tensor, inputs: Tensor) -> Tensor:
    """Shrinks the covariance toward its diagonal and damps it, or feedback would fit the calibration text's accidents.

    It shrinks by the fraction of its correlations that is sampling noise (Ledoit and Wolf, 2004). That takes the
    samples to be independent, which tokens are not, so it shrinks more when there are few for the hidden size.

    `inputs` [tokens, H] are the samples from which `covariance` was computed.
    """
    samples, hidden = inputs.shape
    diagonal = covariance.diagonal()
    squares = inputs.square()
    off_diagonal_energy = float((covariance - diagonal.diag()).square().sum())
    fourth_moments = float(squares.sum(1).square().sum() - squares.square_().sum())
    noise_energy = (fourth_moments / samples - off_diagonal_energy) / samples
    noise_fraction = noise_energy / off_diagonal_energy if noise_energy < off_diagonal_energy else 1
    shrunk = covariance.lerp(diagonal.diag(), max(noise_fraction, hidden / (hidden + samples)))
    return shrunk + torch.eye(hidden, device=inputs.device) * (_DAMPING * diagonal.mean()).clamp_min(1e-20)
