"""An activation with a limit, on the `cpu` device and on the reference."""

import msgspec
import pytest
import torch

from rapidmoe.kernels.activation import Activation
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.shm.mailbox import private_mailbox

from support import clamping
from support.kernels import make_device, make_host

each_recipe = pytest.mark.parametrize("recipe", ["neuron", "paper", "exact"])


def test_the_kernels_clamp_gate_and_up_and_keep_a_nan(isa):
    clamping.check_kernels(make_device())
    clamping.check_nan_survives(make_device())


def test_the_reference_clamps_gate_and_up_and_keeps_a_nan(reference):
    clamping.check_kernels(reference)
    clamping.check_nan_survives(reference)


@each_recipe
def test_hits_misses_and_refined_neurons_are_all_clamped(isa, recipe):
    host = make_host()
    bases, residuals = (each and host.hold_experts(each) for each in clamping.experts_of(recipe))
    refiner = Refiner(host.stream)
    refiner.add_layer(0, residuals, bases, activation=clamping.CLAMPED, **clamping.scoring_of(recipe))
    clamping.check_layer(CpuDevice(host, private_mailbox(clamping.MAILBOX), refiner), recipe)


@each_recipe
def test_the_reference_clamps_hits_misses_and_refined_neurons(reference, recipe):
    bases, residuals = (each and reference.experts.load_base(each) for each in clamping.experts_of(recipe))
    reference.cpu.add_layer(0, residuals, bases, activation=clamping.CLAMPED, **clamping.scoring_of(recipe))
    clamping.check_layer(reference, recipe)


def test_a_limit_that_is_never_reached_changes_no_bit(isa):
    dense, (gate, up) = make_device().dense, torch.randn(2, 5, 203)
    assert torch.equal(dense.activate(gate, up, 1.1, Activation(limit=100)), dense.activate(gate, up, 1.1))


def test_a_limit_must_be_positive():
    assert msgspec.json.decode(msgspec.json.encode(Activation(limit=7)), type=Activation) == Activation(limit=7)
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(b'{"limit": 0}', type=Activation)
    with pytest.raises(ValueError, match="must be positive"):
        make_device().dense.activate(torch.ones(1, 8), torch.ones(1, 8), 1.0, Activation(limit=-1))
