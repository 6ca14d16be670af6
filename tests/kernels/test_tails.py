"""Coded vectors that end in a tail, on the `cpu` device and in the converter."""

import numpy as np
import pytest
import torch

from rapidmoe.convert.codebooks import BASE, FIRST_STAGE, SECOND_STAGE
from rapidmoe.convert.quantize import error_feedback, quantize
from rapidmoe.weights.codes import decode

from support import tails
from support.kernels import make_device, make_host

each_book = pytest.mark.parametrize(
    "book", [BASE, FIRST_STAGE, SECOND_STAGE], ids=["base", "first stage", "second stage"]
)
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
    feedback = error_feedback(mixing @ mixing.T + torch.eye(hidden), book)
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


def test_in_the_second_stage_a_nibbles_top_bit_negates_its_entry_in_a_tile_and_in_an_octet():
    book = SECOND_STAGE.entries
    weights = decode(book, np.full(32 + 16, 0xA5, np.uint8))
    assert weights[[0, 64, 32, 96]].tolist() == [*book[5], *-book[2]]
    assert weights[128:][[0, 8, 1, 9]].tolist() == [*book[5], *-book[2]]


@each_book
def test_a_vectors_size_tells_its_length(book):
    lengths = range(64, 8192, 64)
    assert [book.code.vector_weights(book.code.vector_bytes(hidden)) for hidden in lengths] == list(lengths)
