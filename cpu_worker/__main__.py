"""Loads this node's share of the experts, then serves its mailboxes from C++ until the launcher ends it."""

import os
from pathlib import Path

from rapidmoe.kernels.cpu.host import Host
from rapidmoe.models.exact import open_served
from rapidmoe.moe.residuals import load_refiner
from rapidmoe.protocols.lifeline import CpuWorkerStart, Lifeline, Pulse, run_child
from rapidmoe.shm.mailbox import open_mailboxes
from rapidmoe.weights.bundle import residual_file


def main(start: CpuWorkerStart, lifeline: Lifeline) -> None:
    lifeline.exit_with_peer()
    share = start.plan.cpu_workers[start.index]
    model = open_served(Path(os.fsdecode(start.model)), start.plan.releases_files)
    model.check_ahead(map(residual_file, share.layers))
    host = Host(share.seat)
    refiner = load_refiner(host, model, share.layers, share.base_layers, share.slice, range(*share.neurons))
    for mailbox in open_mailboxes(model.config.planned_mailbox(start.plan), start.mailbox_fds, start.doorbell_fds):
        refiner.add_mailbox(mailbox)
    host.pin()
    lifeline.report_ready(host.allocated_bytes, lambda: Pulse(refiner.busy, refiner.answered))
    while True:
        refiner.serve(idle_s=3600)


if __name__ == "__main__":
    run_child(main)
