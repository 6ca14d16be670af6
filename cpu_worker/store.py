"""Keeps a CPU worker's slice of the experts in its node's memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rapidmoe.kernels.activation import Activation
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.moe.recipes import Scoring
from rapidmoe.weights.planes import ExpertSource


class ExpertStore:
    """Holds the same neurons of every expert in some layers, and the `refiner` that answers requests from them.

    The refiner keeps the experts alive, so it may outlive the store.
    """

    def __init__(self, host: Host, activation: Activation, slice_index: int = 0, neurons: range | None = None) -> None:
        """Without `neurons`, it holds whole experts. `slice_index` is its number among the stores that divide them."""
        self._host = host
        self._activation = activation
        self._neurons = neurons
        self.refiner = Refiner(host.stream, slice=slice_index, first_neuron=neurons.start if neurons else 0)

    def add_layer(
        self,
        moe_index: int,
        residuals: Sequence[ExpertSource],
        bases: ExpertSource | None = None,
        scoring: Scoring | None = None,
        biases: NDArray[np.float32] | None = None,
    ) -> None:
        """Copies in a layer. `bases` and their `scoring` are needed only if the device does not hold every base.

        `moe_index` counts MoE layers only. `residuals` are the stages, if the recipe has any. `biases` [E, 2, I] are
        those of gate and up, which are also needed only with `bases`.
        """
        scoring = scoring or Scoring()
        if biases is not None and self._neurons:
            biases = np.ascontiguousarray(biases[..., self._neurons.start : self._neurons.stop])
        self.refiner.add_layer(
            moe_index,
            residuals=tuple(self._host.hold_experts(stage, self._neurons) for stage in residuals),
            bases=self._host.hold_experts(bases, self._neurons) if bases else None,
            noise=scoring.noise,
            gain=scoring.rough_gain,
            activation=self._activation,
            biases=biases,
        )
