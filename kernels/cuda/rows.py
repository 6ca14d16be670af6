"""Kernels that work along a row: norms, sums, gates, RoPE and the Hadamard rotation.

An input may be a view whose last axis is contiguous. Every result is contiguous.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.cuda.activation import constants_of, factors
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.rope_style import LEADING_HALVES, RopeStyle
from rapidmoe.kernels.views import as_matrices
from rapidmoe.weights.codes import ROTATION_BLOCK

_BLOCK = 1024
_TOTAL_BLOCK = 256
_PARTS_AT_ONCE = 8
_ROPE_HEADS = 8  # The heads of one program share their sines and cosines.


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalizes each head of x [T, heads, n]."""
    rows, heads, size = x.shape
    block = triton.next_power_of_2(size)
    out = x.new_empty(x.shape)
    _rms_norm[rows, heads](
        x=x,
        weight=weight,
        out=out,
        eps=eps,
        size=size,
        row_stride=x.stride(0),
        head_stride=x.stride(1),
        BLOCK=block,
        num_warps=_warps(block),
    )
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    size: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    head = tl.program_id(1)
    i = tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + head * head_stride + i, i < size, 0.0)
    normed = values * tl.rsqrt(tl.sum(values * values) / size + eps) * tl.load(weight + head * size + i, i < size, 0.0)
    tl.store(out + (row * tl.num_programs(1) + head) * size + i, normed, i < size)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Gives each row of x [T, n] a mean of 0 and a variance of 1, and then applies `weight` and `bias`."""
    rows, size = x.shape
    check_shape("weight", weight, (size,))
    check_shape("bias", bias, (size,))
    block = triton.next_power_of_2(size)
    out = x.new_empty(x.shape)
    _layer_norm[(rows,)](
        x=x,
        weight=weight,
        bias=bias,
        out=out,
        eps=eps,
        size=size,
        stride=x.stride(0),
        BLOCK=block,
        num_warps=_warps(block),
    )
    return out


@triton.jit
def _layer_norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    i = tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + i, i < size, 0.0)
    centred = tl.where(i < size, values - tl.sum(values) / size, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / size + eps)
    tl.store(out + row * size + i, normed * tl.load(weight + i, i < size) + tl.load(bias + i, i < size), i < size)


def add(x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
    rows, size = x.shape
    out = x.new_empty(x.shape)
    _add[rows, triton.cdiv(size, _BLOCK)](
        x=x, y=y, out=out, scale=float(scale), size=size, x_stride=x.stride(0), y_stride=y.stride(0), BLOCK=_BLOCK
    )
    return out


@triton.jit
def _add(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    size: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + row * x_stride + i, i < size) + scale * tl.load(y + row * y_stride + i, i < size)
    tl.store(out + row * size + i, total, i < size)


def total(parts: Tensor, start: Tensor | None = None) -> Tensor:
    """Returns `start` plus the sum of parts [T, n, H] over n. The order is fixed; atomic sums would vary by run."""
    rows, count, size = parts.shape
    out = parts.new_empty(rows, size)
    _total[rows, triton.cdiv(size, _TOTAL_BLOCK)](
        parts=parts, start=start, out=out, count=count, size=size, PARTS=_PARTS_AT_ONCE, BLOCK=_TOTAL_BLOCK
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _total(
    parts: tl.tensor,
    start: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Adds up one block of columns of one row's `count` parts, PARTS at a time, and then adds `start` unless it is None.
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, count, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        sums += tl.load(parts + (row * count + part) * size + i, (part < count) & (i < size), 0.0)
    result = tl.sum(sums, 0)
    if start is not None:
        result += tl.load(start + row * size + i, i < size)
    tl.store(out + row * size + i, result, i < size)


def gate(y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
    """Returns sigmoid(x . vector) * y."""
    block = triton.next_power_of_2(len(vector))
    out = y.new_empty(y.shape)
    _gate[(len(y),)](
        y=y,
        x=x,
        vector=vector,
        out=out,
        size=len(vector),
        y_stride=y.stride(0),
        x_stride=x.stride(0),
        BLOCK=block,
        num_warps=_warps(block),
    )
    return out


@triton.jit
def _gate(
    y: tl.tensor,
    x: tl.tensor,
    vector: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    y_stride: tl.tensor,
    x_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    i = tl.arange(0, BLOCK)
    logit = tl.sum(tl.load(x + row * x_stride + i, i < size, 0.0) * tl.load(vector + i, i < size, 0.0))
    tl.store(out + row * size + i, tl.sigmoid(logit) * tl.load(y + row * y_stride + i, i < size), i < size)


def similarity_gate(y: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Implements `DenseOps.similarity_gate`, with one program for each pair of a query and a key."""
    rows, pairs, size = keys.shape
    check_shape("y", y, (rows, size), strided_rows=True)
    check_shape("queries", queries, (rows, pairs, size))
    check_shape("keys", keys, (rows, pairs, size))
    block = triton.next_power_of_2(size)
    out = keys.new_empty(keys.shape)
    _similarity_gate[rows, pairs](
        y=y,
        queries=queries,
        keys=keys,
        out=out,
        scale=size**-0.5,
        size=size,
        y_stride=y.stride(0),
        BLOCK=block,
        num_warps=_warps(block),
    )
    return out


