"""Runs the step loop of a GPU worker: receive a step, run its layers, and pass the result on."""

import time
from functools import partial
from multiprocessing.connection import Connection

import msgspec
from msgspec.structs import replace

from rapidmoe.gpu_worker.batches import RowCounts, zero_counts
from rapidmoe.gpu_worker.devices import open_device, open_transfers
from rapidmoe.gpu_worker.head import Head
from rapidmoe.gpu_worker.host_copies import HostCopier
from rapidmoe.gpu_worker.mtp import MtpDrafter
from rapidmoe.gpu_worker.run_ahead import run_ahead
from rapidmoe.gpu_worker.stage import Stage, StageOutput
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.protocols.control import GpuWorkerStart, Heartbeat
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.plan import embedding_is_in_head
from rapidmoe.protocols.status import StepTimes
from rapidmoe.protocols.steps import Outcome, Segment, Step, StepResult
from rapidmoe.shm.frames import Frames
from rapidmoe.shm.link import Link
from rapidmoe.shm.mailbox import open_mailboxes
from rapidmoe.store.loading import Embedding, load_head
from rapidmoe.store.model_store import ModelStore
from rapidmoe.weights.tensors import Floats


class GpuWorker:
    """Runs one stage of the pipeline. The first worker also has the embedding, and the last one has the head."""

    def __init__(self, start: GpuWorkerStart, model: ModelStore) -> None:
        plan = start.plan
        own_plan = plan.gpu_workers[start.index]
        self._own_cores = own_plan.affinity.own_cores
        self._steps_ended = 0
        self._times = StepTimes()  # These are the current step's.
        self._coordinator = Connection(start.steps_fd)

        host = Host(own_plan.affinity)
        (self._mailbox,) = open_mailboxes(model.config.planned_mailbox(plan), [start.mailbox_fd], start.doorbell_fds)
        device, allocated_bytes = open_device(
            own_plan, model, host, mailbox=self._mailbox, peer_fds=start.cpu_worker_fds, eager=start.eager
        )
        link_shape = model.config.link_shape(plan)
        self._cache, streamer = open_transfers(
            device, self._mailbox, model, worker=own_plan, transfers=plan.transfers, step_rows=plan.step_rows
        )
        capacity = StateCapacity(pages=plan.kv_pages, kv_bits=plan.kv_bits, slots=plan.state_slots)
        lm_head = load_head(device, model) if start.outbound_fd is None else None
        self._stage = Stage(
            device,
            model,
            own_plan.layers,
            capacity=capacity,
            step_rows=plan.step_rows,
            context=plan.context,
            head=lm_head,
            cache=self._cache,
            streamer=streamer,
        )
        self._sink: Head | Link
        if lm_head:
            self._sink = Head(device, lm_head)
        else:
            assert start.outbound_fd is not None
            self._sink = Link(link_shape, start.outbound_fd)
        self._source: Embedding | Link
        if start.inbound_fd is not None:
            self._source = Link(link_shape, start.inbound_fd)
        elif embedding_is_in_head(model.config.tied_head, [worker.device for worker in plan.gpu_workers]):
            self._source = Embedding(model, tied_head=lm_head)
        else:
            self._source = Embedding(model)
        self._drafter = None
        if lm_head and plan.drafts_by_mtp:
            embedding = self._source if isinstance(self._source, Embedding) else Embedding(model)
            self._drafter = MtpDrafter(
                device, model, lm_head, embedding, capacity=capacity, step_rows=plan.step_rows, context=plan.context
            )
        self._copier = self._open_copier(start, model)
        self.allocated_bytes = allocated_bytes()
        host.pin()

    def _open_copier(self, start: GpuWorkerStart, model: ModelStore) -> HostCopier | None:
        """Returns what copies this worker's layers' state to and from the host tier, or None if there is no tier."""
        if start.host_tier_fd is None:
            return None
        plan = start.plan
        own_layers = [model.config.decoder_layers[layer] for layer in plan.gpu_workers[start.index].layers]
        earlier_layers = model.config.decoder_layers[: plan.gpu_workers[start.index].layers[0]]
        state = self._stage.state
        if self._drafter:
            own_layers += self._drafter.config.decoder_layers
            state = state.followed_by(self._drafter.state)
        # Otherwise this worker's part of a frame would overlap the next one's.
        assert state.page_bytes == sum(layer.page_bytes(plan.kv_bits) for layer in own_layers)
        assert state.slot_bytes == sum(layer.slot_bytes() for layer in own_layers)
        return HostCopier(
            state,
            Frames(plan.host_tier, start.host_tier_fd),
            earlier_page_bytes=sum(layer.page_bytes(plan.kv_bits) for layer in earlier_layers),
            earlier_slot_bytes=sum(layer.slot_bytes() for layer in earlier_layers),
        )

    def run(self) -> None:
        """Runs steps in the order in which they come, until the process is ended."""
        decoder = msgspec.msgpack.Decoder(Step)
        while True:
            step = decoder.decode(self._coordinator.recv_bytes())
            if self._copier:  # This need not wait for the previous worker, so all workers copy at once.
                self._copier.run(step.copies)
                self._copier.clear_new_pages(step.segments)
            self._times = StepTimes()
            if any(segment.runs_ahead for segment in step.segments):
                outcomes = run_ahead(step.segments, partial(self._run_pass, step))
            else:
                outcomes = self._run_pass(step, step.segments)
            times = self._times if step.segments and not step.warm_up else StepTimes()
            result = StepResult(step.phase, times, outcomes if isinstance(self._sink, Head) else None)
            self._coordinator.send_bytes(msgspec.msgpack.encode(result))
            self._steps_ended += 1

    def heartbeat(self) -> Heartbeat:
        """Returns a count that grows while this worker makes progress, for the watchdog, and the steps it has ended.

        A GPU runs a step long after its kernels were queued, so the CPU workers' answers count as progress too.
        """
        copies = self._copier.copies_made if self._copier else 0
        return Heartbeat(progress=self._stage.layers_run + copies + self._refining_ns(), steps=self._steps_ended)

    def _refining_ns(self) -> int:
        """Returns how long the CPU workers have spent on this worker's requests since it started."""
        return sum(tray.busy_ns for tray in (self._mailbox.refining, self._mailbox.missing, *self._mailbox.staging))

    def _run_pass(self, step: Step, segments: list[Segment]) -> list[Outcome]:
        """Takes segments through this worker's layers and on to the next worker. Only the last one has outcomes."""
        step = replace(step, segments=segments)
        inputs, earlier_counts = self._receive(step)
        began_s = time.perf_counter()
        refining_before_ns = self._refining_ns()
        output = self._run_stage(step, inputs)
        refining_s = (self._refining_ns() - refining_before_ns) / 1e9
        self._times += StepTimes(layers_s=time.perf_counter() - began_s, refining_s=refining_s)
        if earlier_counts is not None:
            output = output._replace(counts=earlier_counts + output.counts)
        if isinstance(self._sink, Head):
            return self._run_head(self._sink, segments, output)
        self._sink.send(step.id, output.intermediates, output.counts)
        return []

    def _receive(self, step: Step) -> tuple[Intermediates[Floats], RowCounts | None]:
        """Returns the previous worker's output and counts or, on the first worker, the embedded tokens."""
        if isinstance(self._source, Embedding):
            return self._source(step.segments), None
        rows = sum(len(segment.tokens) for segment in step.segments)
        return self._source.receive(step.id, rows, self._own_cores)

    def _run_stage(self, step: Step, inputs: Intermediates[Floats]) -> StageOutput:
        """Runs this worker's layers on a step, as streamed prefill or as an ordinary step."""
        if self._cache:
            self._cache.allocator.learns = not step.warm_up
        if step.streamed:
            return self._stage.stream(step.segments[0], inputs)
        if step.segments:
            return self._stage.run(step.segments, inputs)
        # An empty step is this worker's turn to measure what its expert cache needs to know.
        if self._cache and not step.copies:
            self._cache.measure()
        return StageOutput(inputs, zero_counts(0))

    def _run_head(self, head: Head, segments: list[Segment], output: StageOutput) -> list[Outcome]:
        """Samples or scores, and has any MTP head draft."""
        began_s = time.perf_counter()
        outcomes = head(segments, output)
        sampling_s = time.perf_counter() - began_s - head.logits_s
        if self._drafter:
            outcomes = self._drafter(segments, output, outcomes)
        self._times += StepTimes(head_s=time.perf_counter() - began_s - sampling_s, sampling_s=sampling_s)
        return outcomes
