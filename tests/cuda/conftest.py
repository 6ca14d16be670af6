import gc
from contextlib import nullcontext

import pytest
import torch

from rapidmoe.kernels.cuda.gpu import Gpu

from support.cuda import REAL, refined_by_a_thread
from support.kernels import SHAPE, random_stages
from support.simulation import simulated_gpu


@pytest.fixture
def simulation():
    with nullcontext() if REAL else simulated_gpu() as running:
        yield running


@pytest.fixture
def gpu(simulation):
    gc.collect()
    torch.cuda.empty_cache()  # of the last test's stream
    return Gpu("cuda:0")


@pytest.fixture
def device(gpu):
    with refined_by_a_thread(gpu, SHAPE, [random_stages()]) as opened:
        yield opened
