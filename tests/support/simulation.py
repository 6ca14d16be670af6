"""A simulated GPU, put beneath torch.cuda, Triton's launcher and libcuda, so that all our own code runs as it is.

- Its tensors claim another device. They mix with the host's only where CUDA's do, and new ones hold garbage.
- Its stream is a thread, which runs the queued work later and, if asked, after random delays. Other threads can only
  copy to it.
- A capture runs nothing. It freezes every argument, and refuses what CUDA does: waits, pageable copies, a new kernel.

It shows nothing about speed, machine code, or the real driver.
"""

import ctypes
import os
import queue
import random
import signal
import threading
import time
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, c_int, c_uint32
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # the modes load it, and it cannot be loaded while torch.cuda is patched
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

from rapidmoe.kernels.cuda import driver

from support import ptx_machine
from support.bounds import checker, extent, whole_grid
from support.compiler import Compiler

aten = torch.ops.aten
_STAND_IN = torch.device("meta")  # a build without CUDA has no tensors that say "cuda"
_MAPPING_SHIFT = 1 << 50  # the GPU need not see host memory at the host's address
_ALLOCATIONS = (aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided)
_INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
_INVALID_VALUE, _NOT_SUPPORTED = 1, 801


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        shape = {"strides": data.stride(), "storage_offset": data.storage_offset(), "dtype": data.dtype}
        tensor = cls._make_wrapper_subclass(cls, data.shape, device=_STAND_IN, **shape)
        tensor.contents = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), options=None):
        """Only another thread gets here, and has a stream of its own."""
        if op.is_view:
            return OnGpu(op(*_contents(args), **options or {}))
        if op is not aten.copy_.default or threading.current_thread() is threading.main_thread():
            raise RuntimeError(f"{op} is outside the simulated GPU's thread, or has outlived it")
        _OTHER_STREAM.copies.append(_contents(args[:2]))
        return args[0]

    def __repr__(self):
        return f"OnGpu({list(self.shape)})"

    def tolist(self):
        return self.cpu().tolist()


class _OtherStream(threading.local):
    """It copies only when it is waited for, and slowly: at first the target holds garbage."""

    def __init__(self):
        self.copies = []
        self.has_device = False

    def synchronize(self):
        if not self.has_device:
            raise RuntimeError("this thread never set its device, so it would have used GPU 0")
        for target, _ in self.copies:
            _garbage(target)
        time.sleep(1e-3)
        while self.copies:
            torch.Tensor.copy_(*self.copies.pop())


_OTHER_STREAM = _OtherStream()


def _contents(tree):
    return tree_map_only(OnGpu, lambda tensor: tensor.contents, tree)


def _garbage(tensor):
    if tensor.nbytes < 1 << 28:  # larger ones stay untouched, and so take no memory
        tensor.fill_(torch.nan if tensor.is_floating_point() else True if tensor.dtype == torch.bool else 119)
    return tensor


