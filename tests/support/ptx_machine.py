"""Executes PTX, so that what Triton compiles can be tested without a GPU. It knows what our kernels need for sm_89.

Each register is an array with an element for every thread of many programs. The threads that are furthest behind run
next, and wait at a barrier or a warp's collective for the rest. Approximate instructions are exact here.
"""

import ctypes
import re
import time
from functools import cache
from typing import NamedTuple

import numpy as np

from support.ptx_arithmetic import ARITHMETIC, TYPES, convert, from_bf16, multiply_tiles, to_bf16

_THREADS_AT_ONCE = 1 << 15
_LOCAL_BYTES, _GARBAGE = 64, 0xFF
_SYNCHRONIZING = ("bar", "shfl", "redux", "ldmatrix", "mma")
_ENDED = 1 << 30
_HOST = np.frombuffer((ctypes.c_uint8 * (1 << 47)).from_address(4096), np.uint8)  # all this process's addresses

# Each type of PTX, and the unsigned type of its width, in which registers hold it.
_DTYPES = {
    name: (np.dtype(kind), np.dtype(bool if name == "pred" else f"u{np.dtype(kind).itemsize}"))
    for name, kind in TYPES.items()
}


@cache
def _register_dtypes(prefix, dtype):
    size = 8 if prefix in ("%rd", "%SP") else 2 if prefix == "%rs" else 4
    return dtype if dtype.kind == "f" else np.dtype(f"{dtype.kind}{size}"), np.dtype(f"u{size}")


@cache
def _arithmetic(name, suffixes):
    return ARITHMETIC[name](list(suffixes))


class Instruction(NamedTuple):
    guard: str | None
    name: str
    suffixes: list[str]
    operands: list  # a register or a constant, a list of them, or an address as (base, offset)


class Program(NamedTuple):
    parameters: list[tuple[str, str]]
    instructions: list[Instruction]
    labels: dict[str, int]
    tables: dict[str, np.ndarray]


def _operand(text):
    if text[0] == "{":
        return text[1:-1].replace(",", " ").split()
    if text[0] == "[":
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return base, int(offset or 0)
    return text


@cache
def parse(ptx):
    ptx = re.sub(r"//.*|\.loc\s.*|\.pragma.*", "", ptx)
    tables = {
        name: np.array(values.split(","), np.uint8) for name, values in re.findall(r"(\S+)\[\d+\] = \{(.*)\}", ptx)
    }
    head, body = re.search(r"\.entry \w+\((.*?)\).*?\{(.*)\$L__func_end0", ptx, re.DOTALL).groups()
    instructions, labels = [], {}
    for statement in body.split(";"):
        *names, text = re.split(r":\s", statement + " ")
        labels |= {name.split()[-1]: len(instructions) for name in names}
        if found := re.fullmatch(r"[\s{}]*(?:@(\S+)\s+)?([a-z][\w.:]*)\s(.*)", text, re.DOTALL):
            name, *suffixes = found[2].replace("::cta", "").split(".")
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^\s,]+", found[3])
            instructions.append(Instruction(found[1], name, suffixes, list(map(_operand, operands))))
    return Program(re.findall(r"\.param \.(\w+).*?(\w+_param_\d+)", head), instructions, labels, tables)


