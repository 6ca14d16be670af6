"""Whole numbers survive rounding to int8 and to bf16, so a kernel has little excuse for any error on them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rapidmoe.convert.codebooks import BASE, RESIDUAL
from rapidmoe.gpu_worker.selftest.check import worst_error
from rapidmoe.kernels.cuda import products
from rapidmoe.kernels.device import Routing
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import IQ1_M, Q4_K, BlockExperts, quantize_matrix
from rapidmoe.weights.quant_types import QUANT_TYPES

from support.cuda import results
from support.kernels import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    linear_by_gguf,
    random_blocks,
    random_experts,
    random_routing,
    whole_numbers,
)

pytestmark = pytest.mark.cuda
CODES = {"base codes": random_experts(BASE), "residual codes": random_experts(RESIDUAL)}
BASES = CODES | {kind.name: random_blocks(kind, kind) for kind in QUANT_TYPES}
each_format = pytest.mark.parametrize("base", BASES.values(), ids=BASES)
BF16 = 4e-3  # a weight times its block's scale is rounded for the tensor cores


def linear(device, x, blocks):
    return device.dense.linear(x, device.dense.load_matrix(blocks))


def gate_up(device, x, routing, base):
    return device.experts.base_gate_up(x, routing, device.experts.load_base(base))


def down(device, activations, routing, base):
    return device.experts.base_down(activations, routing, device.experts.load_base(base))


def full_scale(*shape):
    """Every value is the largest, so it is exact in whatever order a format groups them."""
    return torch.randn(shape).sign() * 127 / 64


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 32, 1), (1, 4384, 13), (3, 352, 77), (8, 96, 35), (9, 32, 1), (70, 352, 77)]
)
def test_linear_matches_its_reference(device, reference, rows, inputs, outputs):
    # The smallest rows have subnormal fp16 scales.
    weights = torch.randn(outputs, inputs) * torch.logspace(0, -4, outputs)[:, None]
    operands = whole_numbers(rows, inputs, block=32), quantize_matrix(weights.numpy())
    (found,), (expected,) = (results(d, linear, *operands) for d in (device, reference))
    sizes = weights.norm(dim=1)
    torch.testing.assert_close(found / sizes, expected / sizes, atol=2e-5 if rows <= 8 else 3 * BF16, rtol=0)


@pytest.mark.parametrize("rows", [1, 5, 21])
def test_linear_gives_each_head_its_own_matrix_and_takes_a_view(device, reference, rows):
    operands = whole_numbers(rows, 5, 96, block=32), quantize_matrix(torch.randn(3 * 48, 96).numpy())
    found, expected = (
        results(d, lambda d, x, blocks: linear(d, x[:, 2:], blocks), *operands) for d in (device, reference)
    )
    assert worst_error(found, expected) < (1e-6 if rows <= 8 else BF16)


@pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("rows", "heads", "inputs"),
    [
        (1, 2, 352),
        (9, 2, 352),
        pytest.param(1, 1, 4384, marks=pytest.mark.sweep),
        pytest.param(3, 3, 96, marks=pytest.mark.sweep),
        pytest.param(8, 1, 512, marks=pytest.mark.sweep),
        pytest.param(70, 1, 512, marks=pytest.mark.sweep),
    ],
)
def test_linear_multiplies_by_the_weights_that_gguf_decodes(device, kind, rows, heads, inputs):
    matrix = synthetic.matrix(np.random.default_rng(0), heads * 16, inputs, kind)
    x = whole_numbers(rows, heads, inputs, block=32)
    expected = linear_by_gguf(x, matrix, weight_dtype=torch.float32 if rows <= products.FEW_ROWS else torch.bfloat16)
    assert worst_error(results(device, linear, x, matrix), [expected]) < 5e-6


@pytest.mark.parametrize("rows", [2, 9])
def test_linear_neither_saturates_nor_overflows_half_precision(device, rows):
    blocks = quantize_matrix(np.full((16, 1024), -127, np.float32))
    assert results(device, linear, torch.full((rows, 1024), 2.0**20), blocks)[0] == pytest.approx(
        -127 * 2**30, rel=1e-5
    )


@each_format
@pytest.mark.parametrize("rows", [3, 41])
def test_gate_and_up_match_their_reference_and_skip_experts_of_no_weight(device, reference, base, rows):
    x, routing = full_scale(rows, HIDDEN), random_routing(rows)
    routing.weights[0, 1] = 0
    found, expected = (results(d, gate_up, x, routing, base) for d in (device, reference))
    assert worst_error(found, expected) < (BF16 if rows > 8 and isinstance(base, BlockExperts) else 2e-6)
    assert not found[0][0, 1].any()


@each_format
@pytest.mark.parametrize("rows", [3, 41])
def test_down_matches_its_reference_on_heavy_tailed_activations(device, reference, base, rows):
    activations, routing = torch.randn(rows, TOP_K, WIDTH) ** 3, random_routing(rows)
    routing.weights[0, 1] = 0
    found, expected = (results(d, down, activations, routing, base) for d in (device, reference))
    of_few_rows, roundings = (0.015, 2) if isinstance(base, BlockExperts) else (2e-4, 1)  # the activation is one
    assert worst_error(found, expected) < (roundings * BF16 if rows > 8 else of_few_rows)


@pytest.mark.parametrize("recipe", ["neuron", "paper"])
def test_experts_longer_and_wider_than_a_program_match_their_reference(device, reference, recipe):
    base, _ = split_experts(np.random.default_rng(0), (2, 261, 1280), recipe)
    routing = random_routing(1)._replace(experts=torch.ones(1, 1, dtype=torch.int32), weights=torch.ones(1, 1))
    for run, x in ((gate_up, full_scale(1, 1280)), (down, full_scale(1, 1, 261))):
        assert worst_error(*(results(d, run, x, routing, base) for d in (device, reference))) < 1e-4


def test_the_largest_codes_and_activations_overflow_no_sum(device, reference):
    blank = synthetic.coded_experts(np.random.default_rng(0), (EXPERTS, 1024, 256), BASE.entries)
    base = replace(blank, codebook=np.full_like(BASE.entries, 31), down=blank.down * 0)
    base.down_scales[:] = 1
    operands = torch.full((1, TOP_K, 1024), 1e5), random_routing(1), base
    assert worst_error(*(results(d, down, *operands) for d in (device, reference))) < 1e-5


def far_apart(stack):
    """The last matrix lies past 2^31 words, let alone bytes. What is between is never touched."""
    stride = 2**29 + 64
    room = stack.words.new_empty(len(stack.words) * stride - 2**28)
    return replace(
        stack, words=room.as_strided(stack.words.shape, (stride, *stack.words.stride()[1:])).copy_(stack.words)
    )


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("recipe", ["neuron", "paper", "Q8_0"])
def test_matrices_past_two_gigabytes_are_found(device, recipe, rows):
    random, x, routing = np.random.default_rng(0), torch.randn(rows, 256), random_routing(rows)
    routing.experts[0] = torch.tensor([4, 1, 0])

    def run(device, x, routing, place):
        if recipe == "Q8_0":
            matrix = device.dense.load_matrix(blocks)
            stack = place(matrix.split_rows(EXPERTS))
            return products.routed(x[:, None], routing, stack, weighted=False)
        near = device.experts.load_base(base)
        gate, _ = device.experts.base_gate_up(x, routing, replace(near, inward=[place(*near.inward)]))
        return device.experts.base_down(
            device.dense.activate(gate, gate, 1), routing, replace(near, down=place(near.down))
        )

    blocks, (base, _) = (
        synthetic.matrix(random, EXPERTS * 16, 256),
        split_experts(random, (5, 20, 256), recipe),
    )
    near, far = (results(device, run, x, routing, place)[0] for place in (lambda stack: stack, far_apart))
    assert near.abs().min() > 0
    assert torch.equal(near, far)


def test_gate_and_up_may_have_different_types(device, reference):
    base = synthetic.block_experts(np.random.default_rng(0), (EXPERTS, 20, 256), (Q4_K, IQ1_M, Q4_K))
    operands = full_scale(2, 256), random_routing(2), base
    assert worst_error(*(results(d, gate_up, *operands) for d in (device, reference))) < 2e-6


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("recipe", ["neuron", "paper"])
def test_the_slot_of_an_expert_of_no_weight_may_hold_anything(device, recipe, rows):
    def run(device, x, routing):
        base = device.experts.new_base(stored.format, 2)
        device.experts.fill_base(base, 1, stored.planes(0))
        for plane in base.planes:
            plane[0].fill_(torch.nan if plane.is_floating_point() else -1 if plane.is_signed() else 255)
        gate, up = device.experts.base_gate_up(x, routing, base)
        scores = device.experts.score_neurons(gate, up, routing, base, 1.0, 1.0) if recipe == "neuron" else ()
        return device.experts.base_down(device.dense.activate(gate, up, 1.0), routing, base), *scores

    stored, _ = split_experts(np.random.default_rng(0), (1, 20, 256), recipe)
    routing = Routing(torch.tensor([[0, 1, 0]] * rows, dtype=torch.int32), torch.tensor([[0.0, 1.0, 0.0]] * rows))
    assert all(each.isfinite().all() and each.any() for each in results(device, run, torch.randn(rows, 256), routing))
