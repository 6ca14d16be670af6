"""Opens one GPU, and the one stream on which all of a step runs. Importing this needs no Triton."""

import gc
import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from rapidmoe.kernels.cuda import driver
from rapidmoe.kernels.device import Outputs
from rapidmoe.protocols.errors import RapidMoEError

_PINNED: list[Tensor] = []


class Gpu:
    """Makes a GPU and a new stream current in the calling thread.

    With only one stream, no wait for a flag can depend on work that is queued behind it.
    """

    def __init__(self, name: str) -> None:
        self.device = torch.device(name)
        if not torch.cuda.is_available() or self.device.index >= torch.cuda.device_count():
            raise RapidMoEError(
                f"Cannot use {name}: torch cannot reach it. The driver may be too old for torch's CUDA, "
                f"{torch.version.cuda}. --gpus 0 runs on the CPU."
            )
        torch.cuda.set_device(self.device)
        self.stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.set_stream(self.stream)
        torch.zeros(1, device=self.device)  # This creates the context that the driver's calls need.
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def pinned(self, size_bytes: int) -> Tensor:
        """Returns zeroed host memory that stays mapped and pinned until the process ends.

        If the driver will not pin it, it will not pin the mailbox either. No graph is recorded then, and copies work
        with any memory.
        """
        memory = torch.frombuffer(mmap.mmap(-1, size_bytes), dtype=torch.uint8)
        with suppress(RapidMoEError):
            driver.register(memory.data_ptr(), size_bytes)
            _PINNED.append(memory)
        return memory

    def capture(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Records `step` as a CUDA graph, and returns a function that replays it. All graphs share their memory."""
        pool = next((other.pool() for other in self._graphs), None)
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        self.stream.synchronize()
        gc.disable()  # Freeing another graph would spoil this capture.
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                out = step()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()

        self._graphs.add(graph)

        # A graph holds only the addresses of its inputs, so the default argument keeps them alive.
        def replay(inputs_alive: object = step) -> Outputs:
            graph.replay()
            return out

        return replay


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """Turns torch's out-of-memory error into a message for the user, which ends with `remedy`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise RapidMoEError(f"The GPU's memory ran out. {remedy}") from None
