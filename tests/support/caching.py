"""A stage with an expert cache, as the plan would arrange it, with a thread for each CPU worker."""

import time
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from msgspec import structs

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.inputs import PlanInputs, PlanOptions
from rapidmoe.coordinator.planner.make_plan import make_plan
from rapidmoe.cpu_worker.loader import load_refiner
from rapidmoe.cpu_worker.thread import serving
from rapidmoe.gpu_worker.cache.timelines import Costs
from rapidmoe.gpu_worker.devices import open_transfers
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.experts import CpuExperts
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.plan import pages_for
from rapidmoe.protocols.steps import NO_SLOT, Segment
from rapidmoe.protocols.topology import DeviceInfo, Node, Topology
from rapidmoe.shm.mailbox import private_mailbox

from support.kernels import make_host

TWO_NODES = Topology((Node(0, (0,), 1 << 40), Node(1, (1,), 1 << 40)), 1 << 41, (DeviceInfo("cpu", 0, 1 << 40),))
# A layer gains by one copy and not by two, so slots are left for prefetching.
COSTS = Costs(cpu_s=4e-6, cpu_row_s=1e-6, gpu_s=1e-7, gpu_row_s=1e-8, stage_s=1e-7, copy_s=12e-6)


class SlowlyFilled(CpuExperts):
    """A slot is garbage for a while before it is whole."""

    def fill_base(self, base, slot, planes):
        for plane in [stack.panels for stack in base.stacks] if hasattr(base, "stacks") else base.planes:
            plane[slot] = np.nan if plane.dtype == np.float32 else 0x5B
        time.sleep(2e-4)
        super().fill_base(base, slot, planes)


@contextmanager
def on_cpu(mailbox):
    host = make_host(1)
    device = CpuDevice(host, mailbox)
    device.experts = SlowlyFilled(host, device._results)
    yield device


def on_gpu(gpu):
    from rapidmoe.kernels.cuda.device import CudaDevice
    from rapidmoe.kernels.cuda.handoff import Handoff

    @contextmanager
    def opened(mailbox):
        with closing(Handoff(gpu, mailbox, eager=False)) as handoff:
            device = CudaDevice(gpu, handoff)
            device.graph_rows = (1,)
            yield device

    return opened


@contextmanager
def cached_stage(model, open_device, step_rows, context, numa="local", unscheduled_rows=1, **flags):
    """By default it schedules smaller steps than a server does, so that the tests can be short."""
    options = PlanOptions(numa=numa, context=context, second_stage=len(model.spec.second_stage_layers), **flags)
    plan = make_plan(
        PlanInputs(
            model=Footprint.of(model.spec).with_second_stage(len(model.spec.second_stage_layers)),
            topology=TWO_NODES,
            devices=TWO_NODES.devices,
            options=options,
        )
    )
    plan, layers = structs.replace(plan, step_rows=step_rows), range(model.config.num_layers)
    assert plan.slices == 1 + (numa == "spread")
    mailbox = private_mailbox(model.config.planned_mailbox(plan))
    with ExitStack() as stack:
        stack.enter_context(mock.patch("rapidmoe.gpu_worker.cache.experts.MAX_UNSCHEDULED_ROWS", unscheduled_rows))
        for share in plan.cpu_workers:
            held = share.layers, share.base_layers, share.slice_index, range(*share.neurons)
            stack.enter_context(serving(load_refiner(make_host(1), model, *held), mailbox))
        device = stack.enter_context(open_device(mailbox))
        cache, streamer = open_transfers(device, mailbox, model, plan.gpu_workers[0], plan.transfers, step_rows)
        capacity = StateCapacity(pages=plan.kv_pages, kv_bits=plan.kv_bits, slots=plan.state_slots)
        stage = Stage(device, model, layers, capacity=capacity, step_rows=step_rows, cache=cache, streamer=streamer)
        if cache:
            cache.costs = [COSTS] * len(cache.paths)
            cache.layer_s = 1.0
            cache.allocator.misses_per_copy = 1
            stack.callback(cache.allocator.drain)
        yield SimpleNamespace(stage=stage, cache=cache, plan=plan)


def run_steps(stage, x, lengths, refine, streamed=0):
    """One sequence, of which the first `streamed` steps are. Returns what the layers add, and each row's counts."""
    outs, counts, start = [], [], 0
    for step, rows in enumerate(part.numpy() for part in torch.split(x, lengths)):
        phase = "decode" if len(rows) == 1 else "prefill"
        segment = Segment(
            [0] * len(rows),
            start,
            list(range(pages_for(start + len(rows)))),
            refine,
            len(x),
            None,
            read_slot=0 if start else NO_SLOT,
            write_slot=0,
            phase=phase,
        )
        inputs = Intermediates(hidden=rows)
        (out,), count, *_ = stage.stream(segment, inputs) if step < streamed else stage.run([segment], inputs)
        outs.append(out - rows)
        counts.append(count)
        start += len(rows)
    return torch.from_numpy(np.concatenate(outs)), torch.from_numpy(np.concatenate(counts))


def typical_error(found, expected):
    """Of a row, without the worst tenth: rounding may give a row another expert."""
    assert found.isfinite().all()
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.9, interpolation="lower"))
