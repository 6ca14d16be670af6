"""Counts a layer's scores under the `neuron` recipe while it is converted, for its first table of thresholds."""

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert.codebooks import BASE
from rapidmoe.convert.observe import ObservedExperts
from rapidmoe.convert.quantize import Quantized
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.reference.experts import FloatExperts
from rapidmoe.moe.arbiter import score_table
from rapidmoe.moe.shape import ExpertShape

_NOISE_STRIDE = 31  # One in this many gate and up vectors is sampled for the noise.
_SAMPLED_NEURONS = 1 << 23  # This many routed neurons are scored.
_SCORED_ROWS = 32  # Rows are scored this many at a time, so that the temporaries stay in the cache.
_TABLE_SAMPLES = 1 << 20  # The table of thresholds is made from about this many of the scores.


class ScoreSampler:
    """Scores the vectors of a sample of the calibration rows, from bases that it is shown one at a time.

    Attributes:
        noise: The layer's constant for `ExpertOps.score_vectors`. It is complete once every base has been added.
    """

    def __init__(self, shape: ExpertShape, observed: ObservedExperts, signs: Tensor, covariance: Tensor) -> None:
        """`covariance` is that of the rotated inputs."""
        self._shape = shape
        self._experts = observed.device.experts
        self._multiplier = observed.device.multiplier
        self._random = np.random.default_rng(0)
        self._covariance = covariance
        self._biases = observed.gate_up_biases
        row_count = -(-_SAMPLED_NEURONS // (shape.top_k * shape.width))
        rows = torch.from_numpy(self._random.permutation(len(observed.inputs))[:row_count])
        self._inputs = self._experts.rotate(observed.inputs[rows], signs)
        self._routing = Routing(observed.routing.experts[rows], observed.routing.weights[rows])
        self._rough_gate_up = signs.new_zeros(len(rows), shape.top_k, shape.width, 2)
        self.noise = 0.0

    def add_base(self, expert: int, gate_up: Quantized, gate_up_errors: Tensor) -> None:
        """Runs the rows that chose an expert through its base, and measures the noise that the base's errors add.

        `gate_up_errors` is the original gate and up less their base. The noise is the variance that those errors add to
        a product with the inputs, for a vector of scale 1, divided by the codebook's own error.
        """
        rows, ranks = torch.where(self._routing.experts == expert)
        self._rough_gate_up.flatten(2)[rows, ranks] = self._multiplier(gate_up.values)(self._inputs[rows])
        relative_errors = gate_up_errors[::_NOISE_STRIDE] / gate_up.scales[::_NOISE_STRIDE, None].clamp_min(1e-20)
        variance = float(((relative_errors @ self._covariance) * relative_errors).sum(1).mean())
        self.noise += variance / BASE.error / self._shape.count

    def score_table(self, scales: Tensor) -> list[float]:
        """Returns the layer's row of `Profile.scores`, given its bases' scales [E, I, 3]."""
        base = FloatExperts(vectors=torch.empty(0), scales=scales)  # Scoring reads only the scales.
        samples_per_row = -(-_TABLE_SAMPLES // len(self._rough_gate_up))
        samples = []
        for first in range(0, len(self._rough_gate_up), _SCORED_ROWS):
            rows = slice(first, first + _SCORED_ROWS)
            gate, up = self._rough_gate_up[rows].movedim(-1, 0).contiguous()
            routing = Routing(self._routing.experts[rows], self._routing.weights[rows])
            if self._biases is not None:
                gate, up = self._experts.add_gate_up_biases(gate, up, routing, self._biases)
            _, scores = self._experts.score_vectors(
                gate,
                up,
                routing=routing,
                base=base,
                noise=self.noise,
                gain=1.0,
                activation=self._shape.activation,
            )
            samples.append(self._random.choice(scores.flatten().cpu().numpy(), samples_per_row * len(scores)))
        return score_table(np.concatenate(samples))
