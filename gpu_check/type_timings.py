"""Times the products of every quant type, for a dense matrix and for routed experts of one model's shapes."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from kernel_timings import KernelTiming, Timer, time_bases, time_matrix
from rapidmoe.kernels.cuda import bandwidth
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.kernels.cuda.inputs import FEW_ROWS
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.protocols.printing import table
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights import synthetic
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import expert_bytes
from sizes import Sizes

_ROWS_PER_EXPERT = 16  # Each of DeepSeek-V3's experts gets this many of a prefill step's 512 rows, on average.


def tables(gpu: Gpu, spec: ModelSpec, sizes: Sizes, eager: bool) -> Iterator[str]:
    """Yields a table for dense matrices and then one for experts. With `eager`, no CUDA graph is used."""
    config = spec.config
    with closing(Handoff(gpu, private_mailbox(config.mailbox_shape(1)), eager)) as handoff:
        timer = Timer(gpu, CudaDevice(gpu, handoff), sizes)
        bytes_per_s = bandwidth.memory_bytes_per_s(gpu)
        yield f"A share is of {bytes_per_s / 1e9:.0f} GB/s, the speed of a large copy."

        yield f"A dense matrix of {config.hidden_size} x {config.hidden_size}:"
        heads = ["1 row, us", "1 row, share", f"{FEW_ROWS} rows, share", f"{sizes.prefill_rows} rows, TFLOP/s"]
        yield table(["Type", "MB", *heads], (_dense_row(timer, config, kind, bytes_per_s) for kind in sizes.kinds))

        yield f"Gate, up and down of {config.top_k} experts:"
        heads = ["1 row, us", "1 row, share", f"{_ROWS_PER_EXPERT} rows, share"]
        yield table(["Type", "MB", *heads], (_experts_row(timer, config, kind, bytes_per_s) for kind in sizes.kinds))


def _dense_row(timer: Timer, config: ModelConfig, kind: Kind, bytes_per_s: float) -> list[str]:
    """Times a square matrix of one type, and returns its row of the table."""
    hidden = config.hidden_size
    prefill_rows = timer.sizes.prefill_rows
    matrix = timer.device.dense.load_matrix(synthetic.matrix(np.random.default_rng(0), hidden, hidden, kind))
    one, few, many = (time_matrix(timer, kind.name, matrix, rows=rows) for rows in (1, FEW_ROWS, prefill_rows))
    teraflops = 2 * prefill_rows * hidden**2 / many.microseconds / 1e6
    return [*one.cells(bytes_per_s), few.share_of(bytes_per_s), f"{teraflops:.1f}"]


def _experts_row(timer: Timer, config: ModelConfig, kind: Kind, bytes_per_s: float) -> list[str]:
    """Times experts of one type, and returns their row of the table. One random expert is copied into every slot."""
    experts = timer.device.experts
    shape = (1, config.expert_width, config.hidden_size)
    stored = synthetic.block_experts(np.random.default_rng(0), shape, (kind, kind, kind))
    planes = stored.planes(0)
    # Down is timed by itself, and is a third of an expert.
    slots = max(timer.copies_of(expert_bytes(stored.format) // 3), config.top_k)
    base = experts.new_base(stored.format, slots)
    for slot in range(slots):
        experts.fill_base(base, slot, planes)

    def time_rows(rows: int) -> KernelTiming:
        gate_up, down = time_bases(timer, config, base, rows)
        return KernelTiming(kind.name, gate_up.size_bytes + down.size_bytes, gate_up.microseconds + down.microseconds)

    return [*time_rows(1).cells(bytes_per_s), time_rows(_ROWS_PER_EXPERT).share_of(bytes_per_s)]
