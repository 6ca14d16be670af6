"""Opens one GPU, and the one stream on which all of a step runs. Importing this needs no Triton."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from rapidmoe.kernels.device import Outputs
from rapidmoe.protocols.errors import RapidMoEError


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

    def capture(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Records `step` as a CUDA graph, and returns a function that replays it."""
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        self.stream.synchronize()
        gc.disable()  # Freeing another graph would spoil this capture.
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
            if was_collecting:
                gc.enable()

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
