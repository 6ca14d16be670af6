"""Products with a few rows, by dp4a on int8 inputs. Their speed is that of reading the weights.

The terms *job* and *item* are defined in products.py, and *group* in formats.py.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.cuda.ptx import dot_quads
from rapidmoe.kernels.device import Routing

_THREADS = 128  # A program has this many threads.


class Int8Inputs(NamedTuple):
    """Holds inputs that are rounded to int8, with a scale for each group."""

    quads: Tensor  # int32 [inputs, 8 x groups]: every group's first quad, then every group's second, and so on
    scales: Tensor  # [inputs, groups]


def matvec(x: Int8Inputs, stack: Packed, *, rows: int, jobs: int, routing: Routing | None) -> Tensor:
    """Multiplies each of `rows` rows by `jobs` matrices of the stack, and returns [rows x jobs, outputs].

    Job j uses matrix j. With a `routing`, `rows` is 1 and job j uses the j-th expert of the flattened routing.
    Consecutive items share an input if x has fewer inputs than there are items.
    """
    outputs = stack.words.shape[1]
    out = x.scales.new_empty(rows * jobs, outputs)

    # A thread takes one group of several outputs, so that many loads are in flight and share the thread's inputs.
    # A lone matrix fills the GPU only if each program takes few outputs, so its programs are wide instead.
    groups_at_once = min(triton.next_power_of_2(stack.groups), 32 if routing else _THREADS)
    if routing and not stack.format.many_registers:
        outputs_per_thread = 8
    elif rows < 4:
        outputs_per_thread = 4
    else:
        outputs_per_thread = 2
    outputs_per_program = _THREADS // groups_at_once * outputs_per_thread

    _stream_rows[triton.cdiv(outputs, outputs_per_program), jobs](
        x=x.quads,
        x_scales=x.scales,
        words=stack.words,
        block_scales=stack.block_scales,
        table=stack.table,
        row_scales=stack.row_scales,
        experts=routing.experts if routing else None,
        routing_weights=routing.weights if routing else None,
        out=out,
        items_per_input=len(out) // len(x.quads),
        outputs=outputs,
        groups=stack.groups,
        stride=stack.stride,
        block_scales_stride=stack.block_scales_stride,
        unpack=stack.format.unpack,
        OFFSET=stack.format.offset,
        ROWS=rows,
        OUTPUTS=outputs_per_program,
        GROUPS=groups_at_once,
        maxnreg=128,
    )
    return out


@triton.jit(do_not_specialize=["items_per_input", "outputs", "groups", "block_scales_stride"])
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
    groups: tl.tensor,
    stride: tl.tensor,
    block_scales_stride: tl.tensor,
    unpack: tl.constexpr,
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
        quads, scales = unpack(words, block_scales, table, lane_row, lane_group, groups)
        unclamped_group = first_group + tl.arange(0, GROUPS)
        group = tl.minimum(unclamped_group, groups - 1)
        new_sums = ()
        for row in tl.static_range(ROWS):
            input_start = (row * jobs + job) // items_per_input * groups
            x_quads = x + 8 * input_start
            first_half = _dot_half(quads[:4], scales[0::2], x_quads, group, groups, OFFSET, OUTPUTS)
            second_half = _dot_half(quads[4:], scales[1::2], x_quads + 4 * groups, group, groups, OFFSET, OUTPUTS)
            x_scale = tl.where(unclamped_group < groups, tl.load(x_scales + input_start + group), 0.0)
            new_sums += (sums[row] + (first_half + second_half) * _repeat(x_scale, OUTPUTS),)
        sums = new_sums

    for row in tl.static_range(ROWS):
        total = tl.sum(tl.reshape(sums[row], (OUTPUTS, GROUPS)), 1)
        if row_scales is not None:
            total *= tl.load(
                row_scales + matrix * outputs + output, mask=(output < outputs) & (end_group > 0), other=0.0
            )
        tl.store(out + (row * jobs + job) * outputs + output, total, mask=output < outputs)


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
