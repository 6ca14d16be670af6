"""Defines the profile, from which the arbiter turns `refine` into thresholds (docs/internals/bundle.md)."""

from typing import Literal

from msgspec import Struct

RuleName = Literal["token", "averaged"]


def first_refine(top_k: int) -> float:
    """Returns the default of `refine`, which holds until a calibration sets another."""
    return top_k / 4


class Profile(Struct, frozen=True):
    """Holds what is known about a model's scores.

    A layer's threshold is a base threshold, which `refine` sets, times the layer's factor, times a phase factor.
    The phase factor is 1 in prefill.

    Attributes:
        refine_grid: Amounts of the first stage to read, in experts' worth. They ascend from 0 to top-k.
        scores: For each MoE layer and each point of the grid, the threshold at which that layer reads that much.
        decode_factor: The phase factor of decode.
        version: The first release stored none, and its `neuron` recipe had one score for a neuron's three vectors.
    """

    default_refine: float
    refine_grid: list[float]
    scores: list[list[float]]
    layer_factors: list[float]
    decode_factor: float = 1.0
    rule: RuleName = "token"
    version: Literal[2] = 2


class Calibration(Struct, frozen=True):
    """Holds what `rapidmoe calibrate` found. Its profile replaces the converter's."""

    profile: Profile
    layer_kl: list[float]  # Each is the KL when that layer alone is left at its base.
    text_sha256: str  # It identifies the tokens that `layer_kl` was measured on.