def run(ptx, threads, shared_bytes, grid, arguments, check):
    """`check` is given every global address and its size."""
    programs = np.random.default_rng(0).permutation(np.prod(grid))
    for some in np.array_split(programs, -(-len(programs) * threads // _THREADS_AT_ONCE)):
        _Machine(parse(ptx), threads, shared_bytes, grid, some, arguments, check).run()


class _Machine:
    def __init__(self, program, threads, shared_bytes, grid, programs, arguments, check):
        self.program, self.threads, self.check = program, threads, check
        self.thread = np.arange(len(programs) * threads)
        self.lane, self.mask = self.thread % 32, None
        self.constants = {}
        self.registers = {"%tid.x": self.thread % threads, "%laneid": self.lane, "%lanemask_lt": (1 << self.lane) - 1}
        for axis, size, index in zip("xyz", grid, np.unravel_index(programs, grid), strict=True):
            self.registers |= {f"%ctaid.{axis}": index.repeat(threads), f"%nctaid.{axis}": self.thread * 0 + size}
        self.registers = {name: values.astype(np.uint32) for name, values in self.registers.items()}
        self.registers["%globaltimer"] = np.full(len(self.thread), time.monotonic_ns(), np.uint64)
        self.symbols = {"global_smem": 0, "__local_depot0": 0} | {n: t.ctypes.data for n, t in program.tables.items()}
        padded = [*arguments, 0, 0]  # Triton adds two scratch pointers
        self.parameters = {
            name: TYPES[kind](value) for (kind, name), value in zip(program.parameters, padded, strict=True)
        }
        shared_bytes += -shared_bytes % 16
        self.spaces = {
            "shared": (np.full(len(programs) * shared_bytes, _GARBAGE, np.uint8), self.thread // threads, shared_bytes),
            "local": (np.full(len(self.thread) * _LOCAL_BYTES, _GARBAGE, np.uint8), self.thread, _LOCAL_BYTES),
        }

    def run(self):
        counters, instructions = np.zeros(len(self.thread), np.int64), self.program.instructions
        joins = set(self.program.labels.values())
        while counters.min() < _ENDED:
            at, active = self._ready(counters)
            everyone, alone = active.all(), (active | (counters == _ENDED)).all()
            while True:
                guard, name, suffixes, operands = instructions[at]
                self.mask = None if everyone else active
                if guard:
                    self.mask = active & (self.registers[guard.lstrip("!")] ^ (guard[0] == "!"))
                    self.mask = None if self.mask.all() else self.mask
                at += 1
                if name in ("bra", "ret"):
                    counters[active] = at
                    counters[active if self.mask is None else self.mask] = (
                        self.program.labels[operands[0]] if operands else _ENDED
                    )
                    break
                getattr(self, f"_{name}", self._compute)(name, suffixes, *operands)
                if not alone and (at in joins or instructions[at].name in _SYNCHRONIZING):
                    counters[active] = at
                    break

    def _ready(self, counters):
        at = counters.min()
        while at < _ENDED:
            active, (_, name, suffixes, _) = counters == at, self.program.instructions[at]
            if name in _SYNCHRONIZING:
                size = self.threads if suffixes == ["sync"] else 32
                active &= (active | (counters == _ENDED)).reshape(-1, size).all(1).repeat(size)
            if active.any():
                return int(at), active
            at = counters.min(where=counters > at, initial=_ENDED)
        raise RuntimeError("the threads of a program wait at different places")

    def read(self, operand, kind):
        kind, unsigned = _DTYPES[kind]
        bits = self.registers.get(operand)
        if bits is None:
            return self._constant(operand, kind, unsigned)
        return bits.astype(unsigned, copy=False).view(kind)

    def _constant(self, operand, kind, unsigned):
        """A register that was never written reads as garbage."""
        if (operand, kind) not in self.constants:
            if operand[0] == "%":
                value = 0xDEADBEEF_DEADBEEF
            elif operand[:2] in ("0f", "0d"):
                value = int(operand[2:], 16)
            else:
                value = self.symbols[operand] if operand in self.symbols else int(operand.rstrip("U"), 0)
            bits = np.uint64(value % 2**64).astype(unsigned)
            self.constants[operand, kind] = np.full(len(self.thread), bits).view(kind)
        return self.constants[operand, kind]

    def write(self, register, values):
        """A narrow integer is extended to its register."""
        if values.dtype.kind != "b":
            extended, unsigned = _register_dtypes(register[:3], values.dtype)
            values = values.astype(extended, copy=False).view(unsigned)
        if self.mask is not None and register in self.registers:
            values = np.where(self.mask, values, self.registers[register])
        self.registers[register] = values

    def _compute(self, name, suffixes, target, *sources):
        kinds, function = _arithmetic(name, tuple(suffixes))
        values = [self.read(*each) for each in zip(sources, kinds, strict=False)]
        if suffixes[-1] == "bf16":  # held as bits
            self.write(target, to_bf16(function(*map(from_bf16, values))))
        else:
            self.write(target, function(*values))

    def _mov(self, name, suffixes, target, source):
        kind = suffixes[-1]
        if isinstance(source, list):
            parts = [self.read(each, f"b{int(kind[1:]) // len(source)}") for each in source]
            self.write(target, np.stack(parts, -1).view(TYPES[kind])[:, 0])
        elif isinstance(target, list):
            parts = (
                self.read(source, kind).copy().view(TYPES[f"b{int(kind[1:]) // len(target)}"]).reshape(-1, len(target))
            )
            for register, part in zip(target, parts.T, strict=True):
                self.write(register, part.copy())
        else:
            self.write(target, self.read(source, kind))

    def _cvt(self, name, suffixes, target, *sources):
        self.write(target, convert(suffixes, *(self.read(each, suffixes[-1]) for each in sources)))

    def _mad(self, name, suffixes, target, *sources):
        if "cc" not in suffixes and name == "mad":
            return self._compute(name, suffixes, target, *sources)
        a, b, c = (self.read(each, "u32").astype(np.uint64) for each in sources)
        total = (a * b >> 32 if "hi" in suffixes else a * b & 0xFFFFFFFF) + c + (self.carry if name == "madc" else 0)
        self.carry = total >> 32
        return self.write(target, total.astype(np.uint32))

    _madc = _mad

    def _locate(self, space, address, size, mask, trusted=False):
        """The memory, and the offsets in it for the threads of `mask`."""
        offsets = self.read(address[0], "u32" if space == "shared" else "u64").astype(np.int64) + address[1]
        offsets = (offsets & 0xFFFFFFFF if space == "shared" else offsets)[mask]
        if space == "global":
            if not trusted:
                self.check(offsets.astype(np.uint64), size)
            return _HOST, offsets - 4096
        memory, owners, each = self.spaces[space]
        if ((offsets + size > each) | (offsets % size != 0)).any():
            raise IndexError(f"an access to {space} memory is misaligned or out of bounds")
        return memory, offsets + owners[mask] * each

    def _ld(self, name, suffixes, target, address):
        registers, kind = target if isinstance(target, list) else [target], np.dtype(TYPES[suffixes[-1]])
        (space,), mask = (
            {"param", "global", "shared", "local"} & {*suffixes},
            slice(None) if self.mask is None else self.mask,
        )
        if space == "param":
            return self.write(target, np.full(len(self.thread), self.parameters[address[0]]).view(kind))
        memory, offsets = self._locate(space, address, kind.itemsize * len(registers), mask, trusted="nc" in suffixes)
        elements, first = memory.view(kind), offsets // kind.itemsize
        for i, register in enumerate(registers):
            values = np.zeros(len(self.thread), kind)
            values[mask] = elements[first + i]
            self.write(register, values)
        return None

    def _st(self, name, suffixes, address, source):
        registers, kind = source if isinstance(source, list) else [source], np.dtype(TYPES[suffixes[-1]])
        mask = slice(None) if self.mask is None else self.mask
        memory, offsets = self._locate(suffixes[0], address, kind.itemsize * len(registers), mask)
        for i, register in enumerate(registers):
            memory.view(kind)[offsets // kind.itemsize + i] = self.read(register, suffixes[-1])[mask]

    def _atom(self, name, suffixes, *operands):
        """Its result is not given: no kernel uses it."""
        assert suffixes[-2:] == ["add", "u32"]
        mask = slice(None) if self.mask is None else self.mask
        memory, offsets = self._locate("global", operands[-2], 4, mask)
        for offset, value in zip(offsets, self.read(operands[-1], "u32")[mask], strict=True):
            memory.view(np.uint32)[offset // 4] += value

    _red = _atom

    def _cp(self, name, suffixes, *operands):
        """At once. A source size of 0 fills with zeros."""
        if "shared" in suffixes:
            target, source, size, taken = operands
            size, active = int(size, 0), np.ones(len(self.thread), bool) if self.mask is None else self.mask
            words, reading = np.zeros((len(self.thread), size // 4), np.uint32), active & (self.read(taken, "u32") != 0)
            memory, offsets = self._locate("global", source, size, reading)
            words[reading] = memory.view(np.uint32)[offsets[:, None] // 4 + np.arange(size // 4)]
            memory, offsets = self._locate("shared", target, size, active)
            memory.view(np.uint32)[offsets[:, None] // 4 + np.arange(size // 4)] = words[active]

    def _bar(self, *_):
        pass

    def _shfl(self, name, suffixes, target, source, other, clamp, members):
        assert clamp == ("0" if "up" in suffixes else "31")
        other = self.read(other, "s32") & 31
        if suffixes[1] == "bfly":
            givers = self.thread ^ other
        elif suffixes[1] == "idx":
            givers = self.thread - self.lane + other
        else:
            assert suffixes[1] == "up"
            givers = np.where(self.lane < other, self.thread, self.thread - other)
        self.write(target, self.read(source, "b32")[givers])

    def _redux(self, name, suffixes, target, source, members):
        values, included = self.read(source, suffixes[-1]), self.read(members, "u32")[:, None] >> np.arange(32) & 1
        warp = np.ma.array(values.reshape(-1, 32).repeat(32, 0), mask=included == 0)
        self.write(target, getattr(warp, suffixes[1].replace("add", "sum"))(1).data.astype(values.dtype))

    def _ldmatrix(self, name, suffixes, targets, address):
        """Lanes 8m to 8m + 7 point at matrix m's rows, and each lane receives two neighbours in a row."""
        giving = (self.lane < 8 * len(targets)) & (True if self.mask is None else self.mask)
        memory, offsets = self._locate("shared", address, 16, giving)
        rows = np.zeros((len(self.thread), 8), np.uint16)
        rows[giving] = memory.view(np.uint16)[offsets[:, None] // 2 + np.arange(8)]
        for register, matrix in zip(targets, rows.reshape(-1, 4, 8, 8).swapaxes(0, 1), strict=False):
            self.write(register, (matrix.mT if "trans" in suffixes else matrix).ravel().view(np.uint32))

    def _mma(self, name, suffixes, targets, *fragments):
        shape, kind = suffixes[2], suffixes[6]
        assert suffixes[3:] == ["row", "col", "f32", kind, kind, "f32"]
        assert (shape, kind) in (("m16n8k16", "bf16"), ("m16n8k8", "tf32"))
        a, b, c = (np.stack([self.read(each, "b32") for each in registers]) for registers in fragments)
        for register, values in zip(targets, multiply_tiles(kind, a, b, c), strict=True):
            self.write(register, values)
