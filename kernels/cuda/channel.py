"""Implements the `cuda` device's `CpuChannel`.

A kernel writes each request into the mailbox, and the `Handoff` announces it.
"""

from dataclasses import dataclass

from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda import requests
from rapidmoe.kernels.cuda.down import Selection
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.kernels.device import PendingMisses, PendingRefinement, Routing


class CudaChannel:
    """Implements `CpuChannel`."""

    def __init__(self, handoff: Handoff) -> None:
        self._handoff = handoff

    def submit_refinement(
        self,
        layer: int,
        x: Tensor,
        routing: Routing,
        gate: Tensor,
        up: Tensor,
        scores: Tensor,
        thresholds: Tensor,
        batch: Batch,
        stages: int = 1,
        vector_gain: float = 1.0,
    ) -> PendingRefinement:
        """Queues a request for the neurons with `scores` that reach their row's threshold, with rough gate and up.

        `gate` and `up` are [T, K, I]. `scores` is [T, K, 3, I], or [T, K] to select whole experts.
        """
        port = self._handoff.refining
        self._check_fits(x, routing, width=gate.shape[2])
        selection = requests.select(
            port.parts,
            layer=layer,
            x=x,
            routing=routing,
            gate=gate,
            up=up,
            scores=scores,
            thresholds=thresholds,
            batch=batch,
            stages=stages,
            vector_gain=vector_gain,
        )
        self._handoff.post(port, len(x))
        return _Refinement(self._handoff, selection)

    def submit_misses(
        self, layer: int, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, noted: Routing, batch: Batch
    ) -> PendingMisses:
        """Queues a request for the experts whose slot in `table` [E] is -1, and copies the routing into `noted`.

        `limits` holds thresholds for vectors [T], or the weights of the experts to refine whole [T, K].
        """
        port = self._handoff.missing
        self._check_fits(x, routing, width=self._handoff.mailbox.shape.width)
        requests.send_misses(
            port.parts, layer=layer, x=x, routing=routing, table=table, limits=limits, noted=noted, urgent=batch.urgent
        )
        self._handoff.post(port, len(x))
        return _Misses(self._handoff, batch.refined)

    def _check_fits(self, x: Tensor, routing: Routing, width: int) -> None:
        """Raises ValueError if the kernels, which check no bounds, would not fit this step into the mailbox."""
        mailbox = self._handoff.mailbox.shape
        rows, hidden = x.shape
        top_k = routing.experts.shape[1]
        if rows > mailbox.rows or (top_k, width, hidden) != (mailbox.top_k, mailbox.width, mailbox.hidden):
            raise ValueError("the step does not fit the mailbox")


@dataclass(frozen=True)
class _Refinement:
    """Implements `PendingRefinement`."""

    handoff: Handoff
    selection: Selection

    def join(self, activations: Tensor) -> Tensor:
        """Waits for the answer, corrects `activations` [T, K, I] in place, and returns the residuals' output [T, H]."""
        port = self.handoff.refining
        self.handoff.await_answer(port, len(activations))
        return requests.join(port.parts, self.selection, activations)


@dataclass(frozen=True)
class _Misses:
    """Implements `PendingMisses`."""

    handoff: Handoff
    refined: Tensor

    def join(self) -> Tensor:
        """Waits for the misses' output [T, H], and adds the cost of what was refined in them to `refined` [T]."""
        port = self.handoff.missing
        self.handoff.await_answer(port, len(self.refined))
        return requests.join_misses(port.parts, self.refined)
