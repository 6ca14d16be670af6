"""Implements the reference `DenseOps`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.reference import gated_delta
from rapidmoe.kernels.reference.activation import activate
from rapidmoe.kernels.views import page_of
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.weights.blocks import DenseMatrix

_QUERY_ROWS = 256  # The attention scores of this many rows are in memory at once.


def _by_sequence(new: Tensor, cache: Tensor, batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Appends `new` to the cache, and then walks the step's rows a few at a time, within one sequence.

    It yields those rows, all that their sequence has cached, and the causal mask [rows, cached tokens].
    """
    for sequence in torch.unique(batch.sequences).tolist():
        rows = torch.where(batch.sequences == sequence)[0]
        context = torch.arange(int(batch.positions[rows].max()) + 1, device=new.device)
        cache_rows = batch.page_tables[sequence, context // PAGE_TOKENS] * PAGE_TOKENS + context % PAGE_TOKENS
        cache[cache_rows[batch.positions[rows]]] = new[rows]
        for query_rows in torch.split(rows, _QUERY_ROWS):
            yield query_rows, cache[cache_rows], context <= batch.positions[query_rows, None]


class ReferenceDense:
    """Implements `DenseOps`. A matrix is a float tensor of [outputs, inputs]."""

    causal_conv = staticmethod(gated_delta.causal_conv)
    gated_delta = staticmethod(gated_delta.gated_delta)

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    def load_matrix(self, matrix: DenseMatrix) -> Tensor:
        return torch.cat([torch.from_numpy(part.dequantize()) for part in matrix.parts])

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> Tensor:
        """Returns float32 [tokens, width] whatever `bits` is, so that the reference has no rounding of its own."""
        return torch.zeros(pages * PAGE_TOKENS, width, device=self.torch_device)

    def copy_page(self, cache: Tensor, source: int, target: int) -> None:
        page_of(cache, target, PAGE_TOKENS).copy_(page_of(cache, source, PAGE_TOKENS))

    def new_state(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(slots, *shape, device=self.torch_device)

    def linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        if x.ndim == 3:
            return torch.einsum("thi,hoi->tho", x, matrix.reshape(x.shape[1], -1, x.shape[2]))
        return x @ matrix.T

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return x.add(y, alpha=scale)

    def gate(self, y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
        return (x @ vector).sigmoid()[:, None] * y

    def rope(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        angles = positions[:, None, None] * frequencies
        cos = gain * angles.cos()
        sin = gain * angles.sin()
        pairs = len(frequencies)
        first, second, unrotated = x.split_with_sizes([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], -1)

    def sigmoid_gate(self, y: Tensor, gate: Tensor) -> Tensor:
        return gate.sigmoid() * y

    def activate(self, gate: Tensor, up: Tensor, gain: float, activation: Activation = SWIGLU) -> Tensor:
        return activate(gate, up, activation, gain)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        """Appends k and v [T, KV heads, D] to the cache, and then attends causally from q [T, heads, D]."""
        out = q.new_empty(q.shape)
        for rows, cached, visible in _by_sequence(torch.cat([k, v], 1).flatten(1), cache, batch):
            # A cached token is its keys and then its values. torch wants each as [1, heads, tokens, D].
            keys, values = cached.view(-1, 2, *k.shape[1:]).permute(1, 2, 0, 3)[:, None]
            queries = q[rows].transpose(0, 1)[None]
            mixed = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
            out[rows] = mixed[0].transpose(0, 1)
        return out

    def latent_attention(
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, cache: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        """Appends `latent` [T, rank] and `k_rope` [T, n] to the cache, and returns MLA's output [T, heads, rank].

        A query is `q` [T, heads, rank] followed by `q_rope` [T, heads, n].
        """
        out = q.new_empty(q.shape)
        for rows, keys, visible in _by_sequence(torch.cat([latent, k_rope], 1), cache, batch):
            scores = torch.cat([q[rows], q_rope[rows]], 2) @ keys.T * scale
            out[rows] = scores.masked_fill_(~visible[:, None], -torch.inf).softmax(-1) @ keys[:, : q.shape[2]]
        return out
