"""An empty request's round trip through a mailbox, to a refiner in another process."""

import multiprocessing
import os
import time

import numpy as np

from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.shm.mailbox import MailboxShape, create_doorbell, create_mailbox, open_mailboxes
from rapidmoe.weights import synthetic

SHAPE = MailboxShape(1, 8, 2048, 7168)
TRIPS = 100_000


def answer(mailbox, cpu):
    os.sched_setaffinity(0, [cpu])
    host, random = Host(CpuAffinity(None, (cpu,), own_cores=True)), np.random.default_rng(0)
    experts = synthetic.coded_experts(random, (1, SHAPE.width, SHAPE.hidden), synthetic.codebook(random, 2))
    refiner = Refiner(host.stream)
    refiner.add_layer(0, host.hold_experts(experts))
    refiner.add_mailbox(mailbox)
    refiner.serve(idle_s=2)


def measure(args, folder):
    """The asking side is a Python loop, whose own time counts too."""
    (mailbox,) = open_mailboxes(SHAPE, [create_mailbox(SHAPE)], [create_doorbell()])
    refiner = multiprocessing.get_context("fork").Process(target=answer, args=(mailbox, args.cpus[-1]))
    refiner.start()
    os.sched_setaffinity(0, args.cpus[:1])
    tray = mailbox.refining
    request, post, await_answer = memoryview(tray.parts["request"][0]), tray.post, tray.await_answer
    for round in range(-1, args.rounds):
        began = time.perf_counter()
        for _ in range(TRIPS):
            request[1] = True  # urgent; the write also makes the request cross between the cores
            post()
            await_answer(True)
        if round >= 0:
            yield "Mailbox round trip", "RapidMoE", (time.perf_counter() - began) / TRIPS
    refiner.join()
