"""An activation with a limit, on the GPU and in the refiner behind it."""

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


def test_the_kernels_clamp_gate_and_up_and_keep_a_nan(device):
    clamping.check_kernels(device)
    clamping.check_nan_survives(device)


@pytest.mark.parametrize("recipe", ["neuron", "paper", "exact"])
def test_hits_misses_and_refined_neurons_are_all_clamped(gpu, recipe):
    host, mailbox = make_host(1), private_mailbox(clamping.MAILBOX)
    bases, residuals = (each and host.hold_experts(each) for each in clamping.experts_of(recipe))
    refiner = Refiner(host.stream)
    refiner.add_layer(0, residuals, bases, activation=clamping.CLAMPED, **clamping.scoring_of(recipe))
    with serving(refiner, mailbox), closing(Handoff(gpu, mailbox, eager=False)) as handoff:
        clamping.check_layer(CudaDevice(gpu, handoff), recipe)
