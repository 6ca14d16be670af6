"""Instructions that Triton does not emit by itself, and tuples of registers as tensors.

A "quad" is an int32 that holds four int8 values, the first in its lowest byte.
"""

import triton
import triton.language as tl


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Each of the first four nibbles names one of the eight bytes. From 8 up it gives 0, if no byte is negative."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, nibbles], tl.int32, True, 1)


@triton.jit
def dot_quads(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)


@triton.jit
def dot_low_pair(halves: tl.tensor, quad: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Two int16 values with the quad's first two."""
    return tl.inline_asm_elementwise(
        "dp2a.lo.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [halves, quad, total], tl.int32, True, 1
    )


@triton.jit
def dot_high_pair(halves: tl.tensor, quad: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "dp2a.hi.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [halves, quad, total], tl.int32, True, 1
    )


@triton.jit
def unshared_zero() -> tl.tensor:
    """A 0 that the assembler cannot tell is the same in every lane."""
    return tl.inline_asm_elementwise("mov.u32 $0, %lanemask_lt;", "=r", [], tl.int32, True, 1) >> 31


@triton.jit
def load_four(words: tl.tensor) -> tl.tuple:
    """The four words at each address, in one 16-byte load."""
    even, odd = tl.split(tl.reshape(tl.load(words[:, None] + tl.arange(0, 4)), (words.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def stack(items: tl.tuple, LEVELS: tl.constexpr) -> tl.tensor:
    """2^LEVELS tensors as one, with that many more axes of 2. Each element stays in its thread."""
    for _ in tl.static_range(LEVELS):
        joined = ()
        for i in tl.static_range(len(items) // 2):
            joined += (tl.join(items[i], items[i + len(items) // 2]),)
        items = joined
    return items[0]
