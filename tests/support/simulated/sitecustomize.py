"""On PYTHONPATH, this gives a simulated GPU to each of RapidMoE's processes that can use one.

SIMULATED_FAULTS lists that GPU's faults, with commas between them.
"""

import os
import sys

_command = " ".join(sys.orig_argv)


def _mentions(*phrases):
    return any(phrase in _command for phrase in phrases)


if _mentions(
    "rapidmoe.gpu_worker", "rapidmoe.launch.model.converter", "bin/rapidmoe convert", "gpu_check/benchmark.py"
):
    from support.simulation import simulated_gpu

    _gpu = simulated_gpu()
    _gpu.__enter__().faults.update(os.environ.get("SIMULATED_FAULTS", "").split(","))
if _mentions("bin/rapidmoe", "gpu_check/machine.py"):
    from rapidmoe.launch.hardware import preflight, survey
    from rapidmoe.launch.model import conversion

    for _module in (preflight, survey, conversion):  # Importing the package has already bound the name in each.
        _module.missing_gpu_software = lambda: None
