"""Random weights in the bundle's formats, for the self-test, the tests and the benchmarks."""

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from rapidmoe.moe.recipes import RecipeName
from rapidmoe.weights.blocks import IQ1_M, Q2_K, BlockExperts, Blocks, row_bytes
from rapidmoe.weights.codes import CodedExperts
from rapidmoe.weights.files import StoredExperts
from rapidmoe.weights.planes import Kinds, vector_bytes

Shape = tuple[int, int, int]  # experts, width, hidden

# A likely size for each type's fp16 scales, and the 16-bit words of a block that they are.
_SCALES = {
    IQ1_M: (5e-3, slice(24, 28)),
    Q2_K: (1e-3, slice(40, 42)),
    Kind.Q4_K: (1e-4, slice(0, 2)),
    Kind.Q5_K: (5e-5, slice(0, 2)),
    Kind.Q6_K: (2e-5, slice(104, 105)),
    Kind.Q8_0: (4e-4, slice(0, 1)),
}
# These types store unsigned levels and subtract a minimum, which is set so that the weights average zero, as trained
# ones do. Otherwise every output would follow the sum of the inputs, and rounding would swamp a row with a small sum.
_MEAN_LEVELS = {Q2_K: 1.5, Kind.Q4_K: 7.5, Kind.Q5_K: 15.5}


def _bytes(random: np.random.Generator, *shape: int) -> NDArray[np.uint8]:
    return random.integers(0, 256, shape, np.uint8)


def matrix(random: np.random.Generator, outputs: int, inputs: int) -> NDArray[np.uint8]:
    """Q8_0 blocks whose product keeps the size of its input."""
    blocks = _bytes(random, outputs, inputs // 32, 34)
    blocks.view(np.float16)[..., 0] = random.uniform(0.5, 1.5, blocks.shape[:2]) / (74 * inputs**0.5)
    return blocks.reshape(outputs, -1)


def codebook(random: np.random.Generator, dims: int) -> NDArray[np.int8]:
    return (2 * random.integers(32, size=(16, dims)) - 31).astype(np.int8)


def coded_experts(random: np.random.Generator, shape: Shape, book: NDArray[np.int8], size: float = 1.0) -> CodedExperts:
    """Vectors of about this `size`. Any bytes are valid codes."""
    (experts, width, hidden), length = shape, vector_bytes(book.shape[1], shape[2])
    unit = size / np.sqrt(hidden * np.square(book, dtype=np.float32).mean())
    scales = (random.uniform(0.5, 1.5, (3, experts, width)) * unit).astype(np.float32)
    gate_up, down = _bytes(random, experts, width, 2, length), _bytes(random, experts, width, length)
    return CodedExperts(book, gate_up, np.stack(list(scales[:2]), -1), down, scales[2])


def block_experts(random: np.random.Generator, shape: Shape, kinds: Kinds, size: float = 1.0) -> BlockExperts:
    """Any bytes are valid, apart from the fp16 scales."""
    experts, width, hidden = shape

    def matrices(kind: Kind, rows: int, columns: int) -> Blocks:
        data = _bytes(random, experts * rows * row_bytes(kind, columns)).reshape(-1, GGML_QUANT_SIZES[kind][1])
        words, (scale, place) = data.view(np.uint16), _SCALES[kind]
        scale *= size
        scales = random.uniform(0.5, 1.5, (len(data), 2)) * [scale, _MEAN_LEVELS.get(kind, 0) * scale]
        halves = scales.astype(np.float16).view(np.uint16)
        if kind == IQ1_M:
            words[:, place] = words[:, place] & 0xFFF | halves[:, :1] >> np.arange(0, 16, 4, dtype=np.uint16) << 12
        else:
            words[:, place] = halves[:, : place.stop - place.start]
        return Blocks(kind, data.reshape(experts, rows, -1))

    gate, up = (matrices(kind, width, hidden) for kind in kinds[:2])
    return BlockExperts(gate, up, matrices(kinds[2], hidden, width))


def split_experts(random: np.random.Generator, shape: Shape, recipe: RecipeName) -> tuple[StoredExperts, StoredExperts]:
    """A layer's bases and residuals."""
    if recipe == "paper":
        return block_experts(random, shape, (IQ1_M, IQ1_M, IQ1_M)), block_experts(
            random, shape, (Q2_K, Q2_K, Kind.Q4_K)
        )
    return coded_experts(random, shape, codebook(random, 4)), coded_experts(random, shape, codebook(random, 2), 0.35)
