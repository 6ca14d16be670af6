"""Splits one layer's experts into the `neuron` recipe's bases and residuals (docs/internals/method.md)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert.codebooks import BASE, FIRST_STAGE, SECOND_STAGE, Codebook
from rapidmoe.convert.observe import ObservedExpert, ObservedExperts
from rapidmoe.convert.quantize import Quantized, error_feedback, quantize
from rapidmoe.convert.score_sampler import ScoreSampler
from rapidmoe.kernels.cpu.experts import CpuExperts
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.cpu.results import Results
from rapidmoe.kernels.reference.experts import FloatExperts, decoded_expert
from rapidmoe.moe.recipes import NEURON
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.weights.files import Appenders, Part
from rapidmoe.weights.parallel import prefetched
from rapidmoe.weights.planes import ExpertSource

ROUGH_GAIN = 1.15
# This is more than GPTQ's 0.01, because feedback widens the base's error, which the residual must then code.
_DAMPING = 0.3
_DECODING_BYTES_PER_WEIGHT = 16  # This allows for the temporaries of decoding an expert.


def split_layer(
    host: Host, shape: ExpertShape, layer: int, observed: ObservedExperts, files: Sequence[Appenders]
) -> list[float]:
    """Writes one layer's bases and residuals, and returns its row of `Profile.scores`. It is a `LayerSplitter`.

    All vectors are rotated, with random signs that `layer` seeds. The base then codes them, and each stage of the
    residual codes what is still missing. The neurons with the largest outputs are also kept in float32. Which those
    are is known only after the last expert, so they are coded like the others, and then get scales of 0.
    """
    write, *stage_files = files
    signs = observed.device.load_array(np.random.default_rng(layer).choice(np.array([-1, 1], np.float32), shape.hidden))
    rotated = _RotatedLayer(host, shape, observed, signs)
    base = _Coder(rotated, BASE, write, prefix="base")
    stages = [
        _Coder(rotated, codebook, file, prefix="residual")
        for codebook, file in zip((FIRST_STAGE, SECOND_STAGE), stage_files, strict=False)
    ]
    sampler = ScoreSampler(shape, observed, signs, rotated.covariance)
    strongest = _StrongestNeurons(shape, signs.device)

    for expert in observed:
        strongest.add(expert)
        gate_up, down = rotated.vectors(expert)
        sampler.add_base(expert.number, base.code(expert.number, gate_up, down), gate_up_errors=gate_up)
        for stage in stages:
            stage.code(expert.number, gate_up, down)

    kept, kept_vectors = strongest.in_order()
    base_scales = base.finish(kept)
    for stage in stages:
        stage.finish(kept)
    write["experts.signs"](signs.cpu().numpy())
    write["experts.rough_gain"](np.array(ROUGH_GAIN, np.float32))
    write["experts.noise"](np.array(sampler.noise, np.float32))
    write["experts.kept_owners"]((kept // shape.width).int().cpu().numpy())
    write["experts.kept_vectors"](kept_vectors.cpu().numpy())
    if observed.gate_up_biases is not None:
        write["experts.kept_biases"](observed.gate_up_biases.mT.flatten(0, 1)[kept].cpu().numpy())
    return sampler.score_table(base_scales)


def add_second_stage(
    host: Host, shape: ExpertShape, observed: ObservedExperts, stored: Part, first_stage: ExpertSource, write: Appenders
) -> None:
    """Writes the second stage of a layer whose own file is `stored`, just as `split_layer` would have."""
    device = observed.device
    signs = device.load_array(stored.arrays["experts.signs"])
    rotated = _RotatedLayer(host, shape, observed, signs)
    second_stage = _Coder(rotated, SECOND_STAGE, write, prefix="residual")

    def decode(expert: int) -> list[FloatExperts]:
        return [decoded_expert(each.format, each.planes(expert)) for each in (stored.experts["base"], first_stage)]

    decoding_bytes = _DECODING_BYTES_PER_WEIGHT * shape.weights // shape.count
    is_kept = torch.empty(shape.count, shape.width, dtype=torch.bool)
    for expert, (base, first) in zip(observed, prefetched(decode, range(shape.count), decoding_bytes), strict=True):
        gate_up, down = rotated.vectors(expert)
        for coded in (base, first):
            vectors = coded.vectors[0].to(device.torch_device)
            gate_up -= vectors[:, :2].flatten(0, 1)
            down -= vectors[:, 2]
        second_stage.code(expert.number, gate_up, down)
        is_kept[expert.number] = (base.scales[0] == 0).all(1)
    second_stage.finish(kept=is_kept.flatten().nonzero()[:, 0].to(device.torch_device))


class _RotatedLayer:
    """Gives a layer's experts and the statistics of its inputs in the space in which vectors are coded.

    Attributes:
        covariance: That of the rotated inputs, as it was measured.
        regularized_covariance: The same, as error feedback takes it.
    """

    def __init__(self, host: Host, shape: ExpertShape, observed: ObservedExperts, signs: Tensor) -> None:
        self.shape = shape
        self.stream = host.stream
        self.multiplier = observed.device.multiplier
        # The reference multiplies by a Hadamard matrix, which only a GPU does faster than the C++ kernel's butterflies.
        self._rotate = partial(
            (CpuExperts(host, Results(host.stream)) if signs.is_cpu else observed.device.experts).rotate, signs=signs
        )
        covariance = observed.inputs.T @ observed.inputs / len(observed.inputs)
        self.covariance = self._rotate_both_axes(covariance)
        self.regularized_covariance = self._rotate_both_axes(regularize(covariance, observed.inputs))

    def vectors(self, expert: ObservedExpert) -> tuple[Tensor, Tensor]:
        """Returns gate and up [2 I, H], with each neuron's two side by side, and the transposed down [I, H]."""
        gate_up = torch.stack([expert.gate, expert.up], 1).flatten(0, 1)
        return self._rotate(gate_up), self._rotate(expert.down.T.contiguous())

    def _rotate_both_axes(self, matrix: Tensor) -> Tensor:
        return self._rotate(self._rotate(matrix.contiguous()).T.contiguous())


