"""Activations other than SwiGLU, and experts' biases, on the `cpu` device and on the reference."""

import msgspec
import pytest
import torch

from rapidmoe.kernels.activation import Activation
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.device import Routing
from rapidmoe.shm.mailbox import private_mailbox

from support import clamping
from support.kernels import make_device, make_host

each_recipe = pytest.mark.parametrize("recipe", ["neuron", "paper", "exact"])
each_variant = pytest.mark.parametrize("variant", clamping.VARIANTS.values(), ids=clamping.VARIANTS)


@each_variant
def test_the_kernels_follow_the_activation_and_keep_a_nan(isa, variant):
    clamping.check_kernels(make_device(), variant)
    clamping.check_nan_survives(make_device(), variant)


@each_variant
def test_the_reference_follows_the_activation_and_keeps_a_nan(reference, variant):
    clamping.check_kernels(reference, variant)
    clamping.check_nan_survives(reference, variant)


@each_variant
@each_recipe
def test_hits_misses_and_refined_neurons_all_follow_the_activation_and_any_biases(isa, variant, recipe):
    host = make_host()
    refiner = Refiner(host.stream)
    variant.add_layer(refiner, recipe, host.hold_experts)
    clamping.check_layer(CpuDevice(host, private_mailbox(variant.mailbox), refiner), variant, recipe)


@each_variant
@each_recipe
def test_so_do_the_references(reference, variant, recipe):
    variant.add_layer(reference.cpu, recipe, reference.experts.load_base, as_array=torch.clone)
    clamping.check_layer(reference, variant, recipe)


def test_the_biases_of_an_expert_that_does_not_exist_are_not_read():
    experts = make_device().experts
    routing = Routing(torch.tensor([[2]], dtype=torch.int32), torch.ones(1, 1))
    with pytest.raises(IndexError, match="does not exist"):
        experts.add_gate_up_biases(*torch.ones(2, 1, 1, 8), routing, torch.ones(2, 2, 8))
    with pytest.raises(IndexError, match="does not exist"):
        experts.add_down_biases(torch.ones(1, 8), routing, torch.ones(2, 8))


def test_a_refiner_refuses_biases_that_do_not_fit_its_bases():
    host = make_host()
    bases = host.hold_experts(clamping.VARIANTS["gpt-oss"].experts("exact")[0])
    with pytest.raises(ValueError, match="biases must be"):
        Refiner(host.stream).add_layer(0, (), bases, biases=torch.ones(1, 2, clamping.WIDTH).numpy())


def test_a_limit_that_is_never_reached_changes_no_bit(isa):
    dense, (gate, up) = make_device().dense, torch.randn(2, 5, 203)
    assert torch.equal(dense.activate(gate, up, 1.1, Activation(limit=100)), dense.activate(gate, up, 1.1))


def test_a_limit_must_be_positive():
    assert msgspec.json.decode(msgspec.json.encode(Activation(limit=7)), type=Activation) == Activation(limit=7)
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(b'{"limit": 0}', type=Activation)
    with pytest.raises(ValueError, match="must be positive"):
        make_device().dense.activate(torch.ones(1, 8), torch.ones(1, 8), 1.0, Activation(limit=-1))
