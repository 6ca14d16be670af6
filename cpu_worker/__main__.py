"""Loads this node's part of the experts, and then serves its mailboxes from C++ until the launcher ends it."""

import os
from pathlib import Path

from rapidmoe.cpu_worker.loader import load_refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.process.heap import trim_heap
from rapidmoe.process.lifeline import Lifeline, run_child
from rapidmoe.protocols.control import CpuWorkerStart, Heartbeat
from rapidmoe.shm.mailbox import open_mailboxes
from rapidmoe.store.gguf_store import open_planned
from rapidmoe.store.layout import layer_file


def main(start: CpuWorkerStart, lifeline: Lifeline) -> None:
    """Loads this worker's experts, tells the launcher that it is ready, and answers requests until it is ended."""
    lifeline.exit_with_peer()
    worker = start.plan.cpu_workers[start.index]
    model = open_planned(Path(os.fsdecode(start.model)), start.plan)
    model.check_ahead([*model.spec.residual_files(worker.layers), *map(layer_file, worker.base_layers)])
    model.watch_loading(lifeline.loading_reporter(len(worker.layers)))
    host = Host(worker.affinity)
    refiner = load_refiner(
        host,
        model,
        layers=worker.layers,
        base_layers=worker.base_layers,
        slice_index=worker.slice_index,
        neurons=range(*worker.neurons),
    )
    for mailbox in open_mailboxes(model.config.planned_mailbox(start.plan), start.mailbox_fds, start.doorbell_fds):
        refiner.add_mailbox(mailbox)
    trim_heap()
    host.pin()
    lifeline.report_ready(host.allocated_bytes, lambda: Heartbeat(refiner.busy, refiner.answered))
    while True:
        # This call returns only after so long without a request.
        refiner.serve(idle_s=3600)


if __name__ == "__main__":
    run_child(main)
