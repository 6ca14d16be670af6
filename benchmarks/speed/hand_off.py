"""Times an empty request's round trip through a mailbox, to a refiner in another process."""

import multiprocessing
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measurement import RAPIDMOE, Measurement, Options, Timing

from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.shm.mailbox import Mailbox, MailboxShape, Tray, create_doorbell, create_mailbox, open_mailboxes
from rapidmoe.weights import synthetic
from rapidmoe.weights.planes import FIRST_STAGE_CODE

SHAPE = MailboxShape(rows=1, top_k=8, width=2048, hidden=7168)
TRIPS = 100_000
URGENT_WORD = 1  # This is the index of `urgent` in `Request` (shm/mailbox.hpp).


def answer(mailbox: Mailbox, cpu: int) -> None:
    """Stands in for a CPU worker, until the requests stop."""
    os.sched_setaffinity(0, [cpu])
    host = Host(CpuAffinity(node=None, cpus=(cpu,), own_cores=True))
    random = np.random.default_rng(0)
    experts = synthetic.coded_experts(
        random, (1, SHAPE.width, SHAPE.hidden), synthetic.codebook(random, FIRST_STAGE_CODE)
    )
    refiner = Refiner(host.stream)
    refiner.add_layer(0, (host.hold_experts(experts),))
    refiner.add_mailbox(mailbox)
    refiner.serve(idle_s=2)


def round_trip_s(tray: Tray) -> float:
    """Returns the mean time of a round trip. The asking side is a Python loop, whose own time counts too."""
    # These are looked up before the loop, to keep that time small.
    request = memoryview(tray.parts["request"][0])
    post = tray.post
    await_answer = tray.await_answer
    urgent_word = URGENT_WORD
    began = time.perf_counter()
    for _ in range(TRIPS):
        request[urgent_word] = True  # Writing this each time also makes the request cross between the cores.
        post()
        await_answer(True)
    return (time.perf_counter() - began) / TRIPS


def measure(options: Options, folder: Path) -> Iterator[Measurement]:
    (mailbox,) = open_mailboxes(SHAPE, [create_mailbox(SHAPE)], [create_doorbell()])
    refiner = multiprocessing.get_context("fork").Process(target=answer, args=(mailbox, options.cpus[-1]))
    refiner.start()
    os.sched_setaffinity(0, options.cpus[:1])
    round_trip_s(mailbox.refining)  # The first round waits for the refiner to start, and is not counted.
    for _ in range(options.rounds):
        yield Timing("Mailbox round trip", RAPIDMOE, round_trip_s(mailbox.refining))
    refiner.join()
