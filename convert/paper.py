"""Splits one layer's experts as the `paper` recipe does (docs/internals/method.md).

Bases are IQ1_M. The host holds what they miss of gate and up in Q2_K, and the whole of down again in Q4_K.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert.blocks import quantize_blocks
from rapidmoe.convert.observe import ObservedExpert, ObservedExperts
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.reference.experts import normalized
from rapidmoe.moe.arbiter import score_table
from rapidmoe.moe.shape import ExpertShape
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K, BlockExperts, QuantMatrix
from rapidmoe.weights.files import Appenders, Part

# An expert's importance starts from this many average rows, so that one that is rarely routed to still has a sane one.
_PRIOR_ROWS = 8


def split_layer(
    host: Host, shape: ExpertShape, layer: int, observed: ObservedExperts, files: Sequence[Appenders]
) -> list[float]:
    """Writes one layer's bases and residuals, and returns its row of `Profile.scores`. It is a `LayerSplitter`.

    The residuals of gate and up are what their bases have missed, but that of down is the whole matrix again. An
    expert's score is its share of its row's routing weight.
    """
    layer_file, residual_file = files
    write = layer_file | residual_file
    typical_squares = mean_squares(observed)
    for expert in observed:
        input_importance, activation_importance = (sums.cpu() for sums in importance(observed, expert, typical_squares))
        for name, matrix in (("gate", expert.gate.cpu()), ("up", expert.up.cpu())):
            base = quantize_blocks(host.stream, IQ1_M, matrix, input_importance)
            missed = matrix - torch.from_numpy(base.dequantize())
            write[f"base.{name}"](base.data)
            write[f"residual.{name}"](quantize_blocks(host.stream, Q2_K, missed, input_importance).data)
        for name, kind in (("base", IQ1_M), ("residual", Q4_K)):
            write[f"{name}.down"](quantize_blocks(host.stream, kind, expert.down.cpu(), activation_importance).data)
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


def mean_squares(observed: ObservedExperts) -> Tensor:
    """Returns the mean square [H] of each of the layer's inputs."""
    return observed.inputs.square().mean(0)


def importance(observed: ObservedExperts, expert: ObservedExpert, typical_squares: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the summed square of each input of an expert's gate and up [H], and of its down [I].

    These weigh the columns in quantizing, as llama.cpp's importance matrix does. Each sum also gets `_PRIOR_ROWS`
    typical rows, so that it is usable for an expert that the calibration text rarely chose. `typical_squares` is
    the layer's `mean_squares`.
    """
    input_importance = _PRIOR_ROWS * typical_squares + observed.inputs[expert.rows].square().sum(0)
    return input_importance, expert.power + _PRIOR_ROWS * expert.power.median() / max(len(expert.rows), 1)


def _stack(matrices: Sequence[QuantMatrix]) -> QuantMatrix:
    """Stacks one matrix of each expert along a new first axis."""
    return replace(matrices[0], data=np.stack([matrix.data for matrix in matrices]))
