"""The float matrix product that most of a conversion's time goes into."""

import torch
from torch import Tensor

# torch's own goes to MKL, which leaves AVX-512 unused on AMD's CPUs. On Zen 4, oneDNN is a fifth faster.
_USES_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_LEAST_PRODUCTS = 1 << 26  # oneDNN compiles each new shape


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """x [rows, inputs] @ matrix [outputs, inputs].T"""
    if not (_USES_ONEDNN and x.is_cpu and len(x) * matrix.numel() >= _LEAST_PRODUCTS):
        return x @ matrix.T
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")
    return out
