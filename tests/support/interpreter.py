"""Triton's interpreter, made as unforgiving as a GPU.

Programs run in a random order. An access outside the launch's tensors raises, and a masked lane with no default reads
garbage. It also learns what the stock one lacks: bf16 rounding and products, and our few PTX instructions.
"""

import re
import time
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from support.bounds import checker
from support.ptx_arithmetic import ARITHMETIC, from_bf16, to_bf16

_launch = SimpleNamespace(check=None, orders=None)
_random = np.random.default_rng(0)


_REGISTERS = {
    "%lanemask_lt": lambda: np.array([2**31 - 1], np.int32),  # the last lane's
    "%globaltimer": lambda: np.array([time.monotonic_ns()]),
}


def _inline_asm(builder, asm, constraints, values, types, is_pure, pack):
    name, target, *sources = re.split(r",? ", asm.removesuffix(";"))
    assert (target, pack, len(constraints.split(","))) == ("$0", 1, 1 + len(values))
    operands = [_REGISTERS[each]() if each[0] == "%" else values[int(each[1:]) - 1].data for each in sources]
    name, *suffixes = name.split(".")
    result = operands[0] if name == "mov" else ARITHMETIC[name](suffixes)[1](*np.broadcast_arrays(*operands))
    return SimpleNamespace(get_result=lambda _: TensorHandle(result, types[0].scalar))


def _check(pointers, mask):
    wanted = np.broadcast_to(mask.data != 0, pointers.data.shape)
    _launch.check(pointers.data[wanted], pointers.get_element_ty().primitive_bitwidth // 8)


def _load(builder, pointers, mask, other, *options, load=InterpreterBuilder.create_masked_load):
    _check(pointers, mask)
    if other is None:
        kind = interpreter._get_np_dtype(pointers.get_element_ty())
        garbage = np.nan if kind.kind == "f" else np.iinfo(kind).max
        other = TensorHandle(np.full(pointers.data.shape, garbage, kind), pointers.get_element_ty())
    return load(builder, pointers, mask, other, *options)


def _store(builder, pointers, value, mask, *options, store=InterpreterBuilder.create_masked_store):
    _check(pointers, mask)
    return store(builder, pointers, value, mask, *options)


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle(from_bf16(handle.data), tl.float32)


def _cast(builder, source, kind, cast=InterpreterBuilder.cast_impl):
    if kind.scalar != tl.bfloat16:
        return cast(builder, _widened(source), kind)
    return TensorHandle(to_bf16(source.data), tl.bfloat16)


def _product(builder, a, b, *rest, product=InterpreterBuilder.create_dot):
    return product(builder, _widened(a), _widened(b), *rest)


def _splat(builder, kind, scalar, splat=InterpreterBuilder.create_splat):
    """The stock one gives a comparison its operands' type, and so would spread one of floats as floats."""
    return splat(builder, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


def _enter_program(builder, *index):
    builder.grid_idx = tuple(int(order[i]) for order, i in zip(_launch.orders, index, strict=True))


def _patch_once(function, patch=interpreter._patch_lang, done=set()):  # noqa: B006
    """The stock one patches the language again at every call of every helper, which takes most of its time."""
    if function.__module__ not in done:
        done.add(function.__module__)
        patch(function)
        tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()
    return SimpleNamespace(restore=lambda: None)


def harden():
    InterpreterBuilder.create_inline_asm = _inline_asm
    InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = _load, _store
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = _cast, _product
    InterpreterBuilder.set_grid_idx, InterpreterBuilder.create_splat = _enter_program, _splat
    interpreter._patch_lang = _patch_once
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    # Kernels work in place: copying storage back would overwrite what another process has written there.
    GridExecutor._init_args_hst = lambda _, args, options: (args, options)
    GridExecutor._restore_args_dev = lambda *_: None


def prepare(kernel, grid, args, options):
    """What tells this launch's code from another's, and the work."""

    def work():
        _launch.check, _launch.orders = checker(args), [_random.permutation(size) for size in grid]
        GridExecutor(kernel.rewrite(), kernel.arg_names, grid)(*args, **options)

    return kernel, work
