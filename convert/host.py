"""Provides the threads that run C++ kernels during a conversion."""

import os

import torch

from rapidmoe.kernels.cpu.host import Host
from rapidmoe.protocols.plan import CpuAffinity


def local_host(own_cores: bool = False) -> Host:
    """On the cores that torch's threads use. They are the pool's own only while torch is idle."""
    cpus = sorted(os.sched_getaffinity(0))[: torch.get_num_threads()]
    return Host(CpuAffinity(None, tuple(cpus), own_cores))
