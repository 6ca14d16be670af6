"""The step loop."""

import time

import msgspec
import numpy as np
import zmq

from rapidmoe.gpu_worker.batches import RowCounts
from rapidmoe.gpu_worker.devices import open_device, open_transfers
from rapidmoe.gpu_worker.head import Head
from rapidmoe.gpu_worker.replay import Floats
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.protocols.api import Times
from rapidmoe.protocols.control import GpuWorkerStart, Pulse
from rapidmoe.protocols.steps import COUNTS, Step, StepResult
from rapidmoe.shm.link import Link
from rapidmoe.shm.mailbox import open_mailboxes
from rapidmoe.store.loading import Embedding
from rapidmoe.store.model_store import ModelStore


class GpuWorker:
    def __init__(self, start: GpuWorkerStart, model: ModelStore) -> None:
        plan = start.plan
        share, config, transfers = plan.gpu_workers[start.index], model.config, plan.transfers
        self._own_cores = share.affinity.own_cores
        self._coordinator = zmq.Context().socket(zmq.DEALER)
        self._coordinator.connect(start.steps_endpoint)
        self._coordinator.send(b"")  # tells the coordinator where to send steps

        host = Host(share.affinity)
        (mailbox,) = open_mailboxes(config.planned_mailbox(plan), [start.mailbox_fd], start.doorbell_fds)
        device, allocated_bytes = open_device(share, model, host, mailbox, start.cpu_worker_fds, eager=start.eager)
        link = config.link_shape(plan.steps_in_flight, plan.link_rows)
        self._source = Embedding(model) if start.inbound_fd is None else Link(link, start.inbound_fd)
        self._cache, streamer = open_transfers(device, mailbox, model, share, transfers, plan.step_rows)
        sizes = plan.kv_pages, plan.step_rows, plan.kv_bits
        self._stage = Stage(device, model, share.layers, *sizes, self._cache, streamer, context=plan.context)
        self._sink = Head(device, model) if start.outbound_fd is None else Link(link, start.outbound_fd)
        self._mailbox, self._steps_ended = mailbox, 0
        self.allocated_bytes = allocated_bytes()
        host.pin()

    def run(self) -> None:
        steps = msgspec.msgpack.Decoder(Step)
        while True:
            step = steps.decode(self._coordinator.recv())
            x, counts_before = self._receive(step)
            began, refined_ns = time.perf_counter(), self._refining_ns()
            x, counts = self._work(step, x)
            times = Times(layers_s=time.perf_counter() - began, refining_s=(self._refining_ns() - refined_ns) / 1e9)
            self._send(step, x, counts_before + counts, times)
            self._steps_ended += 1

    def pulse(self) -> Pulse:
        """A GPU runs a step long after its layers were launched, so the CPU workers' answers count as progress too."""
        return Pulse(progress=self._stage.layers_run + self._refining_ns(), steps=self._steps_ended)

    def _refining_ns(self) -> int:
        return sum(tray.busy_ns for tray in (self._mailbox.refining, self._mailbox.missing, *self._mailbox.staging))

    def _work(self, step: Step, x: Floats) -> tuple[Floats, RowCounts | int]:
        if self._cache:
            self._cache.allocator.learns = not step.warm_up
        if step.streamed:
            return self._stage.stream(step.segments[0], x)
        if step.segments:
            return self._stage.run(step.segments, x)
        if self._cache:
            self._cache.measure()
        return x, 0

    def _receive(self, step: Step) -> tuple[Floats, RowCounts]:
        tokens = [token for segment in step.segments for token in segment.tokens]
        if isinstance(self._source, Embedding):
            return self._source(tokens), np.zeros((len(tokens), COUNTS), np.int32)
        return self._source.receive(step.id, len(tokens), self._own_cores)

    def _send(self, step: Step, x: Floats, counts: RowCounts, times: Times) -> None:
        outcomes = None
        if isinstance(self._sink, Head):
            began, self._sink.logits_s = time.perf_counter(), 0
            outcomes = self._sink(step.segments, x, counts) if step.segments else []
            times += Times(head_s=self._sink.logits_s, sampling_s=time.perf_counter() - began - self._sink.logits_s)
        else:
            self._sink.send(step.id, x, counts)
        result = StepResult(step.phase, Times() if step.warm_up else times, outcomes)
        self._coordinator.send(msgspec.msgpack.encode(result))
