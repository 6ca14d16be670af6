"""Applies the Hadamard rotation of the `neuron` recipe. A program takes one block of one row."""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.rows import sum_parts
from rapidmoe.weights.codes import ROTATION_BLOCK

_BLOCK = tl.constexpr(ROTATION_BLOCK)


def rotate(x: Tensor, signs: Tensor, inverse: bool = False) -> Tensor:
    """Flips signs, and then applies a Hadamard matrix to each block. The inverse flips the signs last."""
    size = len(signs)
    out = x.new_empty(x.shape)
    _rotate[len(x), triton.cdiv(size, ROTATION_BLOCK)](
        x=x, signs=signs, out=out, stride=x.stride(0), size=size, INVERSE=inverse, num_warps=2
    )
    return out


@triton.jit
def _rotate(
    x: tl.tensor, signs: tl.tensor, out: tl.tensor, stride: tl.tensor, size: tl.tensor, INVERSE: tl.constexpr
) -> None:
    row = tl.program_id(0)
    rotate_block(x + row * stride, signs, out + row * size, tl.program_id(1), size, INVERSE)


@triton.jit
def rotate_block(
    source: tl.tensor, signs: tl.tensor, target: tl.tensor, block: tl.tensor, size: tl.tensor, INVERSE: tl.constexpr
) -> None:
    """Rotates the block of this number in a row of `size` values."""
    i = block * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(source + i, i < size, 0.0)
    flips = tl.load(signs + i, i < size, 0.0)
    rotated = _hadamard(values, block, size) * flips if INVERSE else _hadamard(values * flips, block, size)
    tl.store(target + i, rotated, i < size)


def restore_sum(parts: Tensor, more_parts: Tensor | None, addend: Tensor, signs: Tensor, onto: Tensor) -> Tensor:
    """Adds up both sets of parts [T, n, H] and `addend` [T, H], rotates the sum back, and returns that plus `onto`."""
    rows, count, size = parts.shape
    out = parts.new_empty(rows, size)
    _restore_sum[rows, triton.cdiv(size, ROTATION_BLOCK)](
        parts=parts,
        more_parts=more_parts,
        addend=addend,
        signs=signs,
        onto=onto,
        out=out,
        count=count,
        size=size,
        addend_stride=addend.stride(0),
        onto_stride=onto.stride(0),
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _restore_sum(
    parts: tl.tensor,
    more_parts: tl.tensor,
    addend: tl.tensor,
    signs: tl.tensor,
    onto: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    addend_stride: tl.tensor,
    onto_stride: tl.tensor,
) -> None:
    row = tl.program_id(0)
    i = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    total = sum_parts(parts, row, i, count, size)
    if more_parts is not None:
        total += sum_parts(more_parts, row, i, count, size)
    total += tl.load(addend + row * addend_stride + i, i < size, 0.0)
    restored = _hadamard(total, tl.program_id(1), size) * tl.load(signs + i, i < size)
    tl.store(out + row * size + i, tl.load(onto + row * onto_stride + i, i < size) + restored, i < size)


@triton.jit
def _hadamard(values: tl.tensor, block: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Lays a block's 256 values out as 16 x 16, and multiplies them on each side by the Hadamard matrix of 16.

    That suffices because Sylvester's matrix of 256 is the Kronecker square of his matrix of 16. A row's last block may
    be shorter, and is then made of blocks of 64. Each of those is four rows, so there the left matrix is made of
    Hadamard matrices of 4.
    """
    row = tl.arange(0, 16)[:, None]
    column = tl.arange(0, 16)[None, :]
    parity = 0x6996 >> (row & column) & 1  # Bit n of the constant is the parity of n.
    # Dividing by 4, the square root of 16, makes the matrix orthonormal.
    hadamard = tl.where(parity == 0, 0.25, -0.25)
    parity_of_four = 0x6 >> (row & column & 3) & 1
    fours = tl.where(row >> 2 == column >> 2, tl.where(parity_of_four == 0, 0.5, -0.5), 0.0)
    left = tl.where((block + 1) * _BLOCK > size, fours, hadamard)
    right_product = tl.dot(tl.reshape(values, (16, 16)), hadamard, input_precision="ieee")
    return tl.reshape(tl.dot(left, right_product, input_precision="ieee"), (_BLOCK,))
