"""Adds the routed experts' biases. `ExpertOps` says what each function returns."""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.arbiter import pair_stride
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.device import Routing

_BLOCK = 1024


def add_gate_up_biases(gate: Tensor, up: Tensor, routing: Routing, biases: Tensor) -> tuple[Tensor, Tensor]:
    """Returns gate and up [T, K, I] plus their experts' `biases` [E, 2, I]. They are the halves of one tensor."""
    rows, top_k, width = gate.shape
    check_shape("experts", routing.experts, (rows, top_k))
    check_shape("biases", biases, (len(biases), 2, width))
    out = gate.new_empty(rows, top_k, 2 * width)
    _add_gate_up[rows * top_k, triton.cdiv(width, _BLOCK)](
        gates=gate,
        ups=up,
        experts=routing.experts,
        biases=biases,
        out=out,
        width=width,
        pair_stride=pair_stride(gate, up),
        BLOCK=_BLOCK,
    )
    biased_gate, biased_up = out.chunk(2, 2)
    return biased_gate, biased_up


@triton.jit
def _add_gate_up(
    gates: tl.tensor,
    ups: tl.tensor,
    experts: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    pair_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Handles one block of neurons of one pair, which is one routed expert of one row."""
    pair = tl.program_id(0)
    neuron = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = neuron < width
    biases += tl.load(experts + pair) * 2 * width
    out += pair * 2 * width
    gate = tl.load(gates + pair * pair_stride + neuron, exists)
    up = tl.load(ups + pair * pair_stride + neuron, exists)
    tl.store(out + neuron, gate + tl.load(biases + neuron, exists), exists)
    tl.store(out + width + neuron, up + tl.load(biases + width + neuron, exists), exists)


def add_down_biases(x: Tensor, routing: Routing, biases: Tensor) -> Tensor:
    """Returns x [T, H] plus the weighted sum of each row's experts' `biases` [E, H]."""
    rows, hidden = x.shape
    top_k = routing.experts.shape[1]
    check_shape("experts", routing.experts, (rows, top_k))
    check_shape("biases", biases, (len(biases), hidden))
    out = x.new_empty(x.shape)
    _add_down[rows, triton.cdiv(hidden, _BLOCK)](
        x=x,
        experts=routing.experts,
        weights=routing.weights,
        biases=biases,
        out=out,
        hidden=hidden,
        x_stride=x.stride(0),
        TOP_K=top_k,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit
def _add_down(
    x: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    x_stride: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Handles one block of columns of one row."""
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = column < hidden
    total = tl.load(x + row * x_stride + column, exists)
    for rank in range(TOP_K):
        pair = row * TOP_K + rank
        total += tl.load(weights + pair) * tl.load(biases + tl.load(experts + pair) * hidden + column, exists)
    tl.store(out + row * hidden + column, total, exists)
