"""Makes random weights in every format that the kernels read, for the self-test, the tests and the benchmarks."""

from typing import assert_never

import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from rapidmoe.weights.blocks import Q8_0, BlockExperts, QuantMatrix
from rapidmoe.weights.codes import CodedExperts
from rapidmoe.weights.planes import Kinds, vector_bytes
from rapidmoe.weights.quant_types import QUANT_TYPES, QuantType, ScaleEncoding

Shape = tuple[int, int, int]  # These are the number of experts, their width and the hidden size.

_TYPICAL_WEIGHT = 0.03  # This is about the root mean square of random weights at a type's `typical_scale`.


def matrix(random: np.random.Generator, outputs: int, inputs: int, kind: Kind = Q8_0) -> QuantMatrix:
    """Returns a random matrix, [outputs, inputs], scaled so that its outputs are about as large as its inputs."""
    return _random_matrices(random, kind, (outputs, inputs), size=1 / (_TYPICAL_WEIGHT * inputs**0.5))


def block_experts(random: np.random.Generator, shape: Shape, kinds: Kinds, size: float = 1.0) -> BlockExperts:
    """Returns experts whose weights are `size` times as large as a trained model's."""
    experts, width, hidden = shape
    gate_kind, up_kind, down_kind = kinds
    return BlockExperts(
        gate=_random_matrices(random, gate_kind, (experts, width, hidden), size),
        up=_random_matrices(random, up_kind, (experts, width, hidden), size),
        down=_random_matrices(random, down_kind, (experts, hidden, width), size),
    )


def codebook(random: np.random.Generator, dims: int) -> NDArray[np.int8]:
    """Returns 16 entries of `dims` odd integers from -31 to 31."""
    return (2 * random.integers(32, size=(16, dims)) - 31).astype(np.int8)


def coded_experts(random: np.random.Generator, shape: Shape, book: NDArray[np.int8], size: float = 1.0) -> CodedExperts:
    """Returns experts, coded with the codebook `book`, whose vectors have a norm of about `size`.

    Any bytes are valid codes, so those are simply random.
    """
    experts, width, hidden = shape
    code_bytes = vector_bytes(book.shape[1], hidden)
    mean_scale = size / np.sqrt(hidden * np.square(book, dtype=np.float32).mean())
    scales = (random.uniform(0.5, 1.5, (3, experts, width)) * mean_scale).astype(np.float32)
    gate_scales, up_scales, down_scales = scales
    return CodedExperts(
        codebook=book,
        gate_up=_random_bytes(random, experts, width, 2, code_bytes),
        gate_up_scales=np.stack([gate_scales, up_scales], axis=-1),
        down=_random_bytes(random, experts, width, code_bytes),
        down_scales=down_scales,
    )


def _random_bytes(random: np.random.Generator, *shape: int) -> NDArray[np.uint8]:
    return random.integers(0, 256, shape, np.uint8)


def _random_matrices(random: np.random.Generator, kind: Kind, shape: tuple[int, ...], size: float) -> QuantMatrix:
    """Returns random matrices, [..., rows, columns], whose weights are `size` times as large as a trained model's.

    Any bytes make a valid block, apart from the scales, which must be finite.
    """
    quant_type = QUANT_TYPES[kind]
    columns = shape[-1]
    data = _random_bytes(random, *shape[:-1], quant_type.row_bytes(columns))
    blocks = data.reshape(-1, quant_type.block_bytes)

    # The minimum is set so that the weights average zero, as trained ones do. Otherwise every output would follow the
    # sum of the inputs, and rounding would swamp a row with a small sum.
    mean_scale = quant_type.typical_scale * size
    scales_and_minimums = random.uniform(0.5, 1.5, (len(blocks), 2)) * [mean_scale, quant_type.mean_level * mean_scale]
    _write_scales(quant_type, blocks, scales_and_minimums.astype(np.float16))
    return QuantMatrix(kind=kind, data=data, columns=columns)


def _write_scales(quant_type: QuantType, blocks: NDArray[np.uint8], scales_and_minimums: NDArray[np.float16]) -> None:
    """Stores each block's scale, ggml's d, and its dmin if the type has one.

    `blocks` is [blocks, bytes of a block] and is changed in place. `scales_and_minimums` is [blocks, 2].
    """
    fields = blocks[:, quant_type.scale_offset :].view(np.uint16)
    scale_bits, minimum_bits = scales_and_minimums.view(np.uint16).T
    match quant_type.scale_encoding:
        case ScaleEncoding.HALF:
            fields[:, 0] = scale_bits
        case ScaleEncoding.HALF_AND_MINIMUM:
            fields[:, 0] = scale_bits
            fields[:, 1] = minimum_bits
        case ScaleEncoding.TOP_NIBBLES:
            for nibble in range(4):
                fields[:, nibble] = (fields[:, nibble] & 0x0FFF) | (scale_bits >> 4 * nibble << 12)
        case unknown:
            assert_never(unknown)
