"""Implements the reference `DenseOps`."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.reference import attention, entries, gated_delta, streams
from rapidmoe.kernels.reference.activation import activate
from rapidmoe.kernels.rope_style import LEADING_HALVES, RopeStyle
from rapidmoe.kernels.sparse import EntryCache, entries_per_page
from rapidmoe.kernels.unfused import UnfusedDense
from rapidmoe.kernels.views import page_of
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.weights.blocks import DenseMatrix


class ReferenceDense(UnfusedDense):
    """Implements `DenseOps`. A matrix is a float tensor of [outputs, inputs]."""

    latent_attention = staticmethod(attention.latent_attention)
    window_attention = staticmethod(attention.window_attention)
    attention = staticmethod(attention.attention)
    pool = staticmethod(entries.pool)
    append_entries = staticmethod(entries.append_entries)
    select_entries = staticmethod(entries.select_entries)
    causal_conv = staticmethod(gated_delta.causal_conv)
    gated_delta = staticmethod(gated_delta.gated_delta)
    hyper_connect = staticmethod(streams.hyper_connect)
    stream_gates = staticmethod(streams.stream_gates)
    average_streams = staticmethod(streams.average_streams)
    write_streams = staticmethod(streams.write_streams)

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    def load_matrix(self, matrix: DenseMatrix) -> Tensor:
        return torch.cat([torch.from_numpy(part.dequantize()) for part in matrix.parts])

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> Tensor:
        """Returns float32 [tokens, width] whatever `bits` is, so that the reference has no rounding of its own."""
        return torch.zeros(pages * PAGE_TOKENS, width, device=self.torch_device)

    def copy_page(self, cache: Tensor, source: int, target: int) -> None:
        page_of(cache, target, PAGE_TOKENS).copy_(page_of(cache, source, PAGE_TOKENS))

    def new_entries(self, pages: int, width: int, group_tokens: int) -> EntryCache:
        values = torch.zeros(pages, entries_per_page(group_tokens), width, device=self.torch_device)
        return EntryCache(values, group_tokens)

    def new_state(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(slots, *shape, device=self.torch_device)

    def linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        if x.ndim == 3:
            return torch.einsum("thi,hoi->tho", x, matrix.reshape(x.shape[1], -1, x.shape[2]))
        return x @ matrix.T

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return layer_norm(x, weight.shape, weight, bias, eps)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return x.add(y, alpha=scale)

    def gate(self, y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
        return (x @ vector).sigmoid()[:, None] * y

    def similarity_gate(self, y: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        similarity: Tensor = (queries * keys).sum(-1, keepdim=True) / y.shape[1] ** 0.5
        return (similarity.sign() * similarity.abs().clamp_min(1e-6).sqrt()).sigmoid() * y[:, None]

    def rope(
        self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, style: RopeStyle = LEADING_HALVES
    ) -> Tensor:
        angles = (positions[:, None, None] - style.lag) * frequencies
        cos = gain * angles.cos()
        sin = gain * angles.sin()
        pairs = len(frequencies)
        if style.trailing_neighbours:
            unrotated, rotated = x.tensor_split([x.shape[-1] - 2 * pairs], -1)
            first, second = torch.unflatten(rotated, -1, (pairs, 2)).unbind(-1)
            rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], -1)
            return torch.cat([unrotated, rotated.flatten(-2)], -1)
        first, second, unrotated = x.split_with_sizes([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], -1)

    def sigmoid_gate(self, y: Tensor, gate: Tensor) -> Tensor:
        return gate.sigmoid() * y

    def activate(self, gate: Tensor, up: Tensor, gain: float, activation: Activation = SWIGLU) -> Tensor:
        return activate(gate, up, activation, gain)
