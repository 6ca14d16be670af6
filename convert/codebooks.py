"""The codebooks that new bundles get, as `benchmarks/design_codebooks.py` finds them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Codebook:
    entries: NDArray[np.int8]  # [16, dims]; each also stands for its even sign flips
    step: float  # the best scale for weights of unit variance

    @property
    def dims(self) -> int:
        return int(self.entries.shape[1])


# fmt: off
BASE = Codebook(np.array([
    [-21, -21, -7, 7], [-9, 5, 29, 9], [-9, 27, -7, 9], [-7, 21, 21, 7],
    [-5, -7, -17, -5], [-5, -3, 5, 5], [-5, 15, 5, 5], [5, -7, 5, -17],
    [5, 11, -21, -21], [7, -21, -7, -21], [11, 5, -9, 29], [11, 5, 11, -11],
    [17, 7, 5, 5], [21, -11, 21, -5], [21, 11, -7, -19], [29, 5, 9, -9],
], np.int8), step=0.07400)

RESIDUAL = Codebook(np.array([
    [-19, 1], [-17, -9], [-11, -31], [-9, -19], [-9, -1], [-9, 9], [-9, 19], [-3, 29],
    [-1, 5], [-1, 15], [7, 9], [19, -13], [21, -27], [25, 21], [31, -11], [31, 5],
], np.int8), step=0.07082)
# fmt: on
