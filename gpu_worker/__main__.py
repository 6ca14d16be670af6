"""Starts a GPU worker's process, which the launcher runs as `python -m rapidmoe.gpu_worker`."""

import gc
import os
from pathlib import Path

from rapidmoe.process.lifeline import Lifeline, run_child
from rapidmoe.protocols.control import GpuWorkerStart
from rapidmoe.store.gguf_store import open_store
from rapidmoe.store.layout import layer_file, residual_file


def main(start: GpuWorkerStart, lifeline: Lifeline) -> None:
    """Loads this worker's layers, tells the launcher that it is ready, and runs steps."""
    lifeline.exit_with_peer()
    own_plan = start.plan.gpu_workers[start.index]
    model = open_store(Path(os.fsdecode(start.model)), start.plan.releases_files)
    files = [layer_file(layer) for layer in own_plan.layers]
    if not own_plan.cpu_workers:  # This process then holds the residuals too.
        files = [residual_file(layer) for layer in own_plan.layers] + files
    model.check_ahead(files)

    # Importing torch takes seconds, so it comes after the files' checks have been started. Its objects last as long as
    # the process, so the garbage collector need never walk them.
    gc.disable()
    from rapidmoe.gpu_worker.worker import GpuWorker
    from rapidmoe.kernels.cuda.gpu import explaining_memory

    gc.freeze()
    gc.enable()
    with explaining_memory("Free some of it, or give a smaller --kv-tokens, and if need be a smaller --expert-cache."):
        worker = GpuWorker(start, model)
        lifeline.report_ready(worker.allocated_bytes, worker.heartbeat)
        worker.run()


if __name__ == "__main__":
    run_child(main)
