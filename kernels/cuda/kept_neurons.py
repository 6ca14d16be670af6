"""Computes the neurons that are kept in float32."""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.cuda.activation import constants_of, factors
from rapidmoe.kernels.cuda.router import DOT_BLOCK, dot
from rapidmoe.kernels.device import Routing


def kept_neurons(
    x: Tensor,
    routing: Routing,
    owners: Tensor,
    vectors: Tensor,
    activation: Activation = SWIGLU,
    biases: Tensor | None = None,
) -> Tensor:
    """Returns the output [T, H] of unquantized neurons `vectors` [n, 3, H], whose experts are `owners` [n]."""
    rows, top_k = routing.experts.shape
    count, _, hidden = vectors.shape
    out = x.new_empty(x.shape)
    _kept_neurons[triton.cdiv(hidden, DOT_BLOCK), rows](
        x=x,
        experts=routing.experts,
        weights=routing.weights,
        owners=owners,
        vectors=vectors,
        biases=biases,
        out=out,
        count=count,
        hidden=hidden,
        x_stride=x.stride(0),
        TOP_K=top_k,
        PADDED_TOP_K=triton.next_power_of_2(top_k),
        PADDED_COUNT=triton.next_power_of_2(count),
        **constants_of(activation),
        BLOCK=DOT_BLOCK,
    )
    return out


@triton.jit
def _kept_neurons(
    x: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    owners: tl.tensor,
    vectors: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    hidden: tl.tensor,
    x_stride: tl.tensor,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one block of one row's output.

    A row is routed to few of the neurons, so each of its programs computes their activations for itself.
    """
    row = tl.program_id(1)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ranks = tl.arange(0, PADDED_TOP_K)[None, :]
    neurons = tl.arange(0, PADDED_COUNT)
    routed = tl.load(experts + row * TOP_K + ranks, ranks < TOP_K, 0)
    is_owner = routed == tl.load(owners + neurons, neurons < count, -1)[:, None]
    left = tl.sum(tl.where(is_owner, tl.load(weights + row * TOP_K + ranks, ranks < TOP_K, 0.0), 0.0), 1)

    total = tl.zeros((BLOCK,), tl.float32)
    for _ in range(tl.sum((left != 0).to(tl.int32))):
        neuron = tl.min(tl.where(left != 0, neurons, PADDED_COUNT))
        weight = tl.sum(tl.where(neurons == neuron, left, 0.0))
        left = tl.where(neurons == neuron, 0.0, left)
        gate = dot(x + row * x_stride, vectors + 3 * neuron * hidden, hidden, BLOCK)
        up = dot(x + row * x_stride, vectors + (3 * neuron + 1) * hidden, hidden, BLOCK)
        if biases is not None:
            gate += tl.load(biases + 2 * neuron)
            up += tl.load(biases + 2 * neuron + 1)
        gate, sigmoid, up = factors(gate, up, LIMIT, ALPHA, UP_OFFSET)
        total += weight * gate * sigmoid * up * tl.load(vectors + (3 * neuron + 2) * hidden + column, column < hidden)
    tl.store(out + row * hidden + column, total, column < hidden)
