"""The refiner as a service behind shared mailboxes."""

import threading

import numpy as np
import pytest
import torch

from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.device import Routing
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.shm.mailbox import MailboxShape, create_doorbell, create_mailbox, open_mailboxes, private_mailbox
from rapidmoe.shm.region import map_shared
from rapidmoe.weights.blocks import Q2_K, Q4_K

from support.kernels import (
    HIDDEN,
    SHAPE,
    TOP_K,
    WIDTH,
    batch_with,
    make_device,
    make_host,
    random_blocks,
    random_routing,
    random_stages,
)

RESIDUALS = {"neurons": random_stages(), "blocks": (random_blocks(Q2_K, Q4_K),)}
# Word offsets, from the table in mailbox.hpp.
REQUEST, RECORDS = 48, 96 + 64 * HIDDEN
NEURONS = RECORDS + 64 * TOP_K * 6
DEPTHS = NEURONS + 64 * TOP_K * WIDTH


@pytest.fixture(params=RESIDUALS)
def residuals(request):
    return RESIDUALS[request.param]


@pytest.fixture
def office(residuals):
    """A refiner, two devices that post to it, and the first one's mailbox as raw words."""
    fds, doorbell, host = [create_mailbox(SHAPE) for _ in range(2)], [create_doorbell()], make_host(1)
    refiner = _native.Refiner(host.stream)
    refiner.add_layer(0, tuple(map(host.hold_experts, residuals)))
    for mailbox in open_mailboxes(SHAPE, fds, doorbell):
        refiner.add_mailbox(mailbox)
    devices = [CpuDevice(make_host(1), mailbox) for mailbox in open_mailboxes(SHAPE, fds, doorbell)]
    return refiner, devices, map_shared(fds[0]).view(np.int32)


def request(rows, urgent):
    gate, up = torch.randn(2, rows, TOP_K, WIDTH)
    return torch.randn(rows, HIDDEN), random_routing(rows), gate, up, batch_with([0.0] * rows, urgent)


def post(device, x, routing, gate, up, batch):
    """Selects everything, and returns a function that joins the request."""
    refinement = device.cpu.submit_refinement(0, x, routing, gate, up, routing.weights, batch.thresholds[0], batch)
    return lambda: refinement.join(torch.empty(gate.shape))


def test_decode_overtakes_prefill_and_neither_answer_changes(office, residuals):
    refiner, devices, _ = office
    requests, alone = [request(64, urgent=False), request(1, urgent=True)], make_device(*residuals)
    expected = [post(alone, *args)() for args in requests]
    right, done = [[], []], threading.Event()

    def keep_asking(index):
        while not done.is_set():
            answer = post(devices[index], *requests[index])()
            right[index].append(torch.equal(answer, expected[index]))
            if refiner.overtakes >= 20 or len(right[0]) > 2000:
                done.set()

    askers = [threading.Thread(target=keep_asking, args=[index]) for index in range(2)]
    for asker in askers:
        asker.start()
    while any(asker.is_alive() for asker in askers):
        refiner.serve(idle_s=0.05)
    assert refiner.overtakes >= 20
    assert all(right[0])
    assert all(right[1])


@pytest.mark.parametrize(
    ("word", "value"),
    [
        (REQUEST, 9),  # a layer that it does not hold
        (REQUEST + 3, 10**6),  # records
        (REQUEST + 4, 2**31 - 1),  # entries
        (RECORDS, 2),  # row
        (RECORDS + 1, -1),  # expert
        (RECORDS + 4, -5),  # first
        (RECORDS + 5, 10**6),  # count
        (NEURONS + 3, 0),
        (NEURONS + WIDTH - 1, WIDTH),
        (DEPTHS, 3 << 4),  # a stage of down that it does not hold
    ],
)
def test_a_malformed_request_is_refused_and_the_next_is_served(office, word, value):
    refiner, (device, _), words = office
    join = post(device, *request(2, urgent=True))
    words[word] = value
    refiner.serve(idle_s=0)
    with pytest.raises(RuntimeError, match="malformed"):
        join()
    join = post(device, *request(2, urgent=True))
    refiner.serve(idle_s=0)
    assert join().abs().sum() > 0


def test_a_step_larger_than_the_mailbox_is_refused(residuals):
    with pytest.raises(ValueError, match="does not fit the mailbox"):
        post(make_device(*residuals), *request(65, urgent=False))


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_many_threads_meet_only_a_few_times_a_request_and_change_no_bit(rows):
    """At r = 2 of DeepSeek-V3's experts, with a hidden size that is large enough to cut."""
    top_k, width, hidden = 8, 2048, 2048
    residuals = split_experts(np.random.default_rng(0), (top_k, width, hidden), "neuron")[1]
    routing = Routing(torch.arange(top_k).repeat(rows, 1).int(), torch.rand(rows, top_k))
    x, (gate, up) = torch.randn(rows, hidden), torch.rand(2, rows, top_k, width)
    scores = torch.randn(rows, top_k, 3, width).exp()

    def answer(threads):
        host, batch, activations = make_host(threads), batch_with([2.0] * rows), torch.zeros(gate.shape)
        refiner = _native.Refiner(host.stream)
        refiner.add_layer(0, tuple(map(host.hold_experts, residuals)))
        device = CpuDevice(make_host(1), private_mailbox(MailboxShape(rows, top_k, width, hidden)), refiner)
        refinement = device.cpu.submit_refinement(0, x, routing, gate, up, scores, batch.thresholds[0], batch, stages=2)
        return refinement.join(activations), activations, host.stream

    alone = answer(1)
    for threads in (64, 128):
        out, activations, stream = answer(threads)
        assert torch.equal(out, alone[0])
        assert torch.equal(activations, alone[1])
        assert stream.jobs == (5 if rows == 40 else 3)  # Many rows are also checked and listed in parallel.
        assert stream.tasks >= 5 * threads
