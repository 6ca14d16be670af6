"""Provides the matrix products that most of a conversion's time goes into."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from rapidmoe.kernels.cpu import _native, panels
from rapidmoe.weights.blocks import QuantMatrix
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.quant_types import QUANT_TYPES

# It takes a matrix [outputs, inputs], and returns the function that takes x [rows, inputs] to `x @ matrix.T`.
Multiplier = Callable[[Tensor], Callable[[Tensor], Tensor]]

# torch's own product goes to MKL, which leaves AVX-512 unused on AMD's CPUs. On Zen 4, oneDNN is a fifth faster.
_USES_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# oneDNN compiles a kernel for each new shape, which pays only for a large product.
_MIN_ONEDNN_MULTIPLICATIONS = 1 << 26


def in_floats(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """Implements the exact `Multiplier`, on any torch device."""
    return partial(product, matrix=matrix)


def in_integers(stream: _native.Stream, matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """Implements a `Multiplier` on the CPU's serving kernels, which round the matrix to Q5_0 and the inputs to int8.

    A result is off by about 4%, which is as much as in a 5-bit model. That suits statistics and error feedback. With
    more bits, AVX2 would have to widen its sums so often that it would be no faster than in float32.
    """
    outputs, inputs = matrix.shape
    quant_type = QUANT_TYPES[Kind.Q5_0]
    blocks = np.empty((outputs, quant_type.row_bytes(inputs)), np.uint8)
    padding = -inputs % quant_type.block_weights
    _native.round_to_q5_0(stream, (pad(matrix, (0, padding)) if padding else matrix).contiguous().numpy(), blocks)
    loaded = panels.load_matrix(_aligned_zeros, QuantMatrix(kind=Kind.Q5_0, data=blocks, columns=inputs))

    def multiply(x: Tensor) -> Tensor:
        out = torch.empty(len(x), outputs)
        _native.linear(stream, x.numpy()[:, None], loaded, out.numpy())
        return out

    return multiply


def _aligned_zeros(size_bytes: int) -> NDArray[np.uint8]:
    """Allocates through torch, which starts on a cache line. A `Host` would never free the memory."""
    return torch.zeros(size_bytes, dtype=torch.uint8).numpy()


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """Returns `x @ matrix.T`, where `x` is [rows, inputs] and `matrix` is [outputs, inputs]."""
    is_large = len(x) * matrix.numel() >= _MIN_ONEDNN_MULTIPLICATIONS
    if not (_USES_ONEDNN and x.is_cpu and is_large):
        return x @ matrix.T
    # The last four arguments ask for no bias and no fused activation.
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")
    return out
