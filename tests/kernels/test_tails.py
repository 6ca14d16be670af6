"""Coded vectors that end in a tail, on the `cpu` device and in the converter."""

import numpy as np
import pytest
import torch

from rapidmoe.convert.codebooks import BASE, RESIDUAL
from rapidmoe.convert.quantize import feedback_matrix, quantize
from rapidmoe.weights.codes import decode
from rapidmoe.weights.planes import vector_bytes, vector_weights

from support import tails
from support.kernels import make_device, make_host

each_book = pytest.mark.parametrize("book", [BASE, RESIDUAL], ids=["base", "residual"])
each_size = pytest.mark.parametrize(
    "hidden", [320, 448, *(pytest.param(hidden, marks=pytest.mark.sweep) for hidden in (64, 384, 2880))]
)


@each_book
@each_size
def test_products_match_their_reference_for_one_row_a_few_and_many(isa, book, hidden):
    device = make_device()
    for rows in (1, 3, 11, 1):  # The last finds the sums as the others have left them.
        tails.check_products(device, book, hidden, rows)


@each_size
def test_the_rotation_spreads_an_element_of_the_tail_over_64_and_can_be_undone(isa, hidden):
    tails.check_rotation(make_device(), hidden)


@each_book
@pytest.mark.parametrize("hidden", [64, 320, 448])
def test_the_converter_codes_a_tail_as_well_as_a_tile_and_feeds_errors_into_it(book, hidden):
    vectors, mixing = torch.randn(200, hidden), torch.randn(hidden, hidden // 4)
    feedback = feedback_matrix(mixing @ mixing.T + torch.eye(hidden), book)
    plain, fed = (quantize(make_host(1).stream, vectors, book, each) for each in (None, feedback))
    for coded in (plain, fed):
        decoded = torch.from_numpy(decode(book.entries, coded.codes.numpy())) * coded.scales[:, None]
        assert torch.equal(decoded, coded.values)
    errors = (vectors - plain.values).square()
    assert float(errors[:, -64:].mean()) == pytest.approx(float(errors.mean()), rel=0.1)
    assert errors.mean() < 1.6 * book.error
    assert ((vectors - fed.values) @ mixing).norm() < 0.8 * ((vectors - plain.values) @ mixing).norm()


def test_an_octet_has_the_documented_layout():
    entries, flips = [1, 2, 3, 4, 5, 6, 7, 15], [0, 1, 2, 3, 4, 5, 6, 7]
    octet = np.array([0x21, 0x43, 0x65, 0xF7, 0x10, 0x32, 0x54, 0x76], np.uint8)
    weights = decode(BASE.entries, np.tile(octet, 2))
    for code, (entry, stored) in enumerate(zip(entries, flips, strict=True)):
        bits = [stored & 1, stored >> 1 & 1, stored >> 2, stored.bit_count() & 1]
        assert weights[code:32:8].tolist() == (BASE.entries[entry] * (1 - 2 * np.array(bits))).tolist()


@pytest.mark.parametrize("dims", [2, 4])
def test_a_vectors_size_tells_its_length(dims):
    lengths = range(64, 8192, 64)
    assert [vector_weights(dims, vector_bytes(dims, hidden)) for hidden in lengths] == list(lengths)
