from rapidmoe.protocols.lifeline import GpuWorkerStart, Lifeline, run_child


def main(start: GpuWorkerStart, lifeline: Lifeline) -> None:
    lifeline.exit_with_peer()  # first: importing torch takes seconds
    from rapidmoe.gpu_worker.worker import GpuWorker
    from rapidmoe.kernels.cuda.gpu import explaining_memory

    with explaining_memory("Free some of it, or give a smaller --context or --expert-cache."):
        worker = GpuWorker(start)
        lifeline.report_ready(worker.allocated_bytes, worker.pulse)
        worker.run()


if __name__ == "__main__":
    run_child(main)
