"""Spells out the fused operations in terms of the simple ones.

A GPU pays for each launch, so `cuda` has kernels of its own for these. The other devices inherit them from here.
"""

from typing import Protocol

from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import (
    Base,
    Cache,
    DenseOps,
    ExpertOps,
    Gating,
    Matrix,
    PartialDown,
    PendingRefinement,
    Routing,
)
from rapidmoe.kernels.latent import LatentWeights
from rapidmoe.kernels.sparse import ChosenGroups


class _SimpleDense(DenseOps, Protocol):
    """Names what `UnfusedDense` needs of a device besides `DenseOps`."""

    def latent_attention(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        latent: Tensor,
        k_rope: Tensor | None,
        cache: Cache,
        batch: Batch,
        scale: float,
        chosen: ChosenGroups | None = None,
    ) -> Tensor:
        """Computes `attention` with one KV head, after appending the step's tokens to the cache.

        That head's key is `latent` [T, rank] followed by `k_rope` [T, n], and its value is `latent`. A query is `q` [T,
        heads, rank] followed by `q_rope` [T, heads, n]. A model without RoPE has neither part. The result is
        [T, heads, rank].
        """


class _SimpleExperts(ExpertOps, Protocol):
    """Names what `UnfusedExperts` needs of a device besides `ExpertOps`."""

    @property
    def _dense(self) -> DenseOps: ...


class UnfusedDense:
    """Implements part of `DenseOps`."""

    def add_linear(self: DenseOps, onto: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        return self.add(onto, self.linear(x, matrix))

    def add_rms_norm(
        self: DenseOps, x: Tensor, y: Tensor, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = self.add(x, y, scale)
        return total, self.rms_norm(total, weight, eps)

    def mla(
        self: _SimpleDense,
        q: Tensor,
        q_rope: Tensor | None,
        latent: Tensor,
        k_rope: Tensor | None,
        weights: LatentWeights,
        cache: Cache,
        batch: Batch,
        scale: float,
        chosen: ChosenGroups | None = None,
    ) -> Tensor:
        """Runs in the absorbed form: queries go into the latent space and results come out of it."""
        q_latent = self.linear(q, weights.key_up)
        latent = self.rms_norm(latent, weights.norm, weights.eps)
        if weights.frequencies is not None:
            assert q_rope is not None
            assert k_rope is not None
            q_rope = self.rope(q_rope, batch.positions, weights.frequencies, weights.rope_gain)
            k_rope = self.rope(k_rope[:, None], batch.positions, weights.frequencies, weights.rope_gain)[:, 0]
        out = self.latent_attention(q_latent, q_rope, latent, k_rope, cache, batch, scale, chosen)
        return self.linear(out, weights.value_up).flatten(1)


class UnfusedExperts:
    """Implements part of `ExpertOps`, for a device that does not run beside its refiner."""

    def route_and_rotate(self: ExpertOps, x: Tensor, gating: Gating, signs: Tensor) -> tuple[Routing, Tensor]:
        return self.route(x, gating), self.rotate(x, signs)

    def begin_down(self, activations: Tensor, routing: Routing, base: Base, refinement: PendingRefinement) -> None:
        return None

    def finish_down(
        self: _SimpleExperts,
        activations: Tensor,
        routing: Routing,
        base: Base,
        begun: PartialDown | None,
        *,
        from_cpu: Tensor,
        signs: Tensor,
        onto: Tensor,
    ) -> Tensor:
        rotated = self._dense.add(self.base_down(activations, routing, base), from_cpu)
        return self._dense.add(onto, self.rotate(rotated, signs, inverse=True))
