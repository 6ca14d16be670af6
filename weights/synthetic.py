"""Makes random weights in every format that the kernels read, for the self-test, the tests and the benchmarks."""

from typing import assert_never

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.blocks import Q8_0, BlockExperts, QuantMatrix
from rapidmoe.weights.codes import CodedExperts
from rapidmoe.weights.kinds import FLOAT_KINDS, Kind
from rapidmoe.weights.planes import Code, Kinds
from rapidmoe.weights.quant_types import QUANT_TYPES, QuantType, ScaleEncoding

Shape = tuple[int, int, int]  # These are the number of experts, their width and the hidden size.

_TYPICAL_WEIGHT = 0.03  # This is about the root mean square of random weights at a type's `typical_scale`.
# The levels of these types do not average zero, so their scales take either sign, as ggml's quantizers give them.
_LOPSIDED_KINDS = (Kind.Q2_0, Kind.Q4_0, Kind.Q5_0, Kind.IQ4_NL)
_E8M0_BIAS = 127
_E4M3_HALF = 0x30  # This byte stands for 0.5.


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


def codebook(random: np.random.Generator, code: Code) -> NDArray[np.int8]:
    """Returns a codebook of odd integers from -31 to 31."""
    return (2 * random.integers(32, size=code) - 31).astype(np.int8)


def coded_experts(random: np.random.Generator, shape: Shape, book: NDArray[np.int8], size: float = 1.0) -> CodedExperts:
    """Returns experts, coded with the codebook `book`, whose vectors have a norm of about `size`.

    Any bytes are valid codes, so those are simply random.
    """
    experts, width, hidden = shape
    code_bytes = Code(*book.shape).vector_bytes(hidden)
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
    mean_scale = quant_type.typical_scale * size
    if kind in FLOAT_KINDS:
        padded_shape = (*shape[:-1], quant_type.row_blocks(columns) * quant_type.block_weights)
        weights = random.standard_normal(padded_shape, np.float32) * np.float32(mean_scale)
        data = gguf.quantize(weights, gguf.GGMLQuantizationType(kind)).view(np.uint8)
        return QuantMatrix(kind=kind, data=data, columns=columns)

    data = _random_bytes(random, *shape[:-1], quant_type.row_bytes(columns))
    _write_scales(random, quant_type, data.reshape(-1, quant_type.block_bytes), mean_scale)
    row_scales = None
    if quant_type.has_row_scales:
        row_scales = (random.uniform(0.5, 1.5, shape[:-1]) * mean_scale).astype(np.float32)
    return QuantMatrix(kind=kind, data=data, columns=columns, row_scales=row_scales)


def _write_scales(
    random: np.random.Generator, quant_type: QuantType, blocks: NDArray[np.uint8], mean_scale: float
) -> None:
    """Gives each of `blocks`, [blocks, bytes of a block], a random scale, and a minimum if the type has one."""
    # The minimum is set so that the weights average zero, as trained ones do. Otherwise every output would follow the
    # sum of the inputs, and rounding would swamp a row with a small sum.
    means = [mean_scale, quant_type.minimum_per_scale * mean_scale]
    scales, minimums = (random.uniform(0.5, 1.5, (len(blocks), 2)) * means).T
    field = blocks[:, quant_type.scale_offset :]
    match quant_type.scale_encoding:
        case ScaleEncoding.HALF:
            if quant_type.kind in _LOPSIDED_KINDS:
                scales *= random.choice([-1, 1], len(blocks))
            field.view(np.float16)[:, 0] = scales
        case ScaleEncoding.HALF_AND_MINIMUM:
            field.view(np.float16)[:, 0] = scales
            field.view(np.float16)[:, 1] = minimums
        case ScaleEncoding.TOP_NIBBLES:
            scale_bits = scales.astype(np.float16).view(np.uint16)
            halves = field.view(np.uint16)
            for nibble in range(4):
                halves[:, nibble] = (halves[:, nibble] & 0x0FFF) | (scale_bits >> 4 * nibble << 12)
        case ScaleEncoding.E8M0:
            field[:, 0] = np.round(np.log2(scales)) + _E8M0_BIAS
        case ScaleEncoding.FOUR_E4M3:
            field[:, :4] = _E4M3_HALF + field[:, :4] % 16  # These run from 0.5 to 2, and the row's scale does the rest.
        case ScaleEncoding.NONE:
            raise ValueError("floats have no scales")
        case unknown:
            assert_never(unknown)
