"""On PYTHONPATH, this gives a simulated GPU to each of RapidMoE's processes that can use one."""

import sys

_command = " ".join(sys.orig_argv)
if "rapidmoe.gpu_worker" in _command or "bin/rapidmoe" in _command:
    from support.simulation import simulated_gpu

    _gpu = simulated_gpu()
    _gpu.__enter__()
if "bin/rapidmoe" in _command:
    from rapidmoe.launch import gpus

    gpus.software_lacking = lambda: None
