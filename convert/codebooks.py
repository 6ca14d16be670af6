"""Holds the codebooks that new bundles get. `benchmarks/design_codebooks.py` finds them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.planes import Code


@dataclass(frozen=True)
class Codebook:
    """Holds the vectors that a code can stand for. A code picks an entry, and flips an even number of its signs."""

    entries: NDArray[np.int8]  # The shape is [entries, dims].
    step: float  # For weights of unit variance, the entries are multiplied by this scale.
    error: float  # The quantization error then has this variance.

    @property
    def code(self) -> Code:
        return Code(*self.entries.shape)


# fmt: off
BASE = Codebook(np.array([
    [-29, 11, -11, -3], [-21, -5, 21, 13], [-17, 3, 7, 7], [-9, 5, 11, -31],
    [-7, -23, -7, -21], [-7, 7, -31, -9], [-7, 7, 3, 17], [-5, -5, 5, 5],
    [-5, 5, 15, -15], [3, -17, -7, -7], [7, -21, -23, 7], [9, 7, 17, -3],
    [13, -15, -17, -21], [13, 29, -9, 5], [15, -15, -5, 7], [25, -11, -1, 19],
], np.int8), step=0.07638, error=0.1364)

FIRST_STAGE = Codebook(np.array([
    [-29, -15], [-27, 5], [-19, 29], [-17, -5], [-17, 15], [-9, 11], [-7, -29], [-5, 5],
    [-1, 11], [3, 3], [5, -19], [5, 17], [9, 1], [9, 9], [15, -5], [15, 15],
], np.int8), step=0.08803, error=0.0646)

SECOND_STAGE = Codebook(np.array([
    [-29, 3], [-3, 1], [1, -23], [1, 7], [5, -7], [5, 3], [9, -1], [9, 9],
], np.int8), step=0.16755, error=0.1601)
# fmt: on
