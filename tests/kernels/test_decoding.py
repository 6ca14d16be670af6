"""Every instruction set decodes every type to the very floats that ggml does.

A product with a one-hot input is one weight. The hot value is 127, which rounds to int8 with a scale of exactly 1, so
the product must be the float nearest to 127 times ggml's weight.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import QuantMatrix
from rapidmoe.weights.kinds import FLOAT_KINDS, Kind
from rapidmoe.weights.quant_types import QUANT_TYPES, ScaleEncoding

from support.ggufs import decoded
from support.kernels import make_device

HOT = 127
KINDS_WITH_MINIMUM = [kind for kind, row in QUANT_TYPES.items() if row.scale_encoding == ScaleEncoding.HALF_AND_MINIMUM]
# These are both zeros, the smallest and the largest subnormal, the smallest normal, and the largest of each sign.
EDGE_HALVES = [0x0000, 0x8000, 0x0001, 0x8001, 0x03FF, 0x0400, 0x7BFF, 0xFBFF]


def finite_halves(random, count):
    """Returns the bits of fp16 values of every sign and exponent, beginning with the edge cases."""
    bits = random.integers(0, 0x7C00, count) | random.integers(0, 2, count) << 15
    bits[: len(EDGE_HALVES)] = EDGE_HALVES
    return bits.astype(np.uint16)


def any_finite_blocks(kind, rows):
    """Returns a matrix that is one block wide. Its bytes are random, except that its fp16 scales are finite."""
    random, quant_type = np.random.default_rng(0), QUANT_TYPES[kind]
    data = random.integers(0, 256, (rows, quant_type.block_bytes), np.uint8)
    field = data[:, quant_type.scale_offset :]
    match quant_type.scale_encoding:
        case ScaleEncoding.HALF:
            field.view(np.uint16)[:, 0] = finite_halves(random, rows)
        case ScaleEncoding.HALF_AND_MINIMUM:
            field.view(np.uint16)[:, 0] = finite_halves(random, rows)
            field.view(np.uint16)[:, 1] = random.permutation(finite_halves(random, rows))
        case ScaleEncoding.TOP_NIBBLES:
            nibbles = finite_halves(random, rows)[:, None] >> np.array([0, 4, 8, 12], np.uint16) << 12
            field.view(np.uint16)[:] = field.view(np.uint16) & 0x0FFF | nibbles
        case ScaleEncoding.E8M0 | ScaleEncoding.FOUR_E4M3:
            field[:, 0] = np.arange(rows) % 256
        case ScaleEncoding.NONE if kind == Kind.F16:
            data.view(np.uint16).ravel()[:] = finite_halves(random, data.size // 2)
        case ScaleEncoding.NONE:
            data.view(np.uint16)[:] &= 0xFF7F  # No exponent is all ones.
    # A row's scale is a power of two here, as any other would round ggml's weight and our product at different points.
    row_scales = np.ldexp(np.float32(1), random.integers(-9, 9, rows)) if quant_type.has_row_scales else None
    return QuantMatrix(kind=kind, data=data, columns=quant_type.block_weights, row_scales=row_scales)


def one_hot_products(matrix, together):
    """Returns the products [rows, columns] with every one-hot input. One input and several take different kernels."""
    dense, inputs = make_device(threads=1).dense, HOT * torch.eye(matrix.columns)
    loaded = dense.load_matrix(matrix)
    return torch.cat([dense.linear(x, loaded) for x in inputs.split(len(inputs) if together else 1)]).numpy().T


def assert_decodes_exactly(matrix):
    with np.errstate(over="ignore"):  # The largest exponents of MXFP4 and of floats give infinities on both sides.
        expected = np.float32(HOT) * decoded(matrix)
    for together in (False, True):
        np.testing.assert_array_equal(one_hot_products(matrix, together), expected)


def rows_for(kind):
    """Returns enough rows to show every byte that is a scale, and every small field in each of its places."""
    return 96 if QUANT_TYPES[kind].block_weights == 256 else 256


@pytest.mark.parametrize("kind", [kind for kind in QUANT_TYPES if kind not in KINDS_WITH_MINIMUM], ids=lambda k: k.name)
def test_a_type_without_a_minimum_gives_ggmls_very_weights(isa, kind):
    assert_decodes_exactly(any_finite_blocks(kind, rows_for(kind)))


@pytest.mark.parametrize("kind", KINDS_WITH_MINIMUM, ids=lambda kind: kind.name)
def test_a_type_with_a_minimum_gives_ggmls_very_terms(isa, kind):
    """With either term at zero the other must be exact, and with both the sum may be rounded at another point."""
    matrix = any_finite_blocks(kind, rows_for(kind))
    terms = []
    for zeroed in range(2):
        term = replace(matrix, data=matrix.data.copy())
        term.data[:, QUANT_TYPES[kind].scale_offset :].view(np.uint16)[:, zeroed] = 0
        assert_decodes_exactly(term)
        terms.append(HOT * decoded(term).astype(np.float64))
    ulp = np.spacing(np.abs(terms).max(axis=0).astype(np.float32))
    for together in (False, True):
        assert (np.abs(one_hot_products(matrix, together) - sum(terms)) <= 2 * ulp).all()


def every_code(kind):
    """Returns blocks of a grid type in which every point and every pattern of signs occurs, as ggml lays them out."""
    points = len(QUANT_TYPES[kind].lookup_table)
    codes_per_block = 64 if kind in (Kind.IQ3_XXS, Kind.IQ3_S) else 32
    matrix = any_finite_blocks(kind, rows=max(points // codes_per_block, 8) + len(EDGE_HALVES))[len(EDGE_HALVES) :]
    rows, data = matrix.rows, matrix.data
    index = (np.random.default_rng(0).permutation(rows * codes_per_block) % points).reshape(rows, codes_per_block)
    signs = np.random.default_rng(1).permutation(rows * 32).reshape(rows, 32) % 256

    def put(field, dtype, values, width):
        """Packs `values` into the low bits of each item of a field, and keeps the bits above them."""
        items = field.view(dtype)
        values = values.reshape(*items.shape, -1) % (1 << width)
        used_bits = width * values.shape[-1]
        items[:] = items.astype(np.int64) >> used_bits << used_bits | (values << np.arange(0, used_bits, width)).sum(-1)

    match kind:
        case Kind.IQ1_S:
            put(data[:, 2:34], np.uint8, index, 8)
            put(data[:, 34:], np.uint16, index >> 8, 3)
        case Kind.IQ1_M:
            put(data[:, :32], np.uint8, index, 8)
            put(data[:, 32:48], np.uint8, index >> 8 | signs % 2 << 3, 4)
        case Kind.IQ2_XXS:
            put(data[:, 2:].view(np.uint32)[:, ::2], np.uint32, index, 8)
            put(data[:, 2:].view(np.uint32)[:, 1::2], np.uint32, signs, 7)
        case Kind.IQ2_XS:
            put(data[:, 2:66], np.uint16, index | signs << 9, 16)
        case Kind.IQ2_S:
            put(data[:, 2:34], np.uint8, index, 8)
            put(data[:, 34:66], np.uint8, signs, 8)
            put(data[:, 66:74], np.uint8, index >> 8, 2)
        case Kind.IQ3_XXS:
            put(data[:, 2:66], np.uint8, index, 8)
            put(data[:, 66:], np.uint32, signs, 7)
        case Kind.IQ3_S:
            put(data[:, 2:66], np.uint8, index, 8)
            put(data[:, 66:74], np.uint8, index >> 8, 1)
            put(data[:, 74:106], np.uint8, signs, 8)
    return matrix


@pytest.mark.parametrize("kind", [kind for kind, row in QUANT_TYPES.items() if row.has_grid], ids=lambda k: k.name)
def test_every_point_of_a_grid_and_every_pattern_of_signs_is_ggmls(isa, kind):
    assert_decodes_exactly(every_code(kind))


@pytest.mark.parametrize("kind", [kind for kind in QUANT_TYPES if kind not in FLOAT_KINDS], ids=lambda k: k.name)
def test_the_largest_levels_and_inputs_overflow_no_sum(isa, kind):
    """A block of one repeated byte has alike levels throughout, so some byte gives the largest sum that there is.

    In a grid type it only comes near that, since the byte chooses the signs as well as the point.
    """
    quant_type, dense = QUANT_TYPES[kind], make_device().dense
    matrix = synthetic.matrix(np.random.default_rng(0), 256, quant_type.block_weights, kind)
    is_scale = np.zeros(quant_type.block_bytes, bool)
    scale_bytes = {ScaleEncoding.E8M0: 1, ScaleEncoding.HALF: 2, ScaleEncoding.TOP_NIBBLES: 8}
    is_scale[quant_type.scale_offset :][: scale_bytes.get(quant_type.scale_encoding, 4)] = True
    matrix.data[:, ~is_scale] = np.arange(256)[:, None]
    x = HOT * torch.tensor([[1.0], [-1.0]]).expand(2, matrix.columns).contiguous()

    weights, loaded = decoded(matrix).astype(np.float64), dense.load_matrix(matrix)
    tolerance = 1e-5 * HOT * np.abs(weights).sum(axis=1).max()
    for inputs in (x, x[:1]):
        np.testing.assert_allclose(dense.linear(inputs, loaded), inputs.numpy() @ weights.T, rtol=0, atol=tolerance)
