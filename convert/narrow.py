"""Rounds dense matrices to 4 or 5 bits, with GPTQ's error feedback (Frantar et al., 2022).

All the types here have blocks of 32 weights, each of which is the block's scale times one of a few levels. The scales
are chosen first. The columns are then rounded in order of their inputs' energy, and those that are left make up for
each one's error, as far as their inputs predict its input.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.layers.common.spec import GROUP_SIZE
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import LazyTensor

# These are ggml's levels, in the order of their codes.
_LEVELS = {
    Kind.IQ4_NL: (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    Kind.Q5_0: tuple(range(-16, 16)),
}
# The search for a block's scale tries these factors on the scale that takes its largest weight to the lowest level.
_SCALE_FACTORS = (1.0, 0.96, 0.92, 1.04, 1.08, -1.08, -1.14)
# Errors are fed back only within windows of at most this many columns. With rows of 16,384, a whole covariance
# would take a gigabyte, and the calibration text would have too few tokens to estimate it.
_MAX_WINDOW_COLUMNS = 1024
_COLUMNS_AT_ONCE = 32
_WEIGHTS_AT_ONCE = 1 << 22
_DAMPING = 0.03


class InputCovariance:
    """Adds up the covariance of a matrix's inputs, within each of some equal windows of its columns."""

    def __init__(self, columns: int, torch_device: torch.device) -> None:
        widths = range(_MAX_WINDOW_COLUMNS, 0, -GROUP_SIZE)
        width = next(width for width in widths if columns % width == 0)
        self._sums = torch.zeros(columns // width, width, width, device=torch_device)
        self._samples = 0

    def add(self, x: Tensor) -> None:
        """Counts the inputs [tokens, columns]."""
        by_window = x.reshape(len(x), len(self._sums), -1).transpose(0, 1)
        self._sums.baddbmm_(by_window.mT, by_window)
        self._samples += len(x)

    def regularized(self) -> Tensor:
        """Returns [windows, width, width] in float64, with a mean variance near 1.

        The fewer samples there were, the less their correlations count.
        """
        sums = self._sums.double()
        variances = sums.diagonal(dim1=1, dim2=2)
        width = variances.shape[1]
        shrunk = sums.lerp(variances.diag_embed(), width / (width + self._samples))
        return shrunk / variances.mean().clamp_min(1e-30) + _DAMPING * torch.eye(width, device=sums.device)


def narrow_blocks(matrix: LazyTensor, kind: Kind, inputs: InputCovariance) -> Iterator[NDArray[np.uint8]]:
    """Yields a matrix as GGUF's blocks of this type, some rows at a time."""
    rounder = _Rounder(kind, inputs.regularized())
    for read in matrix.chunks:
        chunk = torch.from_numpy(read()).reshape(-1, rounder.columns)
        for rows in torch.split(chunk, max(_WEIGHTS_AT_ONCE // rounder.columns, 1)):
            yield rounder.blocks(rows)


class _Rounder:
    """Rounds rows of one matrix, on the torch device that holds its inputs' `covariance` [windows, width, width]."""

    def __init__(self, kind: Kind, covariance: Tensor) -> None:
        windows, width, _ = covariance.shape
        self.columns = windows * width
        self._torch_device = covariance.device
        self._levels = torch.tensor(_LEVELS[kind], dtype=torch.float32).to(covariance.device)
        # The levels are integers, so all the values between two neighbouring halves are nearest to the same one.
        quarters = torch.arange(-256, 256, device=covariance.device) / 2 + 0.25
        self._code_of_half = torch.bucketize(quarters, (self._levels[1:] + self._levels[:-1]) / 2)
        self._level_of_half = self._levels[self._code_of_half]

        order = covariance.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
        in_order = covariance.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
        factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(in_order)), upper=True).float()
        pivots = factor.diagonal(dim1=1, dim2=2)
        self._feedback = (factor / pivots[:, :, None]).mT.contiguous()  # [windows, to, from]
        self._order = (order + width * torch.arange(windows, device=order.device)[:, None]).flatten()
        self._place = self._order.argsort()
        # This is what a column's squared error costs, after the later columns have made up for what they can.
        self._importance = pivots.flatten()[self._place].pow(-2).view(-1, GROUP_SIZE)

    def blocks(self, rows: Tensor) -> NDArray[np.uint8]:
        """Returns rows [n, columns] as blocks, [n, blocks of a row, bytes of a block]."""
        by_block = rows.to(self._torch_device).view(len(rows), -1, GROUP_SIZE)
        scales = self._choose_scales(by_block)
        shape = (*self._feedback.shape[:2], len(rows))
        weights = by_block.flatten(1).T[self._order].view(shape)
        steps = scales.float().T[self._order // GROUP_SIZE].view(shape)
        codes = self._round_with_feedback(weights, steps).flatten(0, 1)[self._place].T
        return _pack(codes.reshape(by_block.shape).cpu().numpy(), scales.cpu().numpy(), levels=len(self._levels))

    def _choose_scales(self, by_block: Tensor) -> Tensor:
        """Returns the fp16 scale [n, blocks] with which each block's nearest levels have the least weighted error."""
        largest = by_block.take_along_dim(by_block.abs().argmax(2, keepdim=True), 2)
        best_scales = by_block.new_zeros(by_block.shape[:2])
        best_gains = torch.zeros_like(best_scales)
        for factor in _SCALE_FACTORS:
            levels = self._level_of_half[_halves(by_block, largest * (factor / self._levels[0]))]
            weighted = levels * self._importance
            products = (weighted * by_block).sum(2)
            scales = products / (weighted * levels).sum(2)  # This is the least-squares fit to those levels.
            is_better = scales * products > best_gains
            best_scales = scales.where(is_better, best_scales)
            best_gains = (scales * products).where(is_better, best_gains)
        return best_scales.half()

    def _round_with_feedback(self, weights: Tensor, steps: Tensor) -> Tensor:
        """Returns the codes of `weights` [windows, width, n], whose scales are `steps`. It overwrites the weights."""
        codes = torch.empty_like(weights, dtype=torch.uint8)
        for first in range(0, weights.shape[1], _COLUMNS_AT_ONCE):
            end = first + _COLUMNS_AT_ONCE
            # A column holds its error once it is rounded. One product feeds in those of all the earlier runs.
            weights[:, first:end] -= self._feedback[:, first:end, :first] @ weights[:, :first]
            for column in range(first, end):
                from_run = self._feedback[:, column, None, first:column] @ weights[:, first:column]
                target = weights[:, column] - from_run[:, 0]
                halves = _halves(target, steps[:, column])
                codes[:, column] = self._code_of_half[halves]
                weights[:, column] = target - self._level_of_half[halves] * steps[:, column]
        return codes


def _halves(weights: Tensor, scales: Tensor) -> Tensor:
    """Counts the halves from -128 up to each weight divided by its scale. A scale of 0 gives some valid count too."""
    return (weights / (scales / 2)).nan_to_num_().add_(256).clamp_(0, 511).int()


def _pack(codes: NDArray[np.uint8], scales: NDArray[np.float16], levels: int) -> NDArray[np.uint8]:
    """Lays out blocks as ggml does: the scale, any fifth bits, and then the nibbles of codes i and i + 16 in byte i."""
    low, high = np.split(codes & 15, 2, axis=2)
    fifth_bits = [np.packbits(codes >> 4, axis=2, bitorder="little")] if levels > 16 else []
    return np.concatenate([scales[:, :, None].view(np.uint8), *fifth_bits, low | high << 4], axis=2)
