import gc
import os
from pathlib import Path

from rapidmoe.process.lifeline import Lifeline, run_child
from rapidmoe.protocols.control import GpuWorkerStart
from rapidmoe.store.bundle import layer_file, residual_file
from rapidmoe.store.gguf_store import open_store


def main(start: GpuWorkerStart, lifeline: Lifeline) -> None:
    lifeline.exit_with_peer()
    share = start.plan.gpu_workers[start.index]
    model = open_store(Path(os.fsdecode(start.model)), start.plan.releases_files)
    kinds = [layer_file] if share.cpu_workers else [residual_file, layer_file]
    model.check_ahead(file(layer) for file in kinds for layer in share.layers)

    # Only now, as importing torch takes seconds. Its objects last for good, so the collector need never walk them.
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
