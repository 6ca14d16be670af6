"""The `paper` recipe: IQ1_M bases, Q2_K residuals of gate and up, and down a second time in Q4_K (docs/method.md)."""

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
    of_inputs, of_activations = (sums.cpu() for sums in importance(shape, observed))
    for expert in range(shape.count):
        gate, up, down = observed.read(expert)
        for name, matrix in (("gate", gate), ("up", up)):
            base = quantize_blocks(host.stream, IQ1_M, matrix, of_inputs[expert])
            left = matrix - torch.from_numpy(base.dequantize())
            write[f"base.{name}"](base.data)
            write[f"residual.{name}"](quantize_blocks(host.stream, Q2_K, left, of_inputs[expert]).data)
        for name, kind in (("base", IQ1_M), ("residual", Q4_K)):
            write[f"{name}.down"](quantize_blocks(host.stream, kind, down, of_activations[expert]).data)
    write["importance"](of_inputs.numpy())
    return score_table(normalized(observed.routing.weights).cpu().numpy())


def whole_q4_k(host: Host, read: Callable[[int], list[Tensor]], host_side: Part) -> BlockExperts:
    """A layer's experts as an engine without bases would hold them, for comparison."""
    stored = host_side.experts["residual"]
    assert isinstance(stored, BlockExperts)
    pairs = [
        [quantize_blocks(host.stream, Q4_K, matrix, of_inputs) for matrix in read(expert)[:2]]
        for expert, of_inputs in enumerate(torch.tensor(host_side.arrays["importance"]))
    ]
    gate, up = map(_stack, zip(*pairs, strict=True))
    return BlockExperts(gate, up, stored.down)


def importance(shape: ExpertShape, observed: ObservedExperts) -> tuple[Tensor, Tensor]:
    """By expert, the summed square of each input of gate and up [E, H], and of down [E, I]."""
    squares = observed.inputs.square()
    of_inputs, visits = (_PRIOR_ROWS * squares.mean(0)).repeat(shape.count, 1), squares.new_ones(shape.count, 1)
    for expert, rows, _ in by_expert(observed.routing):
        of_inputs[expert] += squares[rows].sum(0)
        visits[expert] = len(rows)
    return of_inputs, observed.power + _PRIOR_ROWS * observed.power.median(1, keepdim=True).values / visits


def _stack(matrices: Sequence[QuantMatrix]) -> QuantMatrix:
    return replace(matrices[0], data=np.stack([matrix.data for matrix in matrices]))
