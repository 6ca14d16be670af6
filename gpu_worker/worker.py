"""The step loop."""

import os
from pathlib import Path

import msgspec
import torch
import zmq
from torch import Tensor

from rapidmoe.gpu_worker.devices import open_device
from rapidmoe.gpu_worker.head import Head
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.models.stored import Embedding
from rapidmoe.protocols.lifeline import GpuWorkerStart
from rapidmoe.protocols.steps import Step, StepResult
from rapidmoe.shm.link import Link
from rapidmoe.shm.mailbox import open_mailboxes
from rapidmoe.weights.bundle import Bundle


class GpuWorker:
    def __init__(self, start: GpuWorkerStart) -> None:
        plan, bundle = start.plan, Bundle(Path(os.fsdecode(start.bundle)))
        share, config = plan.gpu_workers[start.index], bundle.config
        self._own_cores = share.seat.own_cores
        self._coordinator = zmq.Context().socket(zmq.DEALER)
        self._coordinator.connect(start.steps_endpoint)
        self._coordinator.send(b"")  # tells the coordinator where to send steps

        host = Host(share.seat)
        (mailbox,) = open_mailboxes(config.mailbox_shape(plan.step_rows), [start.mailbox_fd], start.doorbell_fd)
        device, allocated_bytes = open_device(share, bundle, host, mailbox, start.cpu_worker_fd)
        link = config.link_shape(plan.steps_in_flight, plan.step_rows)
        self._source = Embedding(bundle) if start.inbound_fd is None else Link(link, start.inbound_fd)
        self._stage = Stage(device, bundle, share.layers, plan.kv_pages, plan.step_rows)
        self._sink = Head(device, bundle) if start.outbound_fd is None else Link(link, start.outbound_fd)
        self.allocated_bytes = allocated_bytes()
        host.pin()

    def run(self) -> None:
        steps = msgspec.msgpack.Decoder(Step)
        while True:
            step = steps.decode(self._coordinator.recv())
            x, refined_before = self._receive(step)
            x, refined = self._stage.run(step.segments, x)
            self._send(step, x, refined_before + refined)

    def _receive(self, step: Step) -> tuple[Tensor, Tensor | int]:
        if isinstance(self._source, Embedding):
            return self._source([token for segment in step.segments for token in segment.tokens]), 0
        rows = sum(len(segment.tokens) for segment in step.segments)
        x, refined = self._source.receive(step.id, rows, self._own_cores)
        return torch.from_numpy(x), torch.from_numpy(refined)

    def _send(self, step: Step, x: Tensor, refined: Tensor) -> None:
        if isinstance(self._sink, Head):
            self._coordinator.send(msgspec.msgpack.encode(StepResult(step.id, self._sink(step.segments, x, refined))))
        else:
            self._sink.send(step.id, x.numpy(), refined.numpy())
