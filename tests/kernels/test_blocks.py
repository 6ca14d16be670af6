"""Whole experts in GGUF's block types. The reference reads them through `gguf.dequantize`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rapidmoe.kernels.stages import NEURON_COST
from rapidmoe.moe.paper import PaperExperts
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.quant_types import QUANT_TYPES

from support.kernels import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    assert_same_bits_in_any_batch,
    batch_with,
    error,
    make_device,
    random_blocks,
    random_gating,
    random_routing,
    unrounded_by_any_type,
    whole_numbers,
)

each_type = pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
few_and_many_rows = pytest.mark.parametrize("rows", [1, 3, 39])
BASE, RESIDUALS = random_blocks(IQ1_M, IQ1_M), random_blocks(Q2_K, Q4_K, seed=1)


def split_layer(threads):
    device = make_device(RESIDUALS, threads=threads)
    return PaperExperts(device=device, layer=0, base=device.experts.load_base(BASE))


@each_type
@pytest.mark.parametrize(
    ("rows", "size"),
    [
        (1, 1.0),
        (3, -1e-3),
        (39, 1.0),
        *(pytest.param(*case, marks=pytest.mark.sweep) for case in [(1, -1e-3), (3, 1.0), (39, -1e-3)]),
    ],
)
def test_products_are_exactly_those_of_the_weights_that_gguf_decodes(isa, reference, kind, rows, size):
    if size < 0 and kind == Kind.MXFP4:
        size = -size  # Its scale has no sign.
    device, blocks, routing = make_device(), random_blocks(kind, kind, size=size), random_routing(rows)
    held, floats = device.experts.load_base(blocks), reference.experts.load_base(blocks)
    x, activations = (
        unrounded_by_any_type(rows, HIDDEN),
        unrounded_by_any_type(rows, TOP_K, 208)[..., :WIDTH].contiguous(),
    )
    assert (
        error(
            torch.cat(device.experts.base_gate_up(x, routing, held)),
            torch.cat(reference.experts.base_gate_up(x, routing, floats)),
        )
        < 5e-6
    )
    assert (
        error(
            device.experts.base_down(activations, routing, held),
            reference.experts.base_down(activations, routing, floats),
        )
        < 5e-6
    )


@few_and_many_rows
@pytest.mark.parametrize("threshold", [0.0, 0.25, pytest.param(0.4, marks=pytest.mark.sweep), float("inf")])
def test_critical_experts_are_base_plus_residual_with_the_cpus_down_and_the_rest_are_base(
    isa, reference, rows, threshold
):
    x, gating, batch = whole_numbers(rows, HIDDEN, block=16), random_gating(), batch_with([threshold] * rows)
    routing = reference.experts.route(x, gating)
    rough, held = reference.experts.load_base(BASE).vectors, reference.experts.load_base(RESIDUALS).vectors
    fine = torch.cat([rough[:, :, :2] + held[:, :, :2], held[:, :, 2:]], 2)
    expected = torch.zeros_like(x)
    for row, slot in np.ndindex(rows, TOP_K):
        expert, weight = routing.experts[row, slot], routing.weights[row, slot]
        gate, up, down = (fine if weight >= threshold else rough)[expert].unbind(1)
        expected[row] += weight * (torch.nn.functional.silu(gate @ x[row]) * (up @ x[row])) @ down
    assert error(split_layer(threads=3)(x, gating, batch), expected) < 0.015
    assert torch.equal(batch.refined, (routing.weights >= threshold).sum(1).int() * WIDTH * NEURON_COST)
    reference.cpu.add_layer(0, [reference.experts.load_base(RESIDUALS)])
    assert (
        error(
            PaperExperts(device=reference, layer=0, base=reference.experts.load_base(BASE))(x, gating, batch), expected
        )
        < 1e-4
    )


def test_a_row_gets_the_same_bits_whatever_its_batch_and_thread_count(isa):
    assert_same_bits_in_any_batch(split_layer, thresholds=torch.rand(39) / 2)


def test_a_nan_stays_in_its_own_row_and_step(isa):
    layer, x = split_layer(threads=2), torch.randn(12, HIDDEN)
    x[5, 7] = float("nan")
    gating = random_gating()
    assert layer(x, gating, batch_with([0.3] * 12)).isfinite().all(1).tolist() == [row != 5 for row in range(12)]
    assert layer(x.nan_to_num(), gating, batch_with([0.3] * 12)).isfinite().all()


def test_part_of_an_expert_is_refused():
    device, routing, (gate, up) = make_device(RESIDUALS), random_routing(1), torch.rand(2, 1, TOP_K, WIDTH)
    scores = torch.rand(1, TOP_K, 3, WIDTH)
    refinement = device.cpu.submit_refinement(
        0, torch.ones(1, HIDDEN), routing, gate, up, scores, torch.tensor([0.5]), batch_with([0.5])
    )
    with pytest.raises(RuntimeError, match="malformed"):
        refinement.join(gate)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("kinds", "width", "hidden"),
    [
        ((Kind.F16, Kind.Q4_0, Kind.BF16), 77, 96),
        ((Kind.Q5_1, Kind.F32, Kind.NVFP4), 192, 352),
        ((Kind.NVFP4, Kind.Q2_0, Kind.MXFP4), 96, 320),
    ],
    ids=["floats first", "floats second", "blocks of 64"],
)
def test_an_expert_may_mix_types_and_need_only_fill_their_blocks(isa, reference, kinds, width, hidden, rows):
    blocks, routing = (
        synthetic.block_experts(np.random.default_rng(0), (EXPERTS, width, hidden), kinds),
        random_routing(rows),
    )
    x, activations = unrounded_by_any_type(rows, hidden), unrounded_by_any_type(rows, TOP_K, 192)[..., :width]
    results = []
    for experts in (make_device().experts, reference.experts):
        base = experts.load_base(blocks)
        results.append(
            [*experts.base_gate_up(x, routing, base), experts.base_down(activations.contiguous(), routing, base)]
        )
    assert max(map(error, *results)) < 5e-6


def test_an_expert_whose_planes_do_not_fit_its_slot_is_refused():
    experts, planes = make_device().experts, BASE.planes(0)
    base = experts.new_base(BASE.format, slots=2)
    with pytest.raises(ValueError, match="does not have the matrix's shape"):
        experts.fill_base(base, 0, RESIDUALS.planes(0))
    with pytest.raises(ValueError, match="must have 203 rows, not 16"):
        experts.fill_base(base, 0, [plane[:16] for plane in planes])
    with pytest.raises(IndexError, match="no such matrix"):
        experts.fill_base(base, 2, planes)


def test_bytes_that_are_not_of_their_type_are_refused():
    with pytest.raises(ValueError, match="203 weights of Q4_K take 144 bytes, not 56"):
        replace(BASE.down, kind=Q4_K)
