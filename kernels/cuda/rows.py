"""Kernels that work along a row. Inputs may be views whose last axis is contiguous; results are contiguous."""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.weights.codes import ROTATION_BLOCK

_BLOCK = 1024


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x is [T, heads, n]."""
    out, block = x.new_empty(x.shape), triton.next_power_of_2(x.shape[2])
    _rms_norm[x.shape[:2]](x, weight, out, eps, x.shape[2], *x.stride()[:2], block, num_warps=_warps(block))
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
    row, head, i = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + head * head_stride + i, i < size, 0.0)
    normed = values * tl.rsqrt(tl.sum(values * values) / size + eps) * tl.load(weight + head * size + i, i < size, 0.0)
    tl.store(out + (row * tl.num_programs(1) + head) * size + i, normed, i < size)


def add(x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
    out, size = x.new_empty(x.shape), x.shape[1]
    _add[len(x), triton.cdiv(size, _BLOCK)](x, y, out, float(scale), size, x.stride(0), y.stride(0), _BLOCK)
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
    row, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + row * x_stride + i, i < size) + scale * tl.load(y + row * y_stride + i, i < size)
    tl.store(out + row * size + i, total, i < size)


def total(parts: Tensor, start: Tensor | None = None) -> Tensor:
    """`start` plus the sum of parts [T, n, H] over n, in one order: atomic sums would differ from run to run."""
    rows, count, size = parts.shape
    out = parts.new_empty(rows, size)
    _total[rows, size // ROTATION_BLOCK](parts, start, out, count, size, 8, ROTATION_BLOCK)
    return out


@triton.jit(do_not_specialize=["count"])
def _total(
    parts: tl.tensor,
    start: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, i, sums = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.zeros((N, BLOCK), tl.float32)
    for first in range(0, count, N):
        part = first + tl.arange(0, N)[:, None]
        sums += tl.load(parts + (row * count + part) * size + i, part < count, 0.0)
    result = tl.sum(sums, 0)
    if start is not None:
        result += tl.load(start + row * size + i)
    tl.store(out + row * size + i, result)


def gate(y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
    out, block = y.new_empty(y.shape), triton.next_power_of_2(len(vector))
    _gate[(len(y),)](y, x, vector, out, len(vector), y.stride(0), x.stride(0), block, num_warps=_warps(block))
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
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    logit = tl.sum(tl.load(x + row * x_stride + i, i < size, 0.0) * tl.load(vector + i, i < size, 0.0))
    tl.store(out + row * size + i, tl.sigmoid(logit) * tl.load(y + row * y_stride + i, i < size), i < size)


def activate(gate: Tensor, up: Tensor, gain: float) -> Tensor:
    out, size = gate.new_empty(gate.shape), gate.shape[-1]
    gates, ups = gate.view(-1, size), up.view(-1, size)
    _activate[len(gates), triton.cdiv(size, _BLOCK)](
        gates, ups, out, float(gain), size, gates.stride(0), ups.stride(0), _BLOCK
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
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.load(gates + row * gate_stride + i, i < size), tl.load(ups + row * up_stride + i, i < size)
    tl.store(out + row * size + i, gain * gate * tl.sigmoid(gate) * up, i < size)


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
    out, (rows, heads, _), half = x.new_empty(x.shape), x.shape, len(frequencies)
    _rope[rows, triton.cdiv(heads, 8)](
        *(x, positions, frequencies, out, float(gain), heads, half, *x.stride()[:2], 8, triton.next_power_of_2(half)),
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
    half: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head, i = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + i, i < half, 0.0)
    cos, sin, real = gain * tl.cos(angle), gain * tl.sin(angle), (head < heads) & (i < half)
    source, target = x + row * row_stride + head * head_stride + i, out + (row * heads + head) * 2 * half + i
    first, second = tl.load(source, real), tl.load(source + half, real)
    tl.store(target, first * cos - second * sin, real)
    tl.store(target + half, second * cos + first * sin, real)


def rotate(x: Tensor, signs: Tensor, inverse: bool = False) -> Tensor:
    out = x.new_empty(x.shape)
    _rotate[len(x), len(signs) // ROTATION_BLOCK](x, signs, out, x.stride(0), inverse, num_warps=2)
    return out


@triton.jit
def _rotate(x: tl.tensor, signs: tl.tensor, out: tl.tensor, stride: tl.tensor, INVERSE: tl.constexpr) -> None:
    """Sylvester's matrix of 256 is the Kronecker square of that of 16: one product on each side of a 16 x 16 block."""
    a, b = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    row, i = tl.program_id(0), tl.program_id(1) * 256 + 16 * a + b
    hadamard = tl.where(0x6996 >> (a & b) & 1 == 0, 0.25, -0.25)  # the constant lists each nibble's parity
    block, flips = tl.load(x + row * stride + i), tl.load(signs + i)
    if not INVERSE:
        block *= flips
    block = tl.dot(hadamard, tl.dot(block, hadamard, input_precision="ieee"), input_precision="ieee")
    if INVERSE:
        block *= flips
    tl.store(out + row * tl.num_programs(1) * 256 + i, block)


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)
