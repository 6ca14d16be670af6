"""Provides the threads that run C++ kernels during a conversion."""

import os

import torch

from rapidmoe.kernels.cpu.host import Host
from rapidmoe.protocols.plan import CpuAffinity


def local_host(own_cores: bool = False) -> Host:
    """Returns a thread pool on the cores that torch's threads use.

    `own_cores` lets the pool's threads spin while they wait, so set it only if torch will be idle meanwhile.
    """
    cpus = sorted(os.sched_getaffinity(0))[: torch.get_num_threads()]
    return Host(CpuAffinity(node=None, cpus=tuple(cpus), own_cores=own_cores))
