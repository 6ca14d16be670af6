"""Implements the `cuda` device.

Every operation only queues work on the GPU's stream, and only `download` and `synchronize` wait for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.cuda.channel import CudaChannel
from rapidmoe.kernels.cuda.dense import CudaDense
from rapidmoe.kernels.cuda.experts import CudaExperts
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.kernels.cuda.packing import Packer
from rapidmoe.kernels.device import Candidates, Outputs
from rapidmoe.kernels.views import cut_like, packed_bytes

_CANDIDATES = 64


class CudaDevice:
    """Implements `Device`."""

    graph_rows = (1, 2, 4, 8, 16, 32)

    def __init__(self, gpu: Gpu, handoff: Handoff) -> None:
        self._gpu = gpu
        self._handoff = handoff
        packer = Packer(gpu.device)
        self.dense = CudaDense(gpu, packer)
        self.experts = CudaExperts(gpu, packer)
        self.cpu = CudaChannel(handoff)
        self._downloads = torch.empty(0, dtype=torch.uint8)

    def load_array(self, array: NDArray[Any]) -> Tensor:
        # The array may be a read-only mapping of a file, about which torch would warn, so it is copied first.
        return self.upload(torch.from_numpy(array.copy()))

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().to(self._gpu.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Waits for the GPU, raises if a CPU worker failed or refused a request, and copies the tensor to the host."""
        self._handoff.end_step()
        return tensor.cpu()

    def pinned(self, size_bytes: int) -> Tensor:
        return self._gpu.pinned(size_bytes)

    def download_later(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        """Queues copies into one pinned buffer. If that has to grow, it does so in the warm-up before a capture."""
        if packed_bytes(tensors) > len(self._downloads):
            self._downloads = self.pinned(packed_bytes(tensors))
        targets = cut_like(self._downloads, tensors)
        for target, tensor in zip(targets, tensors, strict=True):
            target.copy_(tensor, non_blocking=True)
        return [target.numpy() for target in targets]

    def synchronize(self) -> None:
        self._handoff.end_step()

    def candidates(self, logits: Tensor, temperatures: Tensor) -> Candidates:
        """Runs on torch's own kernels, for their top-k."""
        top = logits.topk(min(_CANDIDATES, logits.shape[1]), sorted=False)
        return Candidates(top.indices, top.values, (logits / temperatures[:, None]).logsumexp(1))

    def warm_up(self, step: Callable[[], object]) -> None:
        """Runs the step once so that Triton compiles its kernels. No request reaches the CPU workers."""
        with self._handoff.muted():
            step()
        self._handoff.end_step()

    def capture(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Records `step` as a CUDA graph, and returns a function that replays it.

        In eager mode the host waits for each answer of the CPU workers, which a graph cannot record. It then returns
        `step` itself.
        """
        self.warm_up(step)  # CUDA does not allow a kernel to be loaded during a capture.
        if self._handoff.eager:
            return step
        with self._handoff.recording():
            graph = self._gpu.capture(step)

        def replay() -> Outputs:
            self._handoff.begin_step()
            return graph()

        return replay
