"""PTX's arithmetic on numpy arrays, after the ISA's descriptions."""

import operator

import numpy as np

TYPES = {
    f"{name}{8 * size}": np.dtype(f"{kind}{size}").type for name, kind in ("bu", "uu", "si") for size in (1, 2, 4, 8)
}
TYPES |= {"pred": np.bool_, "bf16": np.uint16, "f16": np.float16, "f32": np.float32, "f64": np.float64}

# Each 16-bit number, with its four nibbles spread over the bytes of a word.
_NIBBLES = sum((np.arange(1 << 16, dtype=np.uint32) >> 4 * place & 15) << 8 * place for place in range(4))


def to_bf16(values):
    """To the nearest, with ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _bytes_of(*words):
    return np.stack(words, -1).view(np.int8)


def prmt(a, b, selector):
    """Each nibble of the selector picks one of the eight bytes or, if its top bit is set, that byte's sign."""
    nibbles = _NIBBLES[selector & 0xFFFF].view(np.uint8).reshape(-1, 4)
    picked = _bytes_of(a, b).ravel()[(nibbles & 7) + np.arange(0, 8 * len(a), 8)[:, None]]
    return np.where(nibbles & 8, picked >> 7, picked).view(a.dtype)[..., 0]


def _dot_product(suffixes):
    """dp4a, or dp2a with its .lo or .hi."""
    assert suffixes[-2:] == ["s32", "s32"]
    kind, first = {"lo": (np.int16, 0), "hi": (np.int16, 2)}.get(suffixes[0], (np.int8, 0))

    def add_products(a, b, total):
        left = np.ascontiguousarray(a).view(kind).reshape(len(a), -1).T
        right = np.ascontiguousarray(b).view(np.int8).reshape(len(b), 4).T[first:]
        for one, other in zip(left, right, strict=False):
            total = total + np.multiply(one, other, dtype=np.int32)
        return total

    return ["s32"] * 3, add_products


def _same(function):
    return lambda suffixes: ([suffixes[-1]] * 3, function)


def _multiply(suffixes):
    kind = suffixes[-1]
    if suffixes[0] not in ("wide", "hi"):
        return [kind] * 3, lambda a, b, c=None: a * b if c is None else a * b + c
    wide = f"{kind[0]}{2 * int(kind[1:])}"
    if suffixes[0] == "hi":
        return [kind] * 2, lambda a, b: (a.astype(TYPES[wide]) * b >> int(kind[1:])).astype(a.dtype)
    return [kind, kind, wide], lambda a, b, c=0: a.astype(TYPES[wide]) * b + c


def _shift(function):
    """numpy too gives zeros, or the sign, for a shift by the width."""
    return lambda suffixes: (
        [suffixes[-1], "u32"],
        lambda a, by: function(a, np.minimum(by, 8 * a.itemsize).astype(a.dtype)),
    )


def _funnel(suffixes):
    assert suffixes[1] == "wrap"

    def shift(low, high, by):
        both = high.astype(np.uint64) << 32 | low
        return (both << (by & 31) >> 32 if suffixes[0] == "l" else both >> (by & 31)).astype(np.uint32)

    return ["u32"] * 3, shift


def _extract(a, start, length):
    width = 8 * a.itemsize
    length = np.minimum(length, width - start)
    return a << (width - start - length).astype(a.dtype) >> (width - length).astype(a.dtype)


def _compare(suffixes):
    """Of floats, only the tests that end in u hold for a NaN."""
    test, kind = suffixes[0], suffixes[-1]
    assert set(suffixes[1:-1]) <= {"ftz"}

    def compare(a, b):
        unordered = np.isnan(a) | np.isnan(b) if kind[0] == "f" else np.False_
        if test in ("nan", "num"):
            return unordered ^ (test == "num")
        return np.where(unordered, test[2:] == "u", getattr(operator, test[:2])(a, b))

    return [kind] * 2, compare


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# From an instruction's suffixes to its operands' types and its function.
ARITHMETIC = {
    **{name: _same(getattr(operator, name)) for name in ("add", "sub", "neg", "abs", "xor")},
    "and": _same(operator.and_),
    "or": _same(operator.or_),
    "not": _same(operator.invert),
    "min": _same(np.fmin),
    "max": _same(np.fmax),
    "div": _same(_divide),
    "rem": _same(np.fmod),
    "ex2": _same(np.exp2),
    "sqrt": _same(np.sqrt),
    "rsqrt": _same(lambda a: 1 / np.sqrt(a)),
    "mul": _multiply,
    "mad": _multiply,
    "dp4a": _dot_product,
    "dp2a": _dot_product,
    "setp": _compare,
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "shf": _funnel,
    "prmt": _same(prmt),
    "fma": _same(lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype)),
    "popc": _same(lambda a: np.bitwise_count(a).astype(np.uint32)),
    "bfe": lambda suffixes: ([suffixes[-1], "u32", "u32"], _extract),
    "selp": lambda suffixes: ([suffixes[-1], suffixes[-1], "pred"], lambda a, b, first: np.where(first, a, b)),
}


def convert(suffixes, value, low=None):
    kind, value = suffixes[-2], from_bf16(value) if suffixes[-1] == "bf16" else value
    if kind == "bf16x2":
        return to_bf16(value).astype(np.uint32) << 16 | to_bf16(low)
    if kind == "bf16":
        return to_bf16(value)
    if kind == "tf32":  # It keeps 10 bits of the mantissa, and rounds ties away from zero.
        assert suffixes[0] == "rna"
        return np.where(np.isnan(value), 0x7FFFE000, value.view(np.uint32) + 0x1000 & 0xFFFFE000).astype(np.uint32)
    value = {"rmi": np.floor, "rni": np.rint, "rzi": np.trunc}.get(suffixes[0], np.asarray)(value)
    if value.dtype.kind == "f" and kind[0] != "f":
        limits = np.iinfo(TYPES[kind])
        value = np.nan_to_num(value.astype(np.float64)).clip(limits.min, limits.max)
    return value.astype(TYPES[kind])


def _blocks(kind, registers):
    """Returns each register of each warp as a block of eight rows. TF32 ignores the low 13 bits of a float32."""
    if kind == "bf16":
        return from_bf16(registers.view(np.uint16)).reshape(len(registers), -1, 8, 8)
    return (registers & 0xFFFFE000).view(np.float32).reshape(len(registers), -1, 8, 4)


def multiply_tiles(kind, a, b, c):
    """Computes mma with a 16 x 8 result on [registers, threads]. Two of c's registers are one 8 x 8 block."""
    a, b = _blocks(kind, a), _blocks(kind, b)
    halves = np.stack([a[half] @ b[0].mT + a[half + 2] @ b[1].mT for half in range(2)])
    return halves.reshape(2, -1, 2).swapaxes(1, 2).reshape(4, -1) + c.view(np.float32)
