"""Defines the dimensions of a layer's routed experts."""

from dataclasses import dataclass

from rapidmoe.kernels.activation import SWIGLU, Activation


@dataclass(frozen=True, kw_only=True)
class ExpertShape:
    """Holds all that a recipe needs to know about a model."""

    count: int
    width: int  # This is the number of neurons in one expert.
    hidden: int
    top_k: int
    activation: Activation = SWIGLU

    @property
    def weights(self) -> int:
        """Returns the number of weights in all the routed experts of one layer."""
        return self.count * self.width * 3 * self.hidden
