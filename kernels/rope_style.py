"""Defines which elements of a head RoPE rotates, and by which position. Importing this does not load torch."""

from typing import NamedTuple


class RopeStyle(NamedTuple):
    """Says how `DenseOps.rope` applies its n frequencies.

    Attributes:
        trailing_neighbours: It rotates the last 2 n elements of a head, and pairs element 2i of those with 2i + 1.
            Otherwise it rotates the first 2 n, and pairs element i with i + n.
        lag: It rotates a row as if that stood this many positions earlier. A pooled entry is computed at its group's
            last token, and takes the position of the first.
    """

    trailing_neighbours: bool = False
    lag: int = 0


LEADING_HALVES = RopeStyle()
