"""Whole experts in GGUF's block types. The reference reads them through `gguf.dequantize`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rapidmoe.moe.paper import PaperExperts
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K, Q8_0
from rapidmoe.weights.quant_types import QUANT_TYPES

from support.kernels import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    assert_same_bits_in_any_batch,
    batch_with,
    error,
    largest_blocks,
    make_device,
    random_blocks,
    random_gating,
    random_routing,
    whole_numbers,
)

each_type = pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
few_and_many_rows = pytest.mark.parametrize("rows", [1, 3, 39])
BASE, RESIDUALS = random_blocks(IQ1_M, IQ1_M), random_blocks(Q2_K, Q4_K, seed=1)


def split_layer(threads):
    device = make_device(RESIDUALS, threads)
    return PaperExperts(device=device, layer=0, base=device.experts.load_base(BASE))


@each_type
@few_and_many_rows
@pytest.mark.parametrize("size", [1.0, -1e-3], ids=["plain scales", "negative subnormal scales"])
def test_products_are_exactly_those_of_the_weights_that_gguf_decodes(isa, reference, kind, rows, size):
    device, blocks, routing = make_device(), random_blocks(kind, kind, size=size), random_routing(rows)
    held, floats = device.experts.load_base(blocks), reference.experts.load_base(blocks)
    x, activations = (
        whole_numbers(rows, HIDDEN, block=16),
        whole_numbers(rows, TOP_K, 208, block=16)[..., :WIDTH].contiguous(),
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


@each_type
def test_the_largest_levels_and_inputs_overflow_no_sum(isa, reference, kind):
    device, blocks = make_device(), largest_blocks(kind)
    x, routing = torch.full((2, HIDDEN), 1e5), random_routing(2)
    found, expected = (d.experts.base_gate_up(x, routing, d.experts.load_base(blocks)) for d in (device, reference))
    assert error(torch.cat(found), torch.cat(expected)) < 1e-5


@few_and_many_rows
@pytest.mark.parametrize("threshold", [0.0, 0.25, 0.4, float("inf")])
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
    assert torch.equal(batch.refined, (routing.weights >= threshold).sum(1).int() * WIDTH)
    reference.cpu.add_layer(0, reference.experts.load_base(RESIDUALS))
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
    device, routing, (gate, up, scores) = make_device(RESIDUALS), random_routing(1), torch.rand(3, 1, TOP_K, WIDTH)
    refinement = device.cpu.submit_refinement(
        0, torch.ones(1, HIDDEN), routing, gate, up, scores, torch.tensor([0.5]), batch_with([0.5])
    )
    with pytest.raises(RuntimeError, match="malformed"):
        refinement.join(gate)


@pytest.mark.parametrize("kinds", [(Q8_0, Q4_K, Q8_0), (Q4_K, Q8_0, Q4_K)], ids=["Q8_0 first", "Q4_K first"])
def test_gate_and_up_may_take_their_inputs_in_different_formats(isa, reference, kinds):
    blocks = synthetic.block_experts(np.random.default_rng(0), (EXPERTS, WIDTH, HIDDEN), kinds)
    x, routing = whole_numbers(5, HIDDEN, block=16), random_routing(5)
    found, expected = (
        d.experts.base_gate_up(x, routing, d.experts.load_base(blocks)) for d in (make_device(), reference)
    )
    assert error(torch.cat(found), torch.cat(expected)) < 5e-6


def test_bytes_that_are_not_of_their_type_are_refused():
    with pytest.raises(ValueError, match="203 weights of Q4_K take 144 bytes, not 56"):
        replace(BASE.down, kind=Q4_K)
