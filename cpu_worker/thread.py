"""Runs a CPU worker as a thread of another process, for the GPU's self-test, the benchmarks and the tests."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.shm.mailbox import Mailbox

_IDLE_S = 0.05  # An idle thread looks this often at whether it should stop.


@contextmanager
def serving(refiner: Refiner, mailbox: Mailbox, prepare: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Has a thread answer the mailbox until the block ends. The thread first calls `prepare`."""
    refiner.add_mailbox(mailbox)
    done = threading.Event()

    def serve() -> None:
        prepare()
        while not done.is_set():
            refiner.serve(idle_s=_IDLE_S)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        mailbox.expect(False)  # A refiner that still expects requests would never return.
        thread.join()
