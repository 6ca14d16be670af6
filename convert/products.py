"""Provides the float matrix product that most of a conversion's time goes into."""

import torch
from torch import Tensor

# torch's own product goes to MKL, which leaves AVX-512 unused on AMD's CPUs. On Zen 4, oneDNN is a fifth faster.
_USES_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# oneDNN compiles a kernel for each new shape, which pays only for a large product.
_MIN_ONEDNN_MULTIPLICATIONS = 1 << 26


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """Returns `x @ matrix.T`, where `x` is [rows, inputs] and `matrix` is [outputs, inputs]."""
    is_large = len(x) * matrix.numel() >= _MIN_ONEDNN_MULTIPLICATIONS
    if not (_USES_ONEDNN and x.is_cpu and is_large):
        return x @ matrix.T
    # The last four arguments ask for no bias and no fused activation.
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")
    return out
