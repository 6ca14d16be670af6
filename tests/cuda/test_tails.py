"""Coded vectors that end in a tail, on the GPU."""

import pytest

from rapidmoe.convert.codebooks import BASE, FIRST_STAGE, SECOND_STAGE

from support import tails

pytestmark = pytest.mark.cuda

SIZES = [320, *(pytest.param(hidden, marks=pytest.mark.sweep) for hidden in (64, 384, 448))]


@pytest.mark.parametrize("book", [FIRST_STAGE, SECOND_STAGE], ids=["first stage", "second stage"])
def test_the_residuals_products_for_many_rows_match_their_reference(device, book):
    """The bases' products for a few rows are in every layer that test_activation.py runs."""
    tails.check_products(device, book, hidden=320, rows=9)


@pytest.mark.sweep
@pytest.mark.parametrize("book", [BASE, FIRST_STAGE, SECOND_STAGE], ids=["base", "first stage", "second stage"])
@pytest.mark.parametrize("hidden", [64, 320, 384, 448])
@pytest.mark.parametrize("rows", [1, 9])
def test_all_products_match_their_reference(device, book, hidden, rows):
    tails.check_products(device, book, hidden, rows)


@pytest.mark.parametrize("hidden", SIZES)
def test_the_rotation_spreads_an_element_of_the_tail_over_64_and_can_be_undone(device, hidden):
    tails.check_rotation(device, hidden)
