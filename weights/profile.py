"""The calibration profile: the thresholds that give each amount of refinement."""

from msgspec import Struct


class Profile(Struct, frozen=True):
    default_refine: float
    refine_grid: list[float]  # ascending, from 0 to top-k
    prefill: list[list[float]]  # [layer][point of the grid]
    decode: list[list[float]]