class Simulation:
    """Tests set `most_delay_s` and `faults`.

    A fault is the name of a driver call, or "capture", "crash" (in a capture), "stale graph", "lost write", "deaf" or
    "no kernels".
    """

    cuda_stream, opened = 0x5EED, False

    def __init__(self):
        self.most_delay_s, self.faults, self.registered = 0, set(), {}
        self.launches, self.replays, self.waits = [], 0, 0  # as the host made them
        self._queue, self._recording, self._loaded, self._error = queue.Queue(), None, set(), None
        self._random, self._stopped = random.Random(0), False
        self._compiler = Compiler(89)
        threading.Thread(target=self._work, daemon=True).start()

    def set_device(self, device):
        self.opened = True
        _OTHER_STREAM.has_device = True

    # The stream.

    def _work(self):
        while work := self._queue.get():
            if self.most_delay_s and self._random.random() < 0.2:
                time.sleep(self._random.random() * self.most_delay_s)
            try:
                if not self._error:
                    work()
            except Exception as error:
                self._error = error  # as on a GPU, it surfaces later and stays
            self._queue.task_done()

    def enqueue(self, work):
        self._queue.put(work) if self._recording is None else self._recording.append(work)

    def _forbid_in_capture(self, what):
        if self._recording is not None:
            raise RuntimeError(f"{what} is not permitted while the stream is capturing")

    def synchronize(self):
        self._forbid_in_capture("waiting for the stream")
        self.waits += 1
        self._queue.join()
        if self._error:
            raise RuntimeError(f"CUDA error: {self._error}") from self._error

    def record_event(self):
        return self

    def stop(self):
        self._stopped = True
        self._queue.join()
        self._queue.put(None)

    def new_graph(self):
        recorded = []

        def begin(pool, capture_error_mode):
            self._recording = recorded

        def end():
            self._recording = None
            if "crash" in self.faults:
                os.kill(os.getpid(), signal.SIGKILL)
            if "capture" in self.faults:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

        def replay():
            self.replays += 1
            for work in recorded:
                self.enqueue(work)
            if "stale graph" in self.faults:
                recorded.clear()

        return mock.NonCallableMock([], capture_begin=begin, capture_end=end, replay=replay, pool=tuple)

    def launch(self, kernel, *args, grid, warmup, **options):
        if "no kernels" in self.faults:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        args += tuple(options.pop(name) for name in kernel.arg_names[len(args) :] if name in options)
        for start, end in (extent(each) for each in args if type(each) is torch.Tensor):
            if not self._is_registered(start, end):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        code, work = _prepare(self._compiler, kernel, whole_grid(grid), _contents(args), options)
        if code not in self._loaded:
            self._forbid_in_capture("loading a kernel")
            self._loaded.add(code)
        self.launches.append(kernel.__name__)
        self.enqueue(np.errstate(all="ignore")(work))

    # torch's operations.

    def dispatch(self, op, args, options):
        tensors = [each for each in tree_leaves((args, options)) if isinstance(each, torch.Tensor)]
        reads_gpu, target = any(isinstance(each, OnGpu) for each in tensors), options.get("device")
        if not reads_gpu and target != _STAND_IN:
            return op(*args, **options)
        kind, stays = op.overloadpacket, target in (None, _STAND_IN)
        call = partial(op, *_contents(args), **_contents(options) | ({"device": torch.device("cpu")} if target else {}))
        from_host = [each for each in tensors if not isinstance(each, OnGpu) and each.ndim]
        if op.is_view or kind in (aten._unsafe_view, aten.lift_fresh):
            return tree_map_only(torch.Tensor, OnGpu, call())
        if kind in _ALLOCATIONS and stays:
            return OnGpu(_garbage(call()))
        if options.get("non_blocking", args[-1] is True) and self._moves_pinned(kind, tensors, target):
            result = args[0] if kind is aten.copy_ else OnGpu(_garbage(torch.empty_like(args[0])))
            self.enqueue(partial(torch.Tensor.copy_, *_contents((result, tensors[-1]))))
            return result
        if kind is aten.copy_ and isinstance(args[0], OnGpu) and not isinstance(args[1], OnGpu):
            self._forbid_in_capture("a copy from pageable memory")
            self.enqueue(partial(args[0].contents.copy_, args[1].clone()))
            return args[0]
        if (
            from_host
            and kind not in (aten.copy_, aten._to_copy)
            and not (kind in _INDEXING and self._only_indices(args))
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        if kind is aten._to_copy and not reads_gpu:
            self._forbid_in_capture("a copy from pageable memory")
            return OnGpu(call())
        by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if by_values or from_host or not stays or not self._queues(op):
            self.synchronize()
            result = call()
        else:
            result = self._later(op, args, options, call)
        if op._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, OnGpu, result) if stays else result

    def _moves_pinned(self, kind, tensors, target):
        """Such a copy waits for nothing, and touches the host's memory only when the stream reaches it."""
        on_host = [each for each in tensors if not isinstance(each, OnGpu)]
        is_copy = kind is aten.copy_ or (kind is aten._to_copy and target == _STAND_IN)
        return is_copy and len(on_host) == 1 and self._is_registered(*extent(on_host[0]))

    @staticmethod
    def _only_indices(args):
        return all(isinstance(each, OnGpu) or not each.ndim for each in tree_leaves([args[0], args[2:3]]))

    @staticmethod
    def _queues(op):
        return "linalg" not in str(op) and "cholesky" not in str(op)  # these wait, to report their errors

    def _later(self, op, args, options, call):
        if op._schema.is_mutable:
            return self.enqueue(call)
        shapes = tree_map_only(
            OnGpu, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_STAND_IN), args
        )
        results = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device="cpu"), op(*shapes, **options))
        pairs = partial(zip, tree_leaves(results), strict=True)
        self.enqueue(lambda: [held.copy_(computed) for held, computed in pairs(tree_leaves(call()))])
        return results

    # libcuda.

    def _is_registered(self, start, end):
        return any(first <= start and end <= first + size for first, size in self.registered.items())

    def __getitem__(self, name):
        def checked(*args):
            return _NOT_SUPPORTED if name in self.faults else int(getattr(self, name)(*args) or 0)

        return CFUNCTYPE(c_int, *driver.SIGNATURES[name])(checked)

    def cuGetErrorName(self, result, text, name=ctypes.create_string_buffer(b"CUDA_ERROR_NOT_SUPPORTED")):  # noqa: B008
        text[0] = ctypes.addressof(name) if result == _NOT_SUPPORTED else None

    def cuMemHostRegister_v2(self, address, size, flags):
        if address in self.registered or not flags & 2:
            return _INVALID_VALUE
        self.registered[address] = size
        return 0

    def cuMemHostUnregister(self, address):
        return self.registered.pop(address, None) is None or self._error is not None

    def cuMemHostGetDevicePointer_v2(self, mapped, address, flags):
        mapped[0] = address + _MAPPING_SHIFT
        return address not in self.registered

    def _on_flag(self, stream, address, work):
        address -= _MAPPING_SHIFT
        if stream != self.cuda_stream or not self._is_registered(address, address + 4):
            return _INVALID_VALUE
        return self.enqueue(partial(work, c_uint32.from_address(address)))

    def cuStreamWriteValue32_v2(self, stream, address, value, flags):
        """A plain store: it wakes no futex."""
        lost = value and "lost write" in self.faults
        return self._on_flag(stream, address, lambda flag: lost or setattr(flag, "value", value))

    def cuStreamWaitValue32_v2(self, stream, address, value, flags):
        def wait(flag):
            while (flag.value != value or "deaf" in self.faults) and not self._stopped:
                time.sleep(2e-5)

        return self._on_flag(stream, address, wait)


