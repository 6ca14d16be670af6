"""Whole numbers survive rounding to int8 and to bf16, so a kernel has little excuse for any error on them."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from rapidmoe.convert.codebooks import BASE, FIRST_STAGE, SECOND_STAGE
from rapidmoe.gpu_worker.selftest.check import worst_error
from rapidmoe.kernels.cuda import products
from rapidmoe.kernels.device import Routing
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import BlockExperts, MixedMatrix, QuantMatrix, quantize_matrix
from rapidmoe.weights.kinds import FLOAT_KINDS, Kind
from rapidmoe.weights.planes import expert_bytes, laid_out
from rapidmoe.weights.quant_types import QUANT_TYPES

from support.cuda import only_simulated, results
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
CODES = {
    "base codes": random_experts(BASE),
    "first stage": random_experts(FIRST_STAGE),
    "second stage": random_experts(SECOND_STAGE),
}
# Experts use the same kernels as dense matrices. Between them, these types have every kind of plane, table and input.
SAMPLE_KINDS = (Kind.IQ1_M, Kind.Q2_K, Kind.Q4_K, Kind.Q5_K, Kind.Q6_K, Kind.Q8_0, Kind.MXFP4, Kind.NVFP4, Kind.F16)
each_format = pytest.mark.parametrize(
    "format",
    [*CODES, *(kind if kind in SAMPLE_KINDS else pytest.param(kind, marks=pytest.mark.sweep) for kind in QUANT_TYPES)],
    ids=lambda format: getattr(format, "name", format),
)
BF16 = 4e-3  # a weight times its block's scale is rounded for the tensor cores
TF32 = 1e-3


def experts_in(format):
    return CODES[format] if format in CODES else random_blocks(format, format)


def linear(device, x, blocks):
    return device.dense.linear(x, device.dense.load_matrix(blocks))


def gate_up(device, x, routing, base):
    return device.experts.base_gate_up(x, routing, device.experts.load_base(base))


def down(device, activations, routing, base):
    return device.experts.base_down(activations, routing, device.experts.load_base(base))


def weight_dtype(kind, rows):
    """Many rows multiply quantized weights in bf16. NVFP4's fit it, because the row's scale is applied afterwards."""
    rounded = rows > products.FEW_ROWS and kind not in (*FLOAT_KINDS, Kind.NVFP4)
    return torch.bfloat16 if rounded else torch.float32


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


def linear_cases():
    """Every type is tried on the decode kernel. The prefill kernel unpacks it with the same function."""
    for kind in QUANT_TYPES:
        quick = [(1, 2, 352), (9, 2, 352)] if kind in SAMPLE_KINDS else [(1, 2, 352)]
        for shape in [(1, 2, 352), (9, 2, 352), (1, 1, 4384), (3, 3, 96), (8, 1, 512), (70, 1, 512)]:
            marks = [] if shape in quick else [pytest.mark.sweep]
            yield pytest.param(kind, *shape, marks=marks, id=f"{kind.name}-{shape}")


@pytest.mark.parametrize(("kind", "rows", "heads", "inputs"), list(linear_cases()))
def test_linear_multiplies_by_the_weights_that_gguf_decodes(device, kind, rows, heads, inputs):
    matrix = synthetic.matrix(np.random.default_rng(0), heads * 16, inputs, kind)
    x = whole_numbers(rows, heads, inputs, block=32)
    tolerance = TF32 if rows > products.FEW_ROWS and kind == Kind.F32 else 5e-6
    expected = linear_by_gguf(x, matrix, weight_dtype(kind, rows))
    assert worst_error(results(device, linear, x, matrix), [expected]) < tolerance


def test_a_matrix_that_is_copied_in_pieces_arrives_whole(device, monkeypatch):
    monkeypatch.setattr("rapidmoe.kernels.cuda.packing._ROWS_PER_COPY", 3)
    matrix = synthetic.matrix(np.random.default_rng(0), 16, 512, Kind.Q8_0)
    x = whole_numbers(1, 1, 512, block=32)
    assert worst_error(results(device, linear, x, matrix), [linear_by_gguf(x, matrix)]) < 5e-6


@pytest.mark.parametrize("kind", FLOAT_KINDS, ids=lambda kind: kind.name)
def test_with_few_rows_floats_round_neither_weights_nor_inputs_and_a_row_may_have_any_length(device, kind):
    matrix, x = synthetic.matrix(np.random.default_rng(0), 2 * 16, 333, kind), torch.randn(1, 2, 333)
    assert worst_error(results(device, linear, x, matrix), [linear_by_gguf(x, matrix)]) < 1e-6


def mixed_matrix(*parts):
    random = np.random.default_rng(0)
    return MixedMatrix(tuple(synthetic.matrix(random, rows, 512, kind) for kind, rows in parts))


@pytest.mark.parametrize("rows", [1, 3, 9])
def test_each_part_of_a_mixed_matrix_gives_its_own_columns_also_in_a_graph(device, rows):
    mixed = mixed_matrix((Kind.Q8_0, 67), (Kind.F16, 4), (Kind.NVFP4, 1), (Kind.Q8_0, 30))
    x, matrix = device.upload(torch.zeros(rows, 512)), device.dense.load_matrix(mixed)
    replay = device.capture(lambda: device.dense.linear(x, matrix))
    fresh = whole_numbers(rows, 512, block=32)
    x.copy_(fresh)
    by_part = [linear_by_gguf(fresh[:, None], part, weight_dtype(part.kind, rows))[:, 0] for part in mixed.parts]
    torch.testing.assert_close(device.download(replay()), torch.cat(by_part, 1), atol=2e-5, rtol=0)


@only_simulated
@pytest.mark.parametrize(("rows", "kernel"), [(1, "_stream_rows"), (9, "_multiply_tiles")])
def test_the_quantized_parts_of_a_mixed_matrix_share_one_rounding_of_the_inputs(device, simulation, rows, kernel):
    results(device, linear, torch.randn(rows, 512), mixed_matrix((Kind.Q8_0, 5), (Kind.Q4_K, 4), (Kind.NVFP4, 3)))
    assert simulation.launches == ["_prepare", kernel, kernel, kernel]


def test_a_mixed_matrix_cannot_be_divided_among_heads(device):
    with pytest.raises(ValueError, match="among heads must have one type"):
        results(device, linear, torch.randn(1, 2, 512), mixed_matrix((Kind.Q8_0, 4), (Kind.Q4_K, 4)))


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("kind", [Kind.Q8_0, Kind.F16], ids=lambda kind: kind.name)
def test_linear_neither_saturates_nor_overflows_half_precision(device, kind, rows):
    blocks = QuantMatrix(kind, gguf.quantize(np.full((16, 1024), -127, np.float32), kind).view(np.uint8), 1024)
    assert results(device, linear, torch.full((rows, 1024), 2.0**20), blocks)[0] == pytest.approx(
        -127 * 2**30, rel=1e-5
    )


@each_format
@pytest.mark.parametrize("rows", [3, 41])
def test_gate_and_up_match_their_reference_and_skip_experts_of_no_weight(device, reference, format, rows):
    base, x, routing = experts_in(format), full_scale(rows, HIDDEN), random_routing(rows)
    routing.weights[0, 1] = 0
    found, expected = (results(d, gate_up, x, routing, base) for d in (device, reference))
    assert worst_error(found, expected) < (BF16 if rows > 8 and isinstance(base, BlockExperts) else 2e-6)
    assert not found[0][0, 1].any()


@each_format
@pytest.mark.parametrize("rows", [3, 41])
def test_down_matches_its_reference_on_heavy_tailed_activations(device, reference, format, rows):
    base, activations, routing = experts_in(format), torch.randn(rows, TOP_K, WIDTH) ** 3, random_routing(rows)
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
            (matrix,) = device.dense.load_matrix(blocks)
            stack = place(matrix.split_rows(EXPERTS))
            return products.routed(x[:, None], routing, [stack], weighted=False)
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


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize(
    ("kinds", "width", "hidden"),
    [
        ((Kind.Q4_K, Kind.IQ1_M, Kind.Q4_K), 20, 256),
        ((Kind.MXFP4, Kind.F16, Kind.NVFP4), 64, 288),
        ((Kind.Q8_0, Kind.MXFP4, Kind.F16), 37, 288),
    ],
)
def test_gate_up_and_down_may_have_different_types_and_any_whole_number_of_blocks(
    device, reference, kinds, width, hidden, rows
):
    base = synthetic.block_experts(np.random.default_rng(0), (EXPERTS, width, hidden), kinds)
    routing = random_routing(rows)._replace(weights=torch.full((rows, TOP_K), 0.25))
    for run, x in ((gate_up, full_scale(rows, hidden)), (down, full_scale(rows, TOP_K, width))):
        found, expected = (results(d, run, x, routing, base) for d in (device, reference))
        assert worst_error(found, expected) < (BF16 if rows > 8 else 2e-6)


def test_experts_are_filled_from_planes_that_lie_end_to_end_at_odd_addresses(device):
    def filled_from_a_tray(device, x, routing):
        base = device.experts.new_base(stored.format, 1)
        device.experts.fill_base(base, 0, [plane[0] for plane in planes])
        gate, up = device.experts.base_gate_up(x, routing, base)
        return gate, up, device.experts.base_down(gate, routing, base)

    def loaded(device, x, routing):
        gate, up = gate_up(device, x, routing, stored)
        return gate, up, down(device, gate, routing, stored)

    stored = synthetic.block_experts(np.random.default_rng(0), (1, 5, 96), (Kind.MXFP4, Kind.Q8_0, Kind.NVFP4))
    planes = laid_out(stored.format, np.zeros(expert_bytes(stored.format), np.uint8), 1)
    for target, plane in zip(planes, stored.planes(0), strict=True):
        target[0] = plane
    assert not planes[-1].flags.aligned
    operands = torch.randn(1, 96), Routing(torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))
    assert worst_error(*(results(device, run, *operands) for run in (filled_from_a_tray, loaded))) == 0


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("recipe", ["neuron", "paper", "exact"])
def test_the_slot_of_an_expert_of_no_weight_may_hold_anything(device, recipe, rows):
    def run(device, x, routing):
        base = device.experts.new_base(stored.format, 2)
        device.experts.fill_base(base, 1, stored.planes(0))
        for plane in base.planes:
            plane[0].fill_(torch.nan if plane.is_floating_point() else -1 if plane.is_signed() else 255)
        gate, up = device.experts.base_gate_up(x, routing, base)
        scores = device.experts.score_vectors(gate, up, routing, base, 1.0, 1.0) if recipe == "neuron" else ()
        return device.experts.base_down(device.dense.activate(gate, up, 1.0), routing, base), *scores

    random, shape = np.random.default_rng(0), (1, 20, 256)
    if recipe == "exact":
        stored = synthetic.block_experts(random, shape, (Kind.NVFP4, Kind.F16, Kind.MXFP4))
    else:
        stored, _ = split_experts(random, shape, recipe)
    routing = Routing(torch.tensor([[0, 1, 0]] * rows, dtype=torch.int32), torch.tensor([[0.0, 1.0, 0.0]] * rows))
    assert all(each.isfinite().all() and each.any() for each in results(device, run, torch.randn(rows, 256), routing))
