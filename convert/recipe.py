"""What the conversion asks of a recipe."""

from collections.abc import Callable
from dataclasses import dataclass

from rapidmoe.convert.observe import ObservedExperts
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.weights.config import ModelConfig
from rapidmoe.weights.files import Part


@dataclass(frozen=True)
class SplitLayer:
    device_side: Part
    host_side: Part
    scores: list[float]  # its row of `Profile.scores`


@dataclass(frozen=True)
class Recipe:
    split_layer: Callable[[Host, ModelConfig, int, ObservedExperts], SplitLayer]
    layer_bytes: Callable[[ModelConfig], tuple[int, int]]  # of one layer's experts: on the device, and on the host
    weights_per_core_second: float
    equal_shares: bool  # its scores are in each layer's own units, so one threshold cannot serve them all