class _Coder:
    """Codes one expert after another with one codebook, and writes them as the tensors that begin with `prefix`."""

    def __init__(self, rotated: _RotatedLayer, codebook: Codebook, write: Appenders, prefix: str) -> None:
        self._stream = rotated.stream
        self._codebook = codebook
        self._feedback = error_feedback(rotated.regularized_covariance, codebook, rotated.multiplier)
        self._write = {name.removeprefix(f"{prefix}."): append for name, append in write.items()}
        # A small tensor for each expert would lie among the large temporaries, and keep the heap from reusing those.
        self._scales = rotated.covariance.new_empty(rotated.shape.count, rotated.shape.width, 3)

    def code(self, expert: int, gate_up: Tensor, down: Tensor) -> Quantized:
        """Codes an expert's rotated vectors, and replaces them in place by what the codes have missed.

        It returns the coded gate and up. Down gets no error feedback, because its vectors run along the outputs.
        """
        coded_gate_up = quantize(self._stream, gate_up, self._codebook, self._feedback)
        coded_down = quantize(self._stream, down, self._codebook)
        for name, vectors, coded in (("gate_up", gate_up, coded_gate_up), ("down", down, coded_down)):
            self._write[name](coded.codes.cpu().numpy())
            vectors -= coded.values
        self._scales[expert, :, :2] = coded_gate_up.scales.view(-1, 2)
        self._scales[expert, :, 2] = coded_down.scales
        return coded_gate_up

    def finish(self, kept: Tensor) -> Tensor:
        """Writes the codebook and the scales, and returns those [E, I, 3]. The `kept` neurons get zeros."""
        scales = self._scales.view(-1, 3)
        scales[kept] = 0
        self._write["codebook"](self._codebook.entries)
        self._write["gate_up_scales"](scales[:, :2].cpu().numpy())
        self._write["down_scales"](scales[:, 2].cpu().numpy())
        return self._scales


class _StrongestNeurons:
    """Holds the neurons whose outputs on the calibration text are the largest among the experts seen so far."""

    def __init__(self, shape: ExpertShape, torch_device: torch.device) -> None:
        self._count = NEURON.kept_count(shape)
        self._energies = torch.empty(0, device=torch_device)
        self._numbers = torch.empty(0, dtype=torch.int64, device=torch_device)  # These run through all the experts.
        self._vectors = torch.empty(0, 3, shape.hidden, device=torch_device)

    def add(self, expert: ObservedExpert) -> None:
        width = len(expert.gate)
        energies, neurons = (expert.power * expert.down.square().sum(0)).topk(min(self._count, width))
        vectors = torch.stack([expert.gate[neurons], expert.up[neurons], expert.down.T[neurons]], 1)
        candidates = torch.cat([self._energies, energies])
        self._energies, best = candidates.topk(min(self._count, len(candidates)))
        self._numbers = torch.cat([self._numbers, expert.number * width + neurons])[best]
        self._vectors = torch.cat([self._vectors, vectors])[best]

    def in_order(self) -> tuple[Tensor, Tensor]:
        """Returns their ascending numbers [n], and their gate, up and down [n, 3, H]."""
        numbers, order = self._numbers.sort()
        return numbers, self._vectors[order]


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
