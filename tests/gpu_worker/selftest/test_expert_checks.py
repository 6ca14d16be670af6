"""The self-test must not take rounding for a fault. The `cpu` device rounds as a sound GPU does."""

import pytest

from rapidmoe.gpu_worker.selftest.check import worst_error
from rapidmoe.gpu_worker.selftest.suite import KernelChecks
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.quant_types import QUANT_TYPES

from support import tiny
from support.kernels import make_host
from support.synthetic import config_of


@pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
def test_whatever_the_operands_rounding_stays_within_the_tolerance_of_a_hand_off(reference, kind):
    checks = KernelChecks(ModelSpec(config_of(tiny.CONFIG), "exact", ((kind, kind, kind),)))
    reference.cpu.add_layer(0, (), reference.experts.load_base(checks.experts.bases))
    host = make_host(1)
    refiner = Refiner(host.stream)
    refiner.add_layer(0, (), host.hold_experts(checks.experts.bases))
    device = CpuDevice(host, private_mailbox(checks.experts.mailbox_shape), refiner)
    for _ in range(20):
        check = checks.experts.hand_off(rows=11)
        assert 0 < worst_error(check.results(device), check.results(reference)) < check.tolerance
