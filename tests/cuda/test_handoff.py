"""A graph's hand-offs to a real CPU worker, in its own process."""

import os
import random
import signal
import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch

from rapidmoe.cpu_worker.loader import load_refiner
from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.handoff import STEP_TIMEOUT_S, Handoff
from rapidmoe.kernels.device import Routing
from rapidmoe.launch.planning import Hardware, launchable_plan
from rapidmoe.launch.supervision.supervisor import Supervisor
from rapidmoe.protocols.control import CpuWorkerStart
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.shm.mailbox import create_doorbell, create_mailbox, open_mailboxes, private_mailbox
from rapidmoe.store.bundle import Bundle

from support.cuda import only_simulated
from support.kernels import make_host

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(600)]
both_ways = pytest.mark.parametrize("eager", [False, True], ids=["flags", "events"])


class TwoLayers:
    """The second refines what the first returned. Operands are written in place, so a step can be replayed."""

    def __init__(self, device, config, layers=(0, 5)):
        shape = (1, config.top_k, config.expert_width)
        sizes = (1, config.hidden_size), shape, shape, (1, config.top_k, 3, config.expert_width)
        self.operands = [device.upload(torch.zeros(size)) for size in sizes]
        routing = Routing(*map(device.upload, (torch.tensor([[4, 0, 2]], dtype=torch.int32), torch.ones(1, 3))))
        batch = empty_batch(1, 1, 1, 1, urgent=True).map(device.upload)
        self.operands.append(batch.thresholds[0])
        activations, self._device = device.upload(torch.zeros(shape)), device

        def step():
            x, gate, up, scores, thresholds = self.operands
            for layer in layers:
                refinement = device.cpu.submit_refinement(
                    layer, x, routing, gate, up, scores, thresholds, batch, stages=2
                )
                x = refinement.join(activations)
            return x

        self._replay = device.capture(step)

    def draw(self):
        return [torch.rand(operand.shape) for operand in self.operands]

    def __call__(self, values):
        for operand, value in zip(self.operands, values, strict=True):
            operand.copy_(value)
        return self._device.download(self._replay())


@pytest.fixture
def office(bundle, gpu):
    """A CPU worker, and a way to open a device on its mailbox."""
    opened, supervisor = Bundle(bundle), Supervisor(hang_timeout_s=60, log_level="info")
    hardware = Hardware(devices=["cpu"], threads=1, numa="off")
    plan = launchable_plan(opened.name, opened.spec, hardware, hardware.host())
    shape, doorbell, (peer, held) = opened.config.planned_mailbox(plan), [create_doorbell()], os.pipe()
    start = CpuWorkerStart(os.fsencode(bundle), plan, 0, [create_mailbox(shape)], doorbell)
    pid = supervisor.start_worker("cpu_worker", "CPU worker", start, [*start.mailbox_fds, *doorbell, held])
    os.close(held)

    @contextmanager
    def steps(eager, timeout_s=STEP_TIMEOUT_S, **options):
        (mailbox,) = open_mailboxes(shape, start.mailbox_fds, doorbell)
        with closing(Handoff(gpu, mailbox, eager, [peer], timeout_s)) as handoff:
            yield TwoLayers(CudaDevice(gpu, handoff), opened.config, **options)

    try:
        supervisor.watch()
        host = make_host(1)
        alone = CpuDevice(host, private_mailbox(shape), load_refiner(host, opened, range(7)))
        yield SimpleNamespace(worker=psutil.Process(pid), steps=steps, expected=TwoLayers(alone, opened.config))
    finally:
        supervisor.stop("the test is over")


@contextmanager
def stuttering(process):
    """Stops it now and then, for up to 20 ms."""
    done, chance = threading.Event(), random.Random(0)

    def stutter():
        while not done.wait(chance.uniform(0, 0.1)):
            process.suspend()
            time.sleep(chance.uniform(0, 0.02))
            process.resume()

    thread = threading.Thread(target=stutter)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(
    ("eager", "replays"),
    [(False, 200), (True, 50), pytest.param(False, 2000, marks=pytest.mark.sweep)],
    ids=["flags", "events", "flags at length"],
)
def test_every_replay_gets_its_own_answer_whatever_the_delays(office, simulation, eager, replays):
    if simulation:
        simulation.most_delay_s = 3e-3
    with office.steps(eager) as step, stuttering(office.worker):
        for _ in range(replays):
            values = step.draw()
            assert torch.equal(step(values), office.expected(values))


@both_ways
@pytest.mark.parametrize("after_s", [None, 0.0, 0.3], ids=["between steps", "as one starts", "while one waits"])
def test_a_killed_worker_releases_the_stream_and_fails_every_step_from_then_on(office, eager, after_s):
    with office.steps(eager) as step:
        assert step(step.draw()).any()
        office.worker.suspend()
        office.worker.kill() if after_s is None else threading.Timer(after_s, office.worker.kill).start()
        for _ in range(2):
            with pytest.raises(RapidMoEError, match="its CPU worker died"):
                step(step.draw())


@both_ways
def test_a_stopped_worker_fails_the_step_at_its_deadline(office, eager):
    with office.steps(eager, timeout_s=1) as step:
        office.worker.send_signal(signal.SIGSTOP)
        with pytest.raises(RapidMoEError, match="did not answer within 1 s"):
            step(step.draw())


@only_simulated
def test_a_stream_that_cannot_be_released_ends_the_process_with_a_remedy(office, simulation, monkeypatch, caplog):
    statuses = []
    monkeypatch.setattr("rapidmoe.kernels.cuda.handoff._STUCK_S", 0.2)
    monkeypatch.setattr(os, "_exit", lambda status: statuses.append(status) or simulation.faults.clear())
    simulation.faults.add("deaf")
    with office.steps(eager=False, timeout_s=0.1) as step, pytest.raises(RapidMoEError):
        step(step.draw())
    assert statuses[0] == 1
    assert "RAPIDMOE_EAGER=1" in caplog.text


@both_ways
def test_a_refusal_is_reported_though_a_later_layer_was_served(office, eager):
    with office.steps(eager, layers=(99, 0)) as step, pytest.raises(RuntimeError, match="malformed"):
        step(step.draw())


def test_the_worker_stops_polling_when_the_step_ends(office):
    with office.steps(eager=False) as step:
        step(step.draw())
        time.sleep(0.3)
        before = office.worker.num_ctx_switches(), office.worker.cpu_times()
        time.sleep(0.5)
        assert (office.worker.num_ctx_switches(), office.worker.cpu_times()) == before
