"""Names the tensor types of GGUF that RapidMoE knows, and decodes them as ggml does."""

from enum import IntEnum
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray


class Kind(IntEnum):
    """Gives each type its number in GGUF. The `gguf` package's own list lacks Q2_0, and takes these for its own."""

    F32 = 0
    F16 = 1
    BF16 = 30
    Q2_0 = 42
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ1_S = 19
    IQ1_M = 29
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ2_S = 22
    IQ3_XXS = 18
    IQ3_S = 21
    IQ4_NL = 20
    IQ4_XS = 23
    TQ1_0 = 34
    TQ2_0 = 35
    MXFP4 = 39
    NVFP4 = 40
    I8 = 24
    I32 = 26
    I64 = 27


# The integer types hold codes, indices and constants, but no model has weights of them.
WEIGHT_KINDS = tuple(kind for kind in Kind if kind not in (Kind.I8, Kind.I32, Kind.I64))
MODEL_KINDS = (*WEIGHT_KINDS, Kind.I32, Kind.I64)  # A model's GGUF may have these.
FLOAT_KINDS = (Kind.F32, Kind.F16, Kind.BF16)


class BlockSize(NamedTuple):
    """Says how many weights a type stores together, and in how many bytes. A float is a block of one."""

    weights: int
    size_bytes: int


def block_size(kind: Kind) -> BlockSize:
    if kind == Kind.Q2_0:
        return BlockSize(weights=64, size_bytes=18)
    return BlockSize(*gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)])


def dequantize(data: NDArray[np.uint8], kind: Kind) -> NDArray[np.float32]:
    """Returns the weights of whole blocks, in one flat array."""
    if kind == Kind.Q2_0:
        return _dequantize_q2_0(data.reshape(-1, block_size(kind).size_bytes))
    # The library decodes one long row in one pass, but several rows in batches of 16.
    return np.asarray(gguf.dequantize(data.ravel(), gguf.GGMLQuantizationType(kind)), np.float32)


def _dequantize_q2_0(blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Decodes blocks of an fp16 scale and 64 levels of two bits, lowest first. A weight is scale x (level - 1)."""
    scales = blocks[:, :2].view(np.float16).astype(np.float32)
    levels = blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8) & 3
    return (scales * (levels.reshape(len(blocks), -1).astype(np.float32) - 1)).ravel()
