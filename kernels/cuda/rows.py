"""Kernels that work along a row: norms, sums, gates and activations.

An input may be a view whose last axis is contiguous. Every result is contiguous.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.cuda.activation import constants_of, factors
from rapidmoe.kernels.cuda.inputs import rounded_copy, store_rounded
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.views import as_matrices

_BLOCK = 1024
_TOTAL_BLOCK = 256
_PARTS_AT_ONCE = tl.constexpr(8)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalizes each row of x [T, n], or each head of x [T, heads, n]."""
    return _normalize(x, weight, eps)


def add_rms_norm(x: Tensor, y: Tensor, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns x + scale * y [T, n], and its norm."""
    check_shape("y", y, tuple(x.shape), strided_rows=True)
    summed = x.new_empty(x.shape)
    return summed, _normalize(x, weight, eps, y=y, scale=scale, summed=summed)


def _normalize(
    x: Tensor, weight: Tensor, eps: float, y: Tensor | None = None, scale: float = 1.0, summed: Tensor | None = None
) -> Tensor:
    out = x.new_empty(x.shape)
    by_head = x if x.ndim == 3 else x[:, None]
    rows, heads, size = by_head.shape
    block = triton.next_power_of_2(size)
    _rms_norm[rows, heads](
        x=x,
        y=y,
        weight=weight,
        summed=summed,
        out=out,
        **rounded_copy(out),
        scale=float(scale),
        eps=eps,
        size=size,
        row_stride=by_head.stride(0),
        head_stride=by_head.stride(1),
        y_stride=0 if y is None else y.stride(0),
        BLOCK=block,
        num_warps=_warps(block),
    )
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    out: tl.tensor,
    rounded: tl.tensor,
    rounded_scales: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    size: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    y_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    head = tl.program_id(1)
    i = tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + head * head_stride + i, i < size, 0.0)
    if y is not None:
        values += scale * tl.load(y + row * y_stride + i, i < size, 0.0)
        tl.store(summed + row * size + i, values, i < size)
    normed = rms_normed(values, weight + head * size, size, eps)
    tl.store(out + (row * tl.num_programs(1) + head) * size + i, normed, i < size)
    store_rounded(normed, rounded, rounded_scales, row, 0, size)


@triton.jit
def rms_normed(values: tl.tensor, weight: tl.tensor, size: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Returns the norm of `size` values, which zeros pad."""
    i = tl.arange(0, values.shape[0])
    return values * tl.rsqrt(tl.sum(values * values) / size + eps) * tl.load(weight + i, i < size, 0.0)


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


def total(parts: Tensor) -> Tensor:
    """Returns the sum of parts [T, n, H] over n. The order is fixed; atomic sums would vary by run."""
    rows, count, size = parts.shape
    out = parts.new_empty(rows, size)
    _total[rows, triton.cdiv(size, _TOTAL_BLOCK)](parts=parts, out=out, count=count, size=size, BLOCK=_TOTAL_BLOCK)
    return out


@triton.jit(do_not_specialize=["count"])
def _total(parts: tl.tensor, out: tl.tensor, count: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + row * size + i, sum_parts(parts, row, i, count, size), i < size)


@triton.jit
def sum_parts(parts: tl.tensor, row: tl.tensor, i: tl.tensor, count: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Adds up the columns i of one row's `count` parts, in `parts` [T, count, size]."""
    sums = tl.zeros((_PARTS_AT_ONCE, i.shape[0]), tl.float32)
    for first in range(0, count, _PARTS_AT_ONCE):
        part = first + tl.arange(0, _PARTS_AT_ONCE)[:, None]
        sums += tl.load(parts + (row * count + part) * size + i, (part < count) & (i < size), 0.0)
    return tl.sum(sums, 0)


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
        **rounded_copy(out),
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
    rounded: tl.tensor,
    rounded_scales: tl.tensor,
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
    activations = gain * gate * sigmoid * up
    tl.store(out + row * size + i, activations, i < size)
    store_rounded(activations, rounded, rounded_scales, row, tl.program_id(1) * BLOCK, size)


def _warps(block: int) -> int:
    """Returns enough warps that each thread holds about 16 elements of a block."""
    return min(max(block // 512, 1), 16)
