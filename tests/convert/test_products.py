import pytest
import torch

from rapidmoe.convert.products import product


@pytest.mark.parametrize("rows", [0, 3, 700])
def test_a_product_is_as_exact_as_float32_allows_whatever_the_strides(rows):
    x, matrix = torch.randn(rows, 1000)[:, 100:613], torch.randn(513, 301).T
    torch.testing.assert_close(product(x, matrix), (x.double() @ matrix.double().T).float(), atol=2e-4, rtol=0)
