"""Searches for the three codebooks in `convert/codebooks.py`, and prints them with their errors.

This is Lloyd's algorithm under the format's constraints. Each entry of a codebook stands for all its even sign flips.
The search runs first in floats from many random starts, and then on the grid of odd integers up to 31. The base is
fitted to Gaussian weights. What it leaves is not Gaussian, so each stage of the residual is fitted to what is left.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.planes import BASE_CODE, FIRST_STAGE_CODE, SECOND_STAGE_CODE, Code

Floats = NDArray[np.floating]

MAX_GRID_VALUE = 31
# A base that is a little too wide has 1% more error, but fewer of the far misses that the residual mends worst.
BASE_WIDENING = 1.06

# Many random starts are fitted to a few points. Then the best of those starts are fitted to many points.
RANDOM_STARTS = 24
COARSE_POINTS = 20_000
COARSE_ITERATIONS = 60
KEPT_STARTS = 3
FINE_POINTS = 200_000
FINE_ITERATIONS = 50
# The grid's step is chosen so that the largest float entry is about this many steps.
LARGEST_ENTRY_IN_STEPS = np.linspace(28, 34, 13)


class LloydStep(NamedTuple):
    """Holds the result of one iteration."""

    entries: Floats  # Each new entry is the mean of the points that chose the old one.
    residuals: Floats  # These are the points minus their nearest codes under the old entries.


class GridCodebook(NamedTuple):
    """Holds a codebook whose values are `entries * step`."""

    entries: Floats
    step: float


def even_sign_flips(dims: int) -> Floats:
    """Returns every vector of `dims` signs that has an even number of minus signs."""
    bits = (np.arange(2 ** (dims - 1))[:, None] >> np.arange(dims - 1)) & 1
    free_signs = 1 - 2 * bits
    return np.column_stack([free_signs, free_signs.prod(axis=1)]).astype(np.float32)


def lloyd_step(entries: Floats, points: Floats) -> LloydStep:
    dims = entries.shape[1]
    signs = even_sign_flips(dims)
    codes = (signs[:, None] * entries).reshape(-1, dims).astype(np.float32)
    nearest_code = (points @ codes.T - 0.5 * np.square(codes).sum(axis=1)).argmax(axis=1)
    flip, entry = np.divmod(nearest_code, len(entries))
    unflipped = points * signs[flip]
    sums = np.column_stack([np.bincount(entry, weights=column, minlength=len(entries)) for column in unflipped.T])
    counts = np.bincount(entry, minlength=len(entries)).clip(1)
    return LloydStep(entries=sums / counts[:, None], residuals=points - codes[nearest_code])


def fit(entries: Floats, points: Floats, iterations: int) -> Floats:
    for _ in range(iterations):
        entries = lloyd_step(entries, points).entries
    return entries


def mean_squared_error(entries: Floats, points: Floats) -> float:
    return float(np.square(lloyd_step(entries, points).residuals).mean())


def round_to_grid(entries: Floats, step: float) -> Floats:
    """Returns each value as the nearest odd number of steps."""
    return (2 * np.floor(entries / step / 2) + 1).clip(-MAX_GRID_VALUE, MAX_GRID_VALUE)


def search(points: Floats, code: Code, rng: np.random.Generator) -> GridCodebook:
    """Returns the best codebook on the grid that it finds for the first `FINE_POINTS` points."""
    coarse_points = points[:COARSE_POINTS]
    fine_points = points[:FINE_POINTS]
    starts = [fit(rng.standard_normal(code), coarse_points, COARSE_ITERATIONS) for _ in range(RANDOM_STARTS)]
    starts.sort(key=lambda entries: mean_squared_error(entries, fine_points))

    candidates = []
    for start in starts[:KEPT_STARTS]:
        entries = fit(start, fine_points, FINE_ITERATIONS)
        for step in np.abs(entries).max() / LARGEST_ENTRY_IN_STEPS:
            refitted = fit(round_to_grid(entries, step) * step, fine_points, iterations=1)
            candidates.append(GridCodebook(entries=round_to_grid(refitted, step), step=step))
    return min(candidates, key=lambda codebook: mean_squared_error(codebook.entries * codebook.step, fine_points))


def design(weights: Floats, code: Code, rng: np.random.Generator, widening: float = 1.0) -> Floats:
    """Finds and prints a codebook for weights of unit variance. Returns what that codebook leaves of them."""
    points = weights.reshape(-1, code.dims)
    codebook = search(points, code, rng)
    step = codebook.step * widening
    values = codebook.entries * step
    held_out_error = mean_squared_error(values, points[FINE_POINTS:])
    print(f"{code}: error {held_out_error:.4f}, step {step:.5f}")
    print(sorted(codebook.entries.astype(int).tolist()))
    return lloyd_step(values, points).residuals


def main() -> None:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((1_200_000, 4), dtype=np.float32)
    left = design(weights, BASE_CODE, rng, widening=BASE_WIDENING)
    for code in (FIRST_STAGE_CODE, SECOND_STAGE_CODE):
        left = design(left / left.std(), code, rng)


if __name__ == "__main__":
    main()
