"""Starts a GPU worker's process, which the launcher runs as `python -m rapidmoe.gpu_worker`."""

import gc
import os
from pathlib import Path

from rapidmoe.process.heap import trim_heap
from rapidmoe.process.lifeline import Lifeline, run_child
from rapidmoe.protocols.control import GpuWorkerStart
from rapidmoe.store.gguf_store import open_planned
from rapidmoe.store.layout import EMBEDDING, HEAD, MTP_HEAD, layer_file, table_files
from rapidmoe.store.model_store import ModelSpec


def main(start: GpuWorkerStart, lifeline: Lifeline) -> None:
    """Loads this worker's layers, tells the launcher that it is ready, and runs steps."""
    lifeline.exit_with_peer()
    model = open_planned(Path(os.fsdecode(start.model)), start.plan)
    model.check_ahead(_files_to_load(start, model.spec))
    model.watch_loading(lifeline.loading_reporter(_layer_loads(start, model.spec)))

    # Importing torch takes seconds, so it comes after the files' checks have been started. Its objects last as long as
    # the process, so the garbage collector need never walk them.
    gc.disable()
    from rapidmoe.gpu_worker.worker import GpuWorker
    from rapidmoe.kernels.cuda.gpu import explaining_memory

    gc.freeze()
    gc.enable()
    with explaining_memory("Free some of it, or give a smaller --kv-tokens, and if need be a smaller --expert-cache."):
        worker = GpuWorker(start, model)
        trim_heap()
        lifeline.report_ready(worker.allocated_bytes, worker.heartbeat)
        worker.run()


def _files_to_load(start: GpuWorkerStart, spec: ModelSpec) -> list[str]:
    """Returns the files of a bundle that this worker reads, in the order in which it needs them."""
    own_plan = start.plan.gpu_workers[start.index]
    files: list[str] = []
    if not own_plan.cpu_workers:  # This process then holds the residuals too.
        files += spec.residual_files(own_plan.layers)
    if start.inbound_fd is None:
        files += [EMBEDDING, *table_files(spec.config)]
    files += map(layer_file, own_plan.layers)
    if start.outbound_fd is None:
        files += [HEAD, MTP_HEAD] if start.plan.drafts_by_mtp else [HEAD]
    return files


def _layer_loads(start: GpuWorkerStart, spec: ModelSpec) -> int:
    """Returns how many times this worker reads a layer while it loads."""
    own_plan = start.plan.gpu_workers[start.index]
    cache_loads = 2 * len(own_plan.partial_layers)  # The expert cache is sized in one pass, and filled in another.
    residual_loads = 0 if own_plan.cpu_workers else sum(layer in spec.config.moe_layers for layer in own_plan.layers)
    return len(own_plan.layers) + cache_loads + residual_loads


if __name__ == "__main__":
    run_child(main)
