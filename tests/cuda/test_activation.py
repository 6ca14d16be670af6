"""Activations other than SwiGLU, and experts' biases, on the GPU and in the refiner behind it."""

from contextlib import closing

import pytest

from rapidmoe.cpu_worker.thread import serving
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.shm.mailbox import private_mailbox

from support import clamping
from support.kernels import make_host

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("variant", clamping.VARIANTS.values(), ids=clamping.VARIANTS)
def test_the_kernels_follow_the_activation_and_keep_a_nan(device, variant):
    clamping.check_kernels(device, variant)
    clamping.check_nan_survives(device, variant)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *(("clamped", recipe) for recipe in ("neuron", "paper", "exact")),
        ("gpt-oss", "neuron"),
        *(pytest.param("gpt-oss", recipe, marks=pytest.mark.sweep) for recipe in ("paper", "exact")),
    ],
)
def test_hits_misses_and_refined_neurons_all_follow_the_activation_and_any_biases(gpu, name, recipe):
    variant = clamping.VARIANTS[name]
    host, mailbox = make_host(1), private_mailbox(variant.mailbox)
    refiner = Refiner(host.stream)
    variant.add_layer(refiner, recipe, host.hold_experts)
    with serving(refiner, mailbox), closing(Handoff(gpu, mailbox, eager=False)) as handoff:
        clamping.check_layer(CudaDevice(gpu, handoff), variant, recipe)
