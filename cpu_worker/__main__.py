"""Loads this node's residuals, then serves its mailboxes from C++ until the launcher ends it."""

import os
from pathlib import Path

from rapidmoe.kernels.cpu.host import Host
from rapidmoe.moe.residuals import load_refiner
from rapidmoe.protocols.lifeline import CpuWorkerStart, Lifeline, Ready, run_child
from rapidmoe.shm.mailbox import open_mailboxes
from rapidmoe.weights.bundle import Bundle


def main(start: CpuWorkerStart, lifeline: Lifeline) -> None:
    lifeline.exit_with_peer()
    share = start.plan.cpu_workers[start.index]
    bundle = Bundle(Path(os.fsdecode(start.bundle)))
    host = Host(share.seat)
    refiner = load_refiner(host, bundle, share.layers)
    shape = bundle.config.mailbox_shape(start.plan.step_rows)
    for mailbox in open_mailboxes(shape, start.mailbox_fds, start.doorbell_fd):
        refiner.add_mailbox(mailbox)
    host.pin()
    lifeline.send(Ready({os.getpid(): host.allocated_bytes}))
    while True:
        refiner.serve(idle_s=3600)


if __name__ == "__main__":
    run_child(main)
