"""Implements the `cpu` device's `CpuChannel`, whose C++ kernels write requests straight into the mailbox."""

from dataclasses import dataclass

from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.results import Results
from rapidmoe.kernels.device import PendingMisses, PendingRefinement, Routing
from rapidmoe.shm.mailbox import Mailbox


@dataclass(frozen=True)
class MailboxChannel:
    """Implements `CpuChannel`. With a `refiner`, a join first computes the answer itself."""

    stream: _native.Stream
    results: Results
    mailbox: Mailbox
    refiner: _native.Refiner | None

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
        """Posts the neurons with `scores` that reach their row's threshold to the mailbox, with rough gate and up.

        `gate` and `up` are [T, K, I]. `scores` is [T, K, 3, I], or [T, K] to select whole experts.
        """
        _native.select(
            self.stream,
            self.mailbox.refining,
            layer,
            batch.urgent,
            x.numpy(),
            routing.experts.numpy(),
            routing.weights.numpy(),
            gate.numpy(),
            up.numpy(),
            scores.numpy(),
            thresholds.numpy(),
            stages,
            vector_gain,
            batch.refined.numpy(),
        )
        return _Refinement(self)

    def submit_misses(
        self, layer: int, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, noted: Routing, batch: Batch
    ) -> PendingMisses:
        """Posts the experts whose slot in `table` [E] is -1 to the mailbox, and copies the routing into `noted`.

        `limits` holds thresholds for vectors [T], or the weights of the experts to refine whole [T, K].
        """
        _native.send_misses(
            self.stream,
            self.mailbox.missing,
            layer,
            batch.urgent,
            x.numpy(),
            routing.experts.numpy(),
            routing.weights.numpy(),
            table.numpy(),
            limits.numpy(),
            noted.experts.numpy(),
            noted.weights.numpy(),
        )
        return _Misses(self, batch.refined)


@dataclass(frozen=True)
class _Refinement:
    """Implements `PendingRefinement`."""

    channel: MailboxChannel
    selection: None = None  # The mailbox itself lists what was selected.

    def join(self, activations: Tensor) -> Tensor:
        """Waits for the answer, corrects `activations` [T, K, I] in place, and returns the residuals' output [T, H]."""
        channel = self.channel
        out = channel.results.empty(len(activations), channel.mailbox.shape.hidden)
        _native.join(channel.stream, channel.mailbox.refining, channel.refiner, activations.numpy(), out.numpy())
        return out


@dataclass(frozen=True)
class _Misses:
    """Implements `PendingMisses`."""

    channel: MailboxChannel
    refined: Tensor

    def join(self) -> Tensor:
        """Waits for the misses' output [T, H], and adds the cost of what was refined in them to `refined` [T]."""
        channel = self.channel
        out = channel.results.empty(len(self.refined), channel.mailbox.shape.hidden)
        _native.join_misses(channel.stream, channel.mailbox.missing, channel.refiner, self.refined.numpy(), out.numpy())
        return out
