"""Coded vectors that end in a tail, on the `cpu` device and in the converter."""

import numpy as np
import pytest
import torch

from rapidmoe.convert.codebooks import BASE, FIRST_STAGE, SECOND_STAGE
from rapidmoe.convert.quantize import error_feedback, quantize
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights import synthetic
from rapidmoe.weights.codes import decode

from support import tails
from support.kernels import EXPERTS, TOP_K, batch_with, error, make_device, make_host, random_routing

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


@pytest.mark.parametrize("rows", [1, 3, 39])
def test_the_refiner_reads_strips_of_every_length_and_then_a_tail(isa, rows):
    width, hidden = 150, 15 * 128 + 64
    random = np.random.default_rng(0)
    books = FIRST_STAGE, SECOND_STAGE
    stages = [synthetic.coded_experts(random, (EXPERTS, width, hidden), book.entries) for book in books]
    reference = ReferenceDevice()
    reference.cpu.add_layer(0, list(map(reference.experts.load_base, stages)))
    x = torch.randn(rows, hidden).sign() * 127 / 64  # It survives rounding to int8.
    routing = random_routing(rows)
    gate, up = torch.randn(2, rows, TOP_K, width)
    scores = torch.randn(rows, TOP_K, 3, width).square()

    def refined_by(device):
        batch = batch_with(torch.full((rows,), 0.3))
        activations = torch.zeros_like(gate)
        refinement = device.cpu.submit_refinement(0, x, routing, gate, up, scores, batch.thresholds[0], batch, 2, 1.05)
        return refinement.join(activations), activations

    output, activations = refined_by(make_device(*stages, shape=MailboxShape(rows, TOP_K, width, hidden)))
    expected_output, expected_activations = refined_by(reference)
    assert error(activations, expected_activations) < 1e-5
    assert tails.error_by_part(output, expected_output) < 0.04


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
