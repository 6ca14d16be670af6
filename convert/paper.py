"""Splits one layer's experts as the `paper` recipe does (docs/internals/method.md).

Bases are IQ1_M. The host holds what they miss of gate and up in Q2_K, and the whole of down again in Q4_K.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert.blocks import quantize_blocks
from rapidmoe.convert.observe import ObservedExperts
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.reference.experts import by_expert, normalized
from rapidmoe.moe.arbiter import score_table
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K, BlockExperts, QuantMatrix
from rapidmoe.weights.files import Appenders, Part

# An expert's importance starts from this many average rows, so that one that is rarely routed to still has a sane one.
_PRIOR_ROWS = 8


def split_layer(host: Host, shape: ExpertShape, layer: int, observed: ObservedExperts, write: Appenders) -> list[float]:
    """Writes one layer's bases and residuals, and returns its row of `Profile.scores`. It is a `LayerSplitter`.

    The residuals of gate and up are what their bases have missed, but that of down is the whole matrix again. An
    expert's score is its share of its row's routing weight.
    """
    input_importance, activation_importance = (sums.cpu() for sums in importance(shape, observed))
    for expert in range(shape.count):
        gate, up, down = observed.read(expert)
        for name, matrix in (("gate", gate), ("up", up)):
            base = quantize_blocks(host.stream, IQ1_M, matrix, input_importance[expert])
            missed = matrix - torch.from_numpy(base.dequantize())
            write[f"base.{name}"](base.data)
            write[f"residual.{name}"](quantize_blocks(host.stream, Q2_K, missed, input_importance[expert]).data)
        for name, kind in (("base", IQ1_M), ("residual", Q4_K)):
            write[f"{name}.down"](quantize_blocks(host.stream, kind, down, activation_importance[expert]).data)
    write["importance"](input_importance.numpy())
    return score_table(normalized(observed.routing.weights).cpu().numpy())


def whole_q4_k(host: Host, read: Callable[[int], list[Tensor]], host_side: Part) -> BlockExperts:
    """Returns a layer's experts as an engine without bases would hold them, for comparison.

    `read` gives an expert's source matrices, and `host_side` is the layer's residual file, whose down is reused.
    """
    stored = host_side.experts["residual"]
    assert isinstance(stored, BlockExperts)
    gates = []
    ups = []
    for expert, input_importance in enumerate(torch.tensor(host_side.arrays["importance"])):
        gate, up, _ = read(expert)
        gates.append(quantize_blocks(host.stream, Q4_K, gate, input_importance))
        ups.append(quantize_blocks(host.stream, Q4_K, up, input_importance))
    return BlockExperts(_stack(gates), _stack(ups), stored.down)


def importance(shape: ExpertShape, observed: ObservedExperts) -> tuple[Tensor, Tensor]:
    """Returns, for each expert, the summed square of each input of gate and up [E, H], and of down [E, I].

    These weigh the columns in quantizing, as llama.cpp's importance matrix does. Each sum also gets `_PRIOR_ROWS`
    typical rows, so that it is usable for an expert that the calibration text rarely chose.
    """
    squares = observed.inputs.square()
    input_importance = (_PRIOR_ROWS * squares.mean(0)).repeat(shape.count, 1)
    visits = squares.new_ones(shape.count, 1)
    for expert, rows, _ in by_expert(observed.routing):
        input_importance[expert] += squares[rows].sum(0)
        visits[expert] = len(rows)
    median_power = observed.power.median(1, keepdim=True).values
    return input_importance, observed.power + _PRIOR_ROWS * median_power / visits


def _stack(matrices: Sequence[QuantMatrix]) -> QuantMatrix:
    """Stacks one matrix of each expert along a new first axis."""
    return replace(matrices[0], data=np.stack([matrix.data for matrix in matrices]))
