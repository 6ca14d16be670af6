import pytest
import torch

from rapidmoe.convert.products import in_integers, product

from support.kernels import error, make_host


@pytest.mark.parametrize("rows", [0, 3, 700])
def test_a_product_is_as_exact_as_float32_allows_whatever_the_strides(rows):
    x, matrix = torch.randn(rows, 1000)[:, 100:613], torch.randn(513, 301).T
    torch.testing.assert_close(product(x, matrix), (x.double() @ matrix.double().T).float(), atol=2e-4, rtol=0)


def test_a_product_in_integers_is_off_by_about_4_percent_whatever_its_shape():
    for outputs, inputs in ((64, 256), (7, 45)):
        matrix, x = torch.randn(outputs, inputs) / 50, torch.randn(30, 2 * inputs)[:, :inputs]
        assert 0.01 < error(in_integers(make_host().stream, matrix)(x)[None], (x @ matrix.T)[None]) < 0.06
