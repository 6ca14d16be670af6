"""Defines the dimensions of a layer's routed experts."""

from dataclasses import dataclass

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.weights.tensor_spec import TensorSpec, floats

# Every recipe holds the biases in float32, under these names.
GATE_UP_BIASES = "experts.gate_up_biases"
DOWN_BIASES = "experts.down_biases"


@dataclass(frozen=True, kw_only=True)
class ExpertShape:
    """Holds all that a recipe needs to know about a model."""

    count: int
    width: int  # This is the number of neurons in one expert.
    hidden: int
    top_k: int
    activation: Activation = SWIGLU
    biased: bool = False  # Gate, up and down all have biases.

    @property
    def weights(self) -> int:
        """Returns the number of weights in all the routed experts of one layer."""
        return self.count * self.width * 3 * self.hidden

    def bias_tensors(self) -> dict[str, TensorSpec]:
        """Returns the biases of all the routed experts of one layer, which most models do not have."""
        if not self.biased:
            return {}
        return {GATE_UP_BIASES: floats(self.count, 2, self.width), DOWN_BIASES: floats(self.count, self.hidden)}
