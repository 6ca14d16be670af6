"""Products with a few rows, whose speed is that of reading the weights.

Levels are multiplied with int8 inputs by dp4a, and floats with float32 inputs.

The terms *job* and *item* are defined in products.py, and *group* in formats/__init__.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.formats.table import GROUP
from rapidmoe.kernels.cuda.inputs import NO_COPY, Inputs, round_in_registers, rounded_copy, store_rounded
from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.cuda.ptx import dot_quads
from rapidmoe.kernels.device import Routing

_THREADS = 128  # A program has this many threads.
# A multiprocessor has room for four programs whose threads have the first number of registers, or three of the second.
_REGISTERS = 128
_REGISTERS_FOR_EIGHT_ROWS = 168


def matvec(x: Inputs, stack: Packed, out: Tensor, *, rows: int, routing: Routing | None, onto: Tensor | None) -> None:
    """Multiplies each of `rows` rows by its jobs' matrices of the stack, into `out` [rows x jobs, outputs].

    A row's job j uses matrix j or, with a `routing`, the matrix of its j-th routed expert. x has one input for each
    item or one for each row. The first items of the result are added `onto` any that are given.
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
        experts=routing.experts if routing else None,
        routing_weights=routing.weights if routing else None,
        out=out,
        onto=onto,
        rounded=None,
        rounded_scales=None,
        items_per_input=items // len(x.values),
        x_stride=None,
        out_stride=out.stride(0),
        onto_items=0 if onto is None else len(onto),
        onto_stride=0 if onto is None else onto.stride(0),
        **stack.arguments(),
        ROWS=job_rows,
        OUTPUTS=outputs_per_program,
        GROUPS=groups_at_once,
        maxnreg=_REGISTERS if job_rows < 8 else _REGISTERS_FOR_EIGHT_ROWS,
    )


def matvec_by_head(x: Tensor, stack: Packed) -> Tensor:
    """Multiplies each head of one row x [1, heads, inputs] by its quantized matrix, and returns [1, heads x outputs].

    Such matrices are so small that a launch to round their inputs would take as long as the product. So the kernel
    rounds them itself, and it also writes a rounded copy of the result.
    """
    heads = x.shape[1]
    out = x.new_empty(1, heads * stack.rows)
    outputs_per_thread = 4
    # A program has to have whole groups of outputs.
    groups_at_once = min(triton.next_power_of_2(stack.groups), _THREADS * outputs_per_thread // GROUP)
    outputs_per_program = _THREADS // groups_at_once * outputs_per_thread
    fills_programs = stack.rows % outputs_per_program == 0
    _stream_rows[triton.cdiv(stack.rows, outputs_per_program), heads](
        x=x,
        x_scales=None,
        experts=None,
        routing_weights=None,
        out=out,
        onto=None,
        **(rounded_copy(out) if fills_programs else NO_COPY),
        items_per_input=1,
        x_stride=x.stride(1),
        out_stride=stack.rows,
        onto_items=0,
        onto_stride=0,
        **stack.arguments(),
        ROWS=1,
        OUTPUTS=outputs_per_program,
        GROUPS=groups_at_once,
        maxnreg=_REGISTERS,
    )
    return out


@triton.jit(
    do_not_specialize=[
        "items_per_input",
        "outputs",
        "out_stride",
        "onto_items",
        "onto_stride",
        "groups",
        "block_scales_stride",
    ],
    do_not_specialize_on_alignment=["out", "onto"],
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
    onto: tl.tensor,
    rounded: tl.tensor,
    rounded_scales: tl.tensor,
    items_per_input: tl.tensor,
    x_stride: tl.tensor,
    onto_items: tl.tensor,
    onto_stride: tl.tensor,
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
    """Computes OUTPUTS outputs of one job for all its rows, walking along the matrix GROUPS groups at a time.

    x holds `Inputs`, unless there is an `x_stride`. That is the distance between inputs that have yet to be rounded.
    """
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
                if x_stride is not None:
                    x_quads, x_scale = round_in_registers(x + job * x_stride + 32 * group)
                else:
                    x_quads = ()
                    for i in tl.static_range(8):
                        x_quads += (tl.load(x_words + (i * groups + group)),)
                    x_scale = tl.load(x_scales + input_start + group)
                product = _dot_levels(unpacked[0], unpacked[1], x_quads, OFFSET, OUTPUTS)
            new_sums += (sums[row] + product * _repeat(tl.where(unclamped_group < groups, x_scale, 0.0), OUTPUTS),)
        sums = new_sums

    for row in tl.static_range(ROWS):
        total = tl.sum(tl.reshape(sums[row], (OUTPUTS, GROUPS)), 1)
        if row_scales is not None:
            total *= tl.load(
                row_scales + matrix * outputs + output, mask=(output < outputs) & (end_group > 0), other=0.0
            )
        item = row * jobs + job
        if onto is not None:
            total += tl.load(onto + item * onto_stride + output, (output < outputs) & (item < onto_items), 0.0)
        tl.store(out + item * out_stride + output, total, mask=output < outputs)
        store_rounded(total, rounded, rounded_scales, row, job * outputs + tl.program_id(0) * OUTPUTS, jobs * outputs)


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
    inputs: tl.tuple,
    OFFSET: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns the product of a group of quantized weights with their int8 inputs."""
    first_half = _dot_half(quads[:4], scales[0::2], inputs[:4], OFFSET, OUTPUTS)
    second_half = _dot_half(quads[4:], scales[1::2], inputs[4:], OFFSET, OUTPUTS)
    return first_half + second_half


@triton.jit
def _dot_half(
    quads: tl.tuple,
    scale_and_minimum: tl.tuple,
    inputs: tl.tuple,
    OFFSET: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns the product of half a group, which is 16 weights, with their int8 inputs.

    `scale_and_minimum` has only a scale if the format has no minimum. The offset and the minimum are the same for all
    16 weights, so each is multiplied once by the sum of the inputs.
    """
    input_sum = tl.zeros(inputs[0].shape, tl.int32)
    if OFFSET or len(scale_and_minimum) == 2:
        for i in tl.static_range(4):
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
