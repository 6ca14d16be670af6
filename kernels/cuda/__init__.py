"""Implements the `cuda` device: Triton kernels, each beside its launcher, and the hand-off to a CPU worker."""

import os

# Triton 3.9 warns that it will stop fusing multiplies with adds, unless it is told to go on.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
