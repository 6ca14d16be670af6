"""Random operands for the causal convolution and the gated delta rule, and steps that exercise their state."""

import math
from typing import NamedTuple

import torch

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.delta_weights import DeltaWeights


class Piece(NamedTuple):
    """Describes one sequence's part of a step."""

    rows: int
    read: int
    write: int


SLOTS = 5
# Slot 1 becomes a snapshot that two later steps start from. Some pieces are shorter than a convolution's history.
STEPS = [
    [Piece(70, -1, 1), Piece(1, -1, 4), Piece(5, -1, -1)],
    [Piece(2, 4, 4), Piece(32, 1, 0), Piece(9, 1, 2)],
    [Piece(1, 0, 0), Piece(1, 4, 3), Piece(1, -1, -1), Piece(1, 2, -1)],
    [Piece(1, 1, 1), Piece(1, 3, 3), Piece(1, 0, 0), Piece(1, 2, 2), Piece(1, 4, 4)],
]


def batch_of_pieces(pieces):
    rows, reads, writes = torch.tensor(pieces).T
    batch = empty_batch(int(rows.sum()), len(pieces), pages=1, layers=1, urgent=False)
    batch.row_starts[1:] = rows.cumsum(0)
    batch.sequences[:] = torch.repeat_interleave(rows)
    batch.read_slots[:] = reads
    batch.write_slots[:] = writes
    return batch


class Convolution(NamedTuple):
    channels: int
    taps: int
    dilation: int = 1

    @property
    def state_shape(self):
        return (self.taps - 1) * self.dilation, self.channels

    def weights(self):
        return torch.randn(self.taps, self.channels)

    def inputs(self, rows):
        return torch.randn(rows, self.channels + 3)

    def run(self, dense, x, weights, state, batch):
        return dense.causal_conv(x[:, 1:-2], weights, state, batch, self.dilation)


class DeltaRule(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool = False
    lower_bound: float | None = None

    @property
    def state_shape(self):
        return self.value_heads, self.key_dim, self.value_dim

    @property
    def _decay_shape(self):
        return (self.value_heads,) if self.lower_bound is None else (self.value_heads, self.key_dim)

    @property
    def _widths(self):
        keys = self.key_heads * self.key_dim
        return [keys, keys, self.value_heads * self.value_dim, self.value_heads, math.prod(self._decay_shape)]

    def weights(self):
        """The first head forgets almost nothing, and the last one nearly everything at each row.

        With a lower bound, the channels of the last head differ as widely, and some stay at that bound.
        """
        dt_bias = torch.randn(self._decay_shape) * (1 if self.lower_bound is None else 3)
        return DeltaWeights(-torch.logspace(-3, 1.2, self.value_heads), dt_bias, self.tiled, self.lower_bound)

    def inputs(self, rows):
        return torch.randn(rows, sum(self._widths))

    def split(self, x):
        """Returns q, k, v, a and b as column slices."""
        q, k, v, b, a = x.split(self._widths, 1)
        a = a.unflatten(1, self._decay_shape)
        keys = self.key_heads, self.key_dim
        return q.unflatten(1, keys), k.unflatten(1, keys), v.unflatten(1, (self.value_heads, self.value_dim)), a, b

    def run(self, dense, x, weights, state, batch):
        return dense.gated_delta(*self.split(x), weights, state, batch)
