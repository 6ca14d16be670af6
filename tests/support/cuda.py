"""The `cuda` device for tests: on the first GPU if there is one, and else on a simulated one."""

import os
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
import torch

from rapidmoe.cpu_worker.thread import serving
from rapidmoe.gpu_worker.selftest.check import KernelCheck
from rapidmoe.kernels.activation import SWIGLU
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cuda import kv_cache
from rapidmoe.kernels.cuda.attention import attend
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.shm.mailbox import private_mailbox

from support.kernels import make_host

REAL = torch.cuda.is_available()
only_simulated = pytest.mark.skipif(REAL, reason="it needs the simulation's faults or counters")
_TESTS = Path(__file__).parent.parent
# For the commands that a test runs.
CHILD_ENVIRONMENT = {} if REAL else {"PYTHONPATH": os.pathsep.join(map(str, [_TESTS / "support/simulated", _TESTS]))}


@contextmanager
def refined_by_a_thread(gpu, shape, residuals, eager=False, activation=SWIGLU):
    """A device, and a refiner that holds the stages of `residuals` for each of its layers."""
    host, mailbox = make_host(1), private_mailbox(shape)
    refiner = Refiner(host.stream)
    for layer, stages in enumerate(residuals):
        refiner.add_layer(layer, tuple(map(host.hold_experts, stages)), activation=activation)
    with ExitStack() as stack:
        stack.enter_context(serving(refiner, mailbox))
        yield CudaDevice(gpu, stack.enter_context(closing(Handoff(gpu, mailbox, eager))))


def results(device, run, *operands):
    """`run` takes the device, and the operands once they are on it."""
    return KernelCheck("", 0, run, operands).results(device)


def latent_attention(device, q, q_rope, latent, k_rope, cache, batch, scale, chosen=None):
    """The heart of MLA's absorbed form, which on `cuda` is no operation of its own."""
    if not isinstance(device, CudaDevice):
        return device.dense.latent_attention(q, q_rope, latent, k_rope, cache, batch, scale, chosen)
    kv_cache.append(latent, latent[:, :0] if k_rope is None else k_rope, cache, batch)
    return attend(q, cache, batch, scale, latent=True, q_rope=q_rope, chosen=chosen)
