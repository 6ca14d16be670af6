"""Checks hidden sizes that are not multiples of 256. The `cpu` and `cuda` tests share these checks."""

import numpy as np
import torch

from rapidmoe.gpu_worker.selftest.check import KernelCheck
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.weights import synthetic

from support.kernels import EXPERTS, TOP_K, error, random_routing

WIDTH = 21


def error_by_part(found, expected):
    """Of the worst 64 columns of any row, so that a wrong tail cannot hide among the whole tiles."""
    return error(found.reshape(-1, 64), expected.reshape(-1, 64))


def _both(device, run, *operands):
    return (KernelCheck("", 0, run, operands).results(each) for each in (device, ReferenceDevice()))


def check_products(device, book, hidden, rows):
    """The inputs survive rounding to int8 and to bf16, so gate and up must be exact."""

    def run(device, x, activations, routing):
        base = device.experts.load_base(experts)
        return *device.experts.base_gate_up(x, routing, base), device.experts.base_down(activations, routing, base)

    experts = synthetic.coded_experts(np.random.default_rng(0), (EXPERTS, WIDTH, hidden), book.entries)
    x = torch.randn(rows, hidden).sign() * 127 / 64
    found, expected = _both(device, run, x, torch.randn(rows, TOP_K, WIDTH), random_routing(rows))
    assert error(torch.cat(found[:2]), torch.cat(expected[:2])) < 1e-5
    assert error_by_part(found[2], expected[2]) < 0.02


def check_rotation(device, hidden):
    def run(device, x, signs):
        rotated = device.experts.rotate(x, signs)
        return rotated, device.experts.rotate(rotated, signs, inverse=True)

    x = torch.randn(2, hidden)
    x[1] = torch.arange(hidden) == hidden - 1
    (rotated, restored), (expected, _) = _both(device, run, x, torch.randn(hidden).sign())
    torch.testing.assert_close(rotated, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(restored, x, atol=1e-5, rtol=0)
    assert rotated[1].abs().tolist() == [0] * (hidden - 64) + [1 / 8] * 64
