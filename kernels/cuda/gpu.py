"""One GPU and the one stream that all our work takes on it. Importing this needs no Triton."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from rapidmoe.protocols.errors import RapidMoEError


class Gpu:
    """Becomes the calling thread's current device. With one stream, no flag can wait on work queued behind it."""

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
        torch.zeros(1, device=self.device)  # the driver's calls need the context that this makes current

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        self.stream.synchronize()
        gc.disable()  # freeing another graph would spoil this one
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                out = step()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        finally:
            if collecting:
                gc.enable()

        def replay(inputs_alive: object = step) -> Tensor:  # a graph holds only their addresses
            graph.replay()
            return out

        return replay


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise RapidMoEError(f"The GPU's memory ran out. {remedy}") from None
