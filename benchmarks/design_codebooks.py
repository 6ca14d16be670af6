"""Search for the two codebooks in `convert/codebooks.py`, and print them with their errors.

Lloyd's algorithm under the format's constraints: 16 entries, each standing for all its even sign flips, first
in floats from many starts, then on the grid of odd integers up to 31. The base is fitted to Gaussian
weights. What it leaves is not Gaussian, so the residual is fitted to that.
"""

import numpy as np

ENTRIES = 16
LARGEST = 31
# A base a little too wide has 1% more error, but fewer far misses, which the residual mends worst.
BASE_WIDENING = 1.06


def flips(dims):
    signs = 1 - 2 * (np.arange(2 ** (dims - 1))[:, None] >> np.arange(dims - 1) & 1)
    return np.column_stack([signs, signs.prod(1)]).astype(np.float32)


def improve(book, points):
    """One Lloyd step: the new entries, and what the old ones leave of each point."""
    signs = flips(book.shape[1])
    expanded = (signs[:, None] * book).reshape(-1, book.shape[1]).astype(np.float32)
    nearest = (points @ expanded.T - 0.5 * np.square(expanded).sum(1)).argmax(1)
    entry, unflipped = nearest % ENTRIES, points * signs[nearest // ENTRIES]
    counts = np.bincount(entry, minlength=ENTRIES).clip(1)
    means = np.column_stack([np.bincount(entry, column, ENTRIES) for column in unflipped.T]) / counts[:, None]
    return means, points - expanded[nearest]


def error(book, points):
    return np.square(improve(book, points)[1]).mean()


def on_grid(book, step):
    return (2 * np.floor(book / step / 2) + 1).clip(-LARGEST, LARGEST)


def design(points, rng, widening=1.0):
    """Returns what the codebook leaves of `points`, which have unit variance."""
    few, many, dims = points[:20_000], points[:200_000], points.shape[1]
    starts = []
    for _ in range(24):
        book = rng.standard_normal((ENTRIES, dims))
        for _ in range(60):
            book, _ = improve(book, few)
        starts.append((error(book, many), book))
    candidates = []
    for _, book in sorted(starts, key=lambda start: start[0])[:3]:
        for _ in range(50):
            book, _ = improve(book, many)
        for step in np.abs(book).max() / np.linspace(28, 34, 13):
            entries = on_grid(improve(on_grid(book, step) * step, many)[0], step)
            candidates.append((error(entries * step, many), step, entries))
    _, step, entries = min(candidates, key=lambda candidate: candidate[0])
    step *= widening
    print(f"{dims} weights a code: error {error(entries * step, points[len(many) :]):.4f}, step {step:.5f}")
    print(sorted(entries.astype(int).tolist()))
    return improve(entries * step, points)[1]


if __name__ == "__main__":
    random = np.random.default_rng(0)
    left = design(random.standard_normal((1_200_000, 4), dtype=np.float32), random, BASE_WIDENING)
    design(left.reshape(-1, 2) / left.std(), random)
