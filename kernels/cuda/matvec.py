"""Products with a few rows, whose speed is that of reading the weights.

Levels are multiplied with int8 inputs by dp4a, and floats with float32 inputs.

The terms *job* and *item* are defined in products.py, and *group* in formats/__init__.py.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.cuda.ptx import dot_quads
from rapidmoe.kernels.device import Routing

_THREADS = 128  # A program has this many threads.
# A multiprocessor has room for four programs whose threads have the first number of registers, or three of the second.
_REGISTERS = 128
_REGISTERS_FOR_EIGHT_ROWS = 168


class Inputs(NamedTuple):
    """Holds the inputs of a product, in the order of the unpacked weights.

    Attributes:
        values: [inputs, columns] of floats or of int8. For `matvec`, a group's inputs are eight words. An input holds
            every group's first word, then every group's second, and so on, so that a warp's loads are coalesced.
        scales: [inputs, groups], if the values are int8.
    """

    values: Tensor
    scales: Tensor | None


def matvec(x: Inputs, stack: Packed, out: Tensor, *, rows: int, routing: Routing | None) -> None:
    """Multiplies each of `rows` rows by its jobs' matrices of the stack, into `out` [rows x jobs, outputs].

    A row's job j uses matrix j or, with a `routing`, the matrix of its j-th routed expert. x has one input for each
    item or one for each row.
    """
    items, outputs = out.shape
    # Rows seldom share an expert, so every routed item is a job of its own.
    job_rows = 1 if routing else rows

    # A thread takes one group of several outputs, so that many loads are in flight and share the thread's inputs.
    # A lone matrix fills the GPU only if each program takes few outputs, so its programs are wide instead.
    groups_at_once = min(triton.next_power_of_2(stack.groups), 32 if routing else _THREADS)
    if routing and not stack.format.many_registers:
        outputs_per_thread = 8
    elif job_rows < 4:
        outputs_per_thread = 4
    else:
        outputs_per_thread = 2
    outputs_per_program = _THREADS // groups_at_once * outputs_per_thread

    _stream_rows[triton.cdiv(outputs, outputs_per_program), items // job_rows](
        x=x.values if stack.format.floats else x.values.view(torch.int32),
        x_scales=x.scales,
        words=stack.words,
        block_scales=stack.block_scales,
        table=stack.table,
        row_scales=stack.row_scales,
        experts=routing.experts if routing else None,
        routing_weights=routing.weights if routing else None,
        out=out,
        items_per_input=items // len(x.values),
        outputs=outputs,
        out_stride=out.stride(0),
        groups=stack.groups,
        stride=stack.stride,
        block_scales_stride=stack.block_scales_stride,
        unpack=stack.format.unpack,
        FLOATS=stack.format.floats,
        OFFSET=stack.format.offset,
        ROWS=job_rows,
        OUTPUTS=outputs_per_program,
        GROUPS=groups_at_once,
        maxnreg=_REGISTERS if job_rows < 8 else _REGISTERS_FOR_EIGHT_ROWS,
    )


@triton.jit(
    do_not_specialize=["items_per_input", "outputs", "out_stride", "groups", "block_scales_stride"],
    do_not_specialize_on_alignment=["out"],
)
def _stream_rows(
    x: tl.tensor,
    x_scales: tl.tensor,
    words: tl.tensor,
    block_scales: tl.tensor,
    table: tl.tensor,
    row_scales: tl.tensor,
    experts: tl.tensor,
    routing_weights: tl.tensor,
    out: tl.tensor,
    items_per_input: tl.tensor,
    outputs: tl.tensor,
    out_stride: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    block_scales_stride: tl.tensor,
    unpack: tl.constexpr,
    FLOATS: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Computes OUTPUTS outputs of one job for all its rows, walking along the matrix GROUPS groups at a time."""
    job = tl.program_id(1)
    jobs = tl.num_programs(1)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    matrix = job
    end_group = groups
    if experts is not None:
        matrix = tl.load(experts + job)
        end_group = tl.where(tl.load(routing_weights + job) != 0, groups, 0)  # An expert of weight 0 is not read.
    words += matrix.to(tl.int64) * stride
    if block_scales is not None:
        block_scales += matrix.to(tl.int64) * block_scales_stride

    # Past an edge it reads the last row or group again, which is cheaper than masks.
    lane = tl.arange(0, OUTPUTS * GROUPS)
    lane_row = tl.minimum(tl.program_id(0) * OUTPUTS + lane // GROUPS, outputs - 1)
    sums = ()
    for _ in tl.static_range(ROWS):
        sums += (tl.zeros((OUTPUTS * GROUPS,), tl.float32),)

    for first_group in range(0, end_group, GROUPS):
        lane_group = tl.minimum(first_group + lane % GROUPS, groups - 1)
        unpacked = unpack(words, block_scales, table, lane_row, lane_group, groups)
        unclamped_group = first_group + tl.arange(0, GROUPS)
        group = tl.minimum(unclamped_group, groups - 1)
        new_sums = ()
        for row in tl.static_range(ROWS):
            input_start = (row * jobs + job) // items_per_input * groups
            x_words = x + 8 * input_start
            if FLOATS:
                product = _dot_floats(unpacked, x_words, group, groups, OUTPUTS)
                x_scale = 1.0
            else:
                product = _dot_levels(unpacked[0], unpacked[1], x_words, group, groups, OFFSET, OUTPUTS)
                x_scale = tl.load(x_scales + input_start + group)
            new_sums += (sums[row] + product * _repeat(tl.where(unclamped_group < groups, x_scale, 0.0), OUTPUTS),)
        sums = new_sums

    for row in tl.static_range(ROWS):
        total = tl.sum(tl.reshape(sums[row], (OUTPUTS, GROUPS)), 1)
        if row_scales is not None:
            total *= tl.load(
                row_scales + matrix * outputs + output, mask=(output < outputs) & (end_group > 0), other=0.0
            )
        tl.store(out + (row * jobs + job) * out_stride + output, total, mask=output < outputs)


@triton.jit
def _dot_floats(
    weights: tl.tuple, x: tl.tensor, group: tl.tensor, groups: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Returns the product of a group of floats with their float32 inputs."""
    total = tl.zeros(weights[0].shape, tl.float32)
    for i in tl.static_range(8):
        total += weights[i].to(tl.float32) * _repeat(tl.load(x + (i * groups + group)), OUTPUTS)
    return total


@triton.jit
def _dot_levels(
    quads: tl.tuple,
    scales: tl.tuple,
    x_quads: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    OFFSET: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns the product of a group of quantized weights with their int8 inputs."""
    first_half = _dot_half(quads[:4], scales[0::2], x_quads, group, groups, OFFSET, OUTPUTS)
    second_half = _dot_half(quads[4:], scales[1::2], x_quads + 4 * groups, group, groups, OFFSET, OUTPUTS)
    return first_half + second_half


@triton.jit
def _dot_half(
    quads: tl.tuple,
    scale_and_minimum: tl.tuple,
    x_quads: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    OFFSET: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns the product of half a group, which is 16 weights, with their int8 inputs.

    `scale_and_minimum` has only a scale if the format has no minimum. The offset and the minimum are the same for all
    16 weights, so each is multiplied once by the sum of the inputs.
    """
    inputs = ()
    input_sum = tl.zeros(group.shape, tl.int32)
    for i in tl.static_range(4):
        inputs += (tl.load(x_quads + (i * groups + group)),)
        if OFFSET or len(scale_and_minimum) == 2:
            input_sum = dot_quads(inputs[i], 0x01010101, input_sum)

    total = _repeat(-OFFSET * input_sum, OUTPUTS)
    for i in tl.static_range(4):
        total = dot_quads(quads[i], _repeat(inputs[i], OUTPUTS), total)
    scaled = total.to(tl.float32) * scale_and_minimum[0]
    if len(scale_and_minimum) == 2:
        scaled -= _repeat(input_sum.to(tl.float32), OUTPUTS) * scale_and_minimum[1]
    return scaled


@triton.jit
def _repeat(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Returns a flat tensor of TIMES copies of `values`, one after another."""
    return tl.reshape(tl.broadcast_to(values[None, :], (TIMES, values.shape[0])), (TIMES * values.shape[0],))
