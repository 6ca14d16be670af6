"""Wraps PTX instructions that Triton does not emit, and converts between tensors and tuples of registers.

A "quad" is an int32 that holds four int8 values, the first in its lowest byte.
"""

import triton
import triton.language as tl


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Returns a quad of the bytes that the four lowest nibbles choose from the eight in `low` and `high`.

    A nibble of 8 or more gives 0, provided that no byte is negative.
    """
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;",
        constraints="=r,r,r,r",
        args=[low, high, nibbles],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def dot_quads(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Returns `total` plus the dot product of two quads."""
    return tl.inline_asm_elementwise(
        "dp4a.s32.s32 $0, $1, $2, $3;", constraints="=r,r,r,r", args=[a, b, total], dtype=tl.int32, is_pure=True, pack=1
    )


@triton.jit
def dot_low_pair(halves: tl.tensor, quad: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Returns `total` plus the dot product of two int16 values with the quad's first two bytes."""
    return tl.inline_asm_elementwise(
        "dp2a.lo.s32.s32 $0, $1, $2, $3;",
        constraints="=r,r,r,r",
        args=[halves, quad, total],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def dot_high_pair(halves: tl.tensor, quad: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Returns `total` plus the dot product of two int16 values with the quad's last two bytes."""
    return tl.inline_asm_elementwise(
        "dp2a.hi.s32.s32 $0, $1, $2, $3;",
        constraints="=r,r,r,r",
        args=[halves, quad, total],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def count_ones(bits: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "popc.b32 $0, $1;", constraints="=r,r", args=[bits], dtype=tl.int32, is_pure=True, pack=1
    )


@triton.jit
def to_bf16_here(x: tl.tensor) -> tl.tensor:
    """Rounds a tile of float32 to bf16 before it passes through shared memory on its way to a product.

    Triton would move a plain cast after that copy, which would then take twice the room. Impure code is not moved.
    """
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", constraints="=r,r,r", args=[x], dtype=tl.bfloat16, is_pure=False, pack=2
    )


@triton.jit
def unshared_zero() -> tl.tensor:
    """Returns a 0 that the assembler cannot tell is the same in every lane."""
    lower_lanes = tl.inline_asm_elementwise(
        "mov.u32 $0, %lanemask_lt;", constraints="=r", args=[], dtype=tl.int32, is_pure=True, pack=1
    )
    return lower_lanes >> 31  # No lane has lane 31 below it.


@triton.jit
def load_two(words: tl.tensor) -> tl.tuple:
    """Returns the two words at each address, which it reads with one 8-byte load."""
    first, second = tl.split(tl.load(words[:, None] + tl.arange(0, 2)))
    return first, second


@triton.jit
def load_four(words: tl.tensor) -> tl.tuple:
    """Returns the four words at each address, which it reads with one 16-byte load."""
    even, odd = tl.split(tl.reshape(tl.load(words[:, None] + tl.arange(0, 4)), (words.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def load_eight(words: tl.tensor) -> tl.tuple:
    """Returns the eight words at each address."""
    return load_four(words) + load_four(words + 4)


@triton.jit
def stack(items: tl.tuple, LEVELS: tl.constexpr) -> tl.tensor:
    """Joins 2^LEVELS tensors into one that has LEVELS more axes of size 2. Each element stays in its thread."""
    for _ in tl.static_range(LEVELS):
        joined = ()
        for i in tl.static_range(len(items) // 2):
            joined += (tl.join(items[i], items[i + len(items) // 2]),)
        items = joined
    return items[0]
