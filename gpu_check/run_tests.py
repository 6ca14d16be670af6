"""`run_tests.py MARKERS` runs the marked tests of tests/cuda, as many at once as cores and GPU memory allow."""

import os
import sys

from environment import TESTS
from rapidmoe.launch.hardware.topology import discover, usable_cores

_MAX_WORKERS = 6
# The tests of offsets past 2^31 elements take 10 GiB, and every worker may be in one.
_WORKER_BYTES = 11 << 30


def worker_count() -> int:
    """Returns how many pytest processes to run: one for two cores, from 2 to 6, or fewer if GPU memory is short."""
    workers = min(max(usable_cores() // 2, 2), _MAX_WORKERS)
    if gpus := discover().devices:
        workers = min(workers, (gpus[0].free_bytes or 0) // _WORKER_BYTES)
    return max(workers, 1)


def main(markers: str) -> None:
    # The tests in other folders import API clients that a GPU machine need not have.
    selection = [str(TESTS / "cuda"), "-m", markers]
    parallel = ["-n", str(worker_count()), "--dist", "worksteal"]
    # With -v, a run that is cut off has still named each test that failed.
    output = ["-v", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]
    command = [sys.executable, "-P", "-m", "pytest", *selection, *parallel, *output]
    os.execve(sys.executable, command, os.environ | {"OMP_NUM_THREADS": "1"})


if __name__ == "__main__":
    main(sys.argv[1])