class _Renaming(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), options=None):
        if function is not torch.device:
            args, options = tree_map_only(torch.device, lambda d: _STAND_IN if d.type == "cuda" else d, (args, options))
        return function(*args, **options or {})


class _Dispatching(TorchDispatchMode):
    def __init__(self, simulation):
        super().__init__()
        self._simulation = simulation

    def __torch_dispatch__(self, op, types, args=(), options=None):
        return self._simulation.dispatch(op, args, options or {})


def _prepare(compiler, kernel, grid, args, options):
    compiled, _ = compiler.compile(kernel, args, options | {"grid": grid})
    passed = [value for value, kind in zip(args, compiled.src.signature.values(), strict=False) if kind != "constexpr"]
    values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in passed]
    shape = 32 * compiled.metadata.num_warps, compiled.metadata.shared, grid
    return compiled.hash, lambda: ptx_machine.run(compiled.asm["ptx"], *shape, values, checker(args))


@contextmanager
def simulated_gpu():
    """For this thread. Kernels are compiled for sm_89, and an emulator executes their PTX."""
    simulation = Simulation()
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 8,
        "get_device_capability": lambda _: (8, 9),
        "get_device_name": lambda _: "a simulated GPU",
        "memory_allocated": lambda: 0,
        "Stream": lambda: simulation,
        "current_stream": lambda _, ours=threading.current_thread(): (  # noqa: B008
            simulation if threading.current_thread() is ours else _OTHER_STREAM
        ),
        "CUDAGraph": simulation.new_graph,
        "set_device": simulation.set_device,
        "is_initialized": lambda: simulation.opened,
    } | dict.fromkeys(["set_stream", "empty_cache"], lambda *_: None)
    with ExitStack() as stack:
        for context in (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.object(JITFunction, "run", lambda *args, **options: simulation.launch(*args, **options)),
            mock.patch.object(driver, "_library", return_value=simulation),
            _Renaming(),
            _Dispatching(simulation),
        ):
            stack.enter_context(context)
        stack.callback(simulation.stop)
        stack.callback(driver._function.cache_clear)
        yield simulation
