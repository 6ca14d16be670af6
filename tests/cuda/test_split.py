"""Selection, and whole MoE layers, with the C++ refiner behind the mailbox."""

import numpy as np
import pytest
import torch

from rapidmoe.convert.codebooks import BASE
from rapidmoe.gpu_worker.selftest.check import worst_error
from rapidmoe.moe.neuron import NeuronExperts
from rapidmoe.moe.paper import PaperExperts
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.shm.mailbox import MailboxShape

from support.cuda import only_simulated, refined_by_a_thread, results
from support.kernels import (
    EXPERTS,
    HIDDEN,
    SHAPE,
    TOP_K,
    WIDTH,
    batch_with,
    random_experts,
    random_gating,
    random_routing,
    random_stages,
    whole_numbers,
)

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("recipe", "width", "hidden"), [("neuron", 1101, 256), ("neuron", 7, 4352), ("paper", 203, 256)]
)
def test_the_refiner_gets_exactly_what_reaches_the_threshold_at_every_density(gpu, reference, recipe, width, hidden):
    def run(device, x, routing, gate, up, scores, batch):
        activations = device.dense.activate(gate, up, 1.15)
        refinement = device.cpu.submit_refinement(
            0, x, routing, gate, up, scores, batch.thresholds[0], batch, len(residuals), 1.05
        )
        return refinement.join(activations), activations, batch.refined

    _, residuals = split_experts(np.random.default_rng(0), (EXPERTS, width, hidden), recipe)
    reference.cpu.add_layer(0, list(map(reference.experts.load_base, residuals)))
    batch = batch_with([0, 0.1, 0.99, torch.inf, 0.25])
    scores = torch.rand(5, TOP_K, 3, width) if recipe == "neuron" else torch.rand(5, TOP_K)
    operands = whole_numbers(5, hidden, block=16), random_routing(5), *torch.randn(2, 5, TOP_K, width), scores, batch
    with refined_by_a_thread(gpu, MailboxShape(5, TOP_K, width, hidden), [residuals]) as device:
        found, expected = (results(d, run, *operands) for d in (device, reference))
    assert worst_error(found[1:], expected[1:]) < 1e-5
    assert worst_error(found[:1], expected[:1]) < 0.02 * len(residuals) ** 0.5


def test_down_before_and_after_the_join_adds_up_to_down_in_one_pass(device, reference):
    def run(device, x, routing, gate, up, batch):
        base = device.experts.load_base(random_experts(BASE))
        activations, scores = device.experts.score_vectors(gate, up, routing, base, 1e5, 1.15)
        refinement = device.cpu.submit_refinement(0, x, routing, gate, up, scores, batch.thresholds[0], batch)
        begun = device.experts.begin_down(activations, routing, base, refinement)
        refinement.join(activations)
        zeros = torch.zeros_like(x)
        out = device.experts.finish_down(
            activations, routing, base, begun, from_cpu=zeros, signs=zeros[0] + 1, onto=zeros
        )
        whole = device.experts.rotate(out, zeros[0] + 1)
        return scores, whole, *([begun.parts.sum(1)] if begun else [])

    reference.cpu.add_layer(0, list(map(reference.experts.load_base, random_stages())))
    operands = whole_numbers(3, HIDDEN, block=16), random_routing(3), *torch.randn(2, 3, TOP_K, WIDTH)
    found, expected = (results(d, run, *operands, batch_with([0, 3e-4, torch.inf])) for d in (device, reference))
    _, whole, begun = found
    assert worst_error(found[:2], expected) < 2e-4
    assert not begun[0].any()
    assert 0.05 < begun[1].norm() / whole[1].norm() < 0.95
    assert worst_error([begun[2]], [whole[2]]) < 1e-4


def layer_on(device, recipe, base):
    if recipe == "paper":
        return PaperExperts(device=device, layer=0, base=device.experts.load_base(base))
    return NeuronExperts(
        device=device,
        layer=0,
        base=device.experts.load_base(base),
        stages=2,
        rough_gain=1.15,
        vector_gain=1.05,
        noise=1e5,
        signs=device.upload(torch.arange(HIDDEN).cos().sign()),
        kept_owners=device.upload(torch.tensor([0, 3], dtype=torch.int32)),
        kept_vectors=device.upload(torch.eye(3, HIDDEN).repeat(2, 1, 1)),
    )


@pytest.mark.parametrize("recipe", ["neuron", "paper"])
@pytest.mark.parametrize("rows", [3, 10])
def test_a_nan_stays_in_its_own_row_and_is_not_rounded_away(gpu, recipe, rows):
    base, residuals = split_experts(np.random.default_rng(0), (EXPERTS, 20, HIDDEN), recipe)
    x, batch = torch.randn(rows, HIDDEN), batch_with([torch.inf, torch.inf] + [0.0] * (rows - 2))
    x[1:3, 7] = torch.nan
    with refined_by_a_thread(gpu, MailboxShape(rows, TOP_K, 20, HIDDEN), [residuals]) as device:
        (out,) = results(device, lambda d, *operands: layer_on(d, recipe, base)(*operands), x, random_gating(), batch)
    assert out.isfinite().all(1).tolist() == [row not in (1, 2) for row in range(rows)]


@only_simulated
@pytest.mark.parametrize(
    ("recipe", "before", "overlap"),
    [
        ("neuron", ["_stream_rows", "_score"], ["_stream_down", "_kept_neurons", "_activate"]),
        ("paper", ["_choose", "_stream_rows"], ["_stream_rows", "_activate", "_stream_rows", "_activate"]),
    ],
)
def test_the_gpu_has_work_between_the_request_and_the_one_join(gpu, simulation, recipe, before, overlap):
    def run(device, *operands):
        return layer_on(device, recipe, base)(*operands, lambda out: device.dense.activate(out, out, 1))

    base, residuals = split_experts(np.random.default_rng(0), (EXPERTS, 20, HIDDEN), recipe)
    with refined_by_a_thread(gpu, MailboxShape(1, TOP_K, 20, HIDDEN), [residuals]) as device:
        results(device, run, torch.randn(1, HIDDEN), random_gating(), batch_with([0.0]))
    order = [name for name in simulation.launches if name in {*before, *overlap, "_select", "_join"}]
    assert order[: order.index("_join")] == [*before, "_select", *overlap]
    assert order.count("_join") == 1


def test_a_step_larger_than_the_mailbox_is_refused(device):
    rows = SHAPE.rows + 1
    gate = torch.ones(rows, TOP_K, WIDTH)
    with pytest.raises(ValueError, match="does not fit the mailbox"):
        device.cpu.submit_refinement(
            0, torch.ones(rows, HIDDEN), random_routing(rows), gate, gate, gate, gate, batch_with([0.0])
        )