@triton.jit
def _similarity_gate(
    y: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    size: tl.tensor,
    y_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    i = tl.arange(0, BLOCK)
    element = (row * tl.num_programs(1) + tl.program_id(1)) * size + i
    similarity = tl.sum(tl.load(queries + element, i < size, 0.0) * tl.load(keys + element, i < size, 0.0)) * scale
    root = tl.sqrt(tl.maximum(tl.abs(similarity), 1e-6))
    # A similarity of 0 or NaN stays as it is.
    logit = tl.where(similarity > 0, root, tl.where(similarity < 0, -root, similarity))
    tl.store(out + element, tl.sigmoid(logit) * tl.load(y + row * y_stride + i, i < size), i < size)


def sigmoid_gate(y: Tensor, gate: Tensor) -> Tensor:
    """Returns sigmoid(gate) * y."""
    if y.shape != gate.shape:
        raise ValueError(f"the gate must have the shape {tuple(y.shape)}, not {tuple(gate.shape)}")
    rows, size = y.shape
    out = y.new_empty(y.shape)
    _sigmoid_gate[rows, triton.cdiv(size, _BLOCK)](
        y=y, gates=gate, out=out, size=size, y_stride=y.stride(0), gate_stride=gate.stride(0), BLOCK=_BLOCK
    )
    return out


@triton.jit
def _sigmoid_gate(
    y: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    y_stride: tl.tensor,
    gate_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + i, i < size)
    tl.store(out + row * size + i, tl.sigmoid(gate) * tl.load(y + row * y_stride + i, i < size), i < size)


def activate(gate: Tensor, up: Tensor, gain: float, activation: Activation = SWIGLU) -> Tensor:
    """Returns `gain` times the activation of gate and up."""
    gates, ups = as_matrices(gate, up)
    rows, size = gates.shape
    out = gate.new_empty(gate.shape)
    _activate[rows, triton.cdiv(size, _BLOCK)](
        gates=gates,
        ups=ups,
        out=out,
        gain=float(gain),
        size=size,
        gate_stride=gates.stride(0),
        up_stride=ups.stride(0),
        **constants_of(activation),
        BLOCK=_BLOCK,
    )
    return out


@triton.jit
def _activate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    size: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + i, i < size)
    up = tl.load(ups + row * up_stride + i, i < size)
    gate, sigmoid, up = factors(gate, up, LIMIT, ALPHA, UP_OFFSET)
    tl.store(out + row * size + i, gain * gate * sigmoid * up, i < size)


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, style: RopeStyle = LEADING_HALVES) -> Tensor:
    """Rotates 2 * len(frequencies) elements of each head of x [T, heads, D], as `style` says, and copies the rest."""
    rows, heads, dim = x.shape
    pairs = len(frequencies)
    unrotated = dim - 2 * pairs
    if unrotated < 0:
        raise ValueError("a head must have two elements for each frequency")
    out = x.new_empty(x.shape)
    _rope[rows, triton.cdiv(heads, _ROPE_HEADS)](
        x=x,
        positions=positions,
        frequencies=frequencies,
        out=out,
        gain=float(gain),
        heads=heads,
        pairs=pairs,
        row_stride=x.stride(0),
        head_stride=x.stride(1),
        TRAILING_NEIGHBOURS=style.trailing_neighbours,
        LAG=style.lag,
        UNROTATED=unrotated,
        HEADS=_ROPE_HEADS,
        PAIR_BLOCK=triton.next_power_of_2(pairs),
        UNROTATED_BLOCK=triton.next_power_of_2(max(unrotated, 1)),
        maxnreg=128,
    )
    return out


