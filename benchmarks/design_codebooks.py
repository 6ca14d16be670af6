"""Search for the two codebooks in `convert/codebooks.py`, and print them with their error on Gaussian data.

Lloyd's algorithm under the format's constraints: 16 entries, each standing for all its even sign flips, first
in floats from many starts, then on the grid of odd integers up to 31.
"""

import numpy as np

ENTRIES = 16
LARGEST = 31


def flips(dims):
    signs = 1 - 2 * (np.arange(2 ** (dims - 1))[:, None] >> np.arange(dims - 1) & 1)
    return np.column_stack([signs, signs.prod(1)]).astype(np.float32)


def improve(book, points):
    """One Lloyd step: the new entries, and the mean squared error of the old ones."""
    signs = flips(book.shape[1])
    expanded = (signs[:, None] * book).reshape(-1, book.shape[1]).astype(np.float32)
    nearest = (points @ expanded.T - 0.5 * np.square(expanded).sum(1)).argmax(1)
    entry, unflipped = nearest % ENTRIES, points * signs[nearest // ENTRIES]
    counts = np.bincount(entry, minlength=ENTRIES).clip(1)
    means = np.column_stack([np.bincount(entry, column, ENTRIES) for column in unflipped.T]) / counts[:, None]
    return means, np.square(points - expanded[nearest]).mean()


def on_grid(book, step):
    return (2 * np.floor(book / step / 2) + 1).clip(-LARGEST, LARGEST)


def design(dims, rng):
    few, many = (rng.standard_normal((n, dims), dtype=np.float32) for n in (20_000, 200_000))
    starts = []
    for _ in range(24):
        book = rng.standard_normal((ENTRIES, dims))
        for _ in range(60):
            book, _ = improve(book, few)
        starts.append((improve(book, many)[1], book))
    candidates = []
    for _, book in sorted(starts, key=lambda start: start[0])[:3]:
        for _ in range(50):
            book, _ = improve(book, many)
        for step in np.abs(book).max() / np.linspace(28, 34, 13):
            entries = on_grid(improve(on_grid(book, step) * step, many)[0], step)
            candidates.append((improve(entries * step, many)[1], step, entries))
    _, step, entries = min(candidates, key=lambda candidate: candidate[0])
    _, error = improve(entries * step, rng.standard_normal((1_000_000, dims), dtype=np.float32))
    print(f"{dims} weights a code: error {error:.4f}, step {step:.5f}\n{sorted(entries.astype(int).tolist())}")


if __name__ == "__main__":
    for dims in (4, 2):
        design(dims, np.random.default_rng(0))
