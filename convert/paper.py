"""The `paper` recipe: IQ1_M bases, Q2_K residuals of gate and up, and down a second time in Q4_K (docs/method.md)."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rapidmoe.convert.blocks import quantize_blocks
from rapidmoe.convert.observe import ObservedExperts
from rapidmoe.convert.recipe import Recipe, SplitLayer
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.reference import by_expert
from rapidmoe.moe.arbiter import score_table
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K, BlockExperts, Blocks, row_bytes
from rapidmoe.weights.config import ModelConfig
from rapidmoe.weights.files import Part

# An expert's importance starts from this many average rows, so that one that is rarely routed to still has a sane one.
_PRIOR_ROWS = 8


def split_layer(host: Host, config: ModelConfig, layer: int, observed: ObservedExperts) -> SplitLayer:
    of_inputs, of_activations = importance(config, observed)
    bases, residuals = [], []
    for expert in range(config.experts):
        gate, up, down = observed.read(expert).unbind(1)
        base, residual = [], []
        for matrix in (gate, up):
            base.append(quantize_blocks(host.stream, IQ1_M, matrix, of_inputs[expert]))
            left = matrix - torch.from_numpy(base[-1].dequantize(config.hidden))
            residual.append(quantize_blocks(host.stream, Q2_K, left, of_inputs[expert]))
        bases.append([*base, quantize_blocks(host.stream, IQ1_M, down.T, of_activations[expert])])
        residuals.append([*residual, quantize_blocks(host.stream, Q4_K, down.T, of_activations[expert])])
    base_side, host_side = (BlockExperts(*map(_stack, zip(*side, strict=True))) for side in (bases, residuals))
    return SplitLayer(
        Part(experts={"base": base_side}),
        Part(arrays={"importance": of_inputs.numpy()}, experts={"residual": host_side}),
        score_table(observed.routing.weights.numpy()),
    )


def whole_q4_k(host: Host, read: Callable[[int], Tensor], host_side: Part) -> BlockExperts:
    """A layer's experts as an engine without bases would hold them, for comparison."""
    stored = host_side.experts["residual"]
    assert isinstance(stored, BlockExperts)
    pairs = [
        [quantize_blocks(host.stream, Q4_K, matrix, of_inputs) for matrix in read(expert).unbind(1)[:2]]
        for expert, of_inputs in enumerate(torch.tensor(host_side.arrays["importance"]))
    ]
    gate, up = map(_stack, zip(*pairs, strict=True))
    return BlockExperts(gate, up, stored.down)


def layer_bytes(config: ModelConfig) -> tuple[int, int]:
    hidden, width = config.hidden, config.expert_width
    base = 2 * width * row_bytes(IQ1_M, hidden) + hidden * row_bytes(IQ1_M, width)
    residual = 2 * width * row_bytes(Q2_K, hidden) + hidden * row_bytes(Q4_K, width) + 4 * hidden
    return config.experts * base, config.experts * residual


def importance(config: ModelConfig, observed: ObservedExperts) -> tuple[Tensor, Tensor]:
    """By expert, the summed square of each input of gate and up [E, H], and of down [E, I]."""
    squares = observed.inputs.square()
    of_inputs, visits = (_PRIOR_ROWS * squares.mean(0)).repeat(config.experts, 1), torch.ones(config.experts, 1)
    for expert, rows, _ in by_expert(observed.routing):
        of_inputs[expert] += squares[rows].sum(0)
        visits[expert] = len(rows)
    return of_inputs, observed.power + _PRIOR_ROWS * observed.power.median(1, keepdim=True).values / visits


def _stack(matrices: Sequence[Blocks]) -> Blocks:
    return Blocks(matrices[0].kind, np.stack([matrix.data for matrix in matrices]))


RECIPE = Recipe(split_layer, layer_bytes, weights_per_core_second=2e6, equal_shares=False)