@triton.jit
def _rope(
    x: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    heads: tl.tensor,
    pairs: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    TRAILING_NEIGHBOURS: tl.constexpr,
    LAG: tl.constexpr,
    UNROTATED: tl.constexpr,
    HEADS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    UNROTATED_BLOCK: tl.constexpr,
) -> None:
    # Rotates HEADS heads of one row. The UNROTATED elements, before the pairs or after them, are copied.
    row = tl.program_id(0)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    source = x + row * row_stride + head * head_stride
    target = out + (row * heads + head) * (2 * pairs + UNROTATED)

    i = tl.arange(0, PAIR_BLOCK)
    if TRAILING_NEIGHBOURS:
        first_element = UNROTATED + 2 * i
        second_element = first_element + 1
        unrotated_start = 0
    else:
        first_element = i
        second_element = pairs + i
        unrotated_start = 2 * pairs
    angle = (tl.load(positions + row) - LAG).to(tl.float32) * tl.load(frequencies + i, i < pairs, 0.0)
    cos = gain * tl.cos(angle)
    sin = gain * tl.sin(angle)
    real = (head < heads) & (i < pairs)
    first = tl.load(source + first_element, real)
    second = tl.load(source + second_element, real)
    tl.store(target + first_element, first * cos - second * sin, real)
    tl.store(target + second_element, second * cos + first * sin, real)

    if UNROTATED:
        j = tl.arange(0, UNROTATED_BLOCK)
        copied = (head < heads) & (j < UNROTATED)
        tl.store(target + unrotated_start + j, tl.load(source + unrotated_start + j, copied), copied)


def rotate(x: Tensor, signs: Tensor, inverse: bool = False) -> Tensor:
    """Flips signs, and then applies a Hadamard matrix to each block. The inverse flips the signs last."""
    size = len(signs)
    out = x.new_empty(x.shape)
    _rotate[len(x), triton.cdiv(size, ROTATION_BLOCK)](
        x=x, signs=signs, out=out, stride=x.stride(0), TAIL=size % ROTATION_BLOCK, INVERSE=inverse, num_warps=2
    )
    return out


@triton.jit
def _rotate(
    x: tl.tensor, signs: tl.tensor, out: tl.tensor, stride: tl.tensor, TAIL: tl.constexpr, INVERSE: tl.constexpr
) -> None:
    """Lays 256 elements out as 16 x 16, and multiplies them on each side by the Hadamard matrix of 16.

    That suffices because Sylvester's matrix of 256 is the Kronecker square of his matrix of 16. If TAIL is not 0, the
    last program has only that many elements, in blocks of 64. Each of those is four rows, so there the left matrix is
    made of Hadamard matrices of 4.
    """
    row = tl.program_id(0)
    block_row = tl.arange(0, 16)[:, None]
    block_column = tl.arange(0, 16)[None, :]
    i = tl.program_id(1) * 256 + 16 * block_row + block_column
    parity = 0x6996 >> (block_row & block_column) & 1  # Bit n of the constant is the parity of n.
    # Dividing by 4, the square root of 16, makes the matrix orthonormal.
    hadamard = tl.where(parity == 0, 0.25, -0.25)
    size = tl.num_programs(1) * 256
    if TAIL:
        size += TAIL - 256
        parity_of_four = 0x6 >> (block_row & block_column & 3) & 1
        fours = tl.where(block_row >> 2 == block_column >> 2, tl.where(parity_of_four == 0, 0.5, -0.5), 0.0)
        left = tl.where(tl.program_id(1) == tl.num_programs(1) - 1, fours, hadamard)
        block = tl.load(x + row * stride + i, i < size, 0.0)
        flips = tl.load(signs + i, i < size, 0.0)
    else:
        left = hadamard
        block = tl.load(x + row * stride + i)
        flips = tl.load(signs + i)
    if not INVERSE:
        block *= flips
    block = tl.dot(left, tl.dot(block, hadamard, input_precision="ieee"), input_precision="ieee")
    if INVERSE:
        block *= flips
    tl.store(out + row * size + i, block, i < size if TAIL else None)


def _warps(block: int) -> int:
    """Returns enough warps that each thread holds about 16 elements of a block."""
    return min(max(block // 512, 1), 16)
