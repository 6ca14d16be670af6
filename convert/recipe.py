"""What the conversion asks of a recipe."""

from collections.abc import Callable
from dataclasses import dataclass

from rapidmoe.convert.observe import ObservedExperts
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.layers.config import ModelConfig
from rapidmoe.weights.files import Appenders


@dataclass(frozen=True)
class Recipe:
    # Writes a layer's `split_slots`, an expert at a time, and returns its row of `Profile.scores`.
    split_layer: Callable[[Host, ModelConfig, int, ObservedExperts, Appenders], list[float]]
    equal_shares: bool  # its scores are in each layer's own units, so one threshold cannot serve them all
