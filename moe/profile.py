"""The profile: what the arbiter needs to turn the dial into thresholds (docs/bundle.md)."""

from typing import Literal

from msgspec import Struct

RuleName = Literal["token", "averaged"]


def first_refine(top_k: int) -> float:
    """The dial's default until a calibration sets another."""
    return top_k / 4


class Profile(Struct, frozen=True):
    """A threshold is base x layer factor x phase factor. The dial sets the base; prefill's phase factor is 1."""

    default_refine: float
    refine_grid: list[float]  # ascending, from 0 to top-k
    scores: list[list[float]]  # [MoE layer][point of the grid]: the threshold at which that layer refines that much
    layer_factors: list[float]
    decode_factor: float = 1.0
    rule: RuleName = "token"


class Calibration(Struct, frozen=True):
    """What `rapidmoe calibrate` found. Its profile stands in for the converter's."""

    profile: Profile
    layer_kl: list[float]  # when that layer alone is left at its base
    text_sha256: str  # of the tokens that `layer_kl` was measured on
