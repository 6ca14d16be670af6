"""Recognizes the quantized formats of safetensors, and joins each quantized tensor to its scales.

A checkpoint may mix formats, so each tensor's is told from its own name and type and from those of its scales.
"""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, Only, read_keys
from rapidmoe.weights.narrow_types import E8M0, FP4, FP8, INT4
from rapidmoe.weights.tensors import ACTIVATION_SCALES, StoredTensor

SUPPORTED = "F32, BF16, F16, FP8, MXFP8, MXFP4, NVFP4, symmetric INT4 of compressed-tensors, and GGUF"

Tensors = dict[str, StoredTensor]

_FP8_BLOCK = 128
_MX_BLOCK = 32  # In MXFP4 and MXFP8, this many weights of a row share a power of two.
_FLOAT_TYPES = ("F32", "BF16", "F16")
_BYTE_TYPES = ("U8", "I8")
_SHARD = re.compile(r"(?P<table>.*)\.shard_\d+\.weight")

_METHODS = ("fp8", "mxfp4", "modelopt", "modelopt_mixed", "compressed-tensors")
# These are the names that NVIDIA's tool has for the formats. MIXED_PRECISION stands for several.
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "MXFP8")
# Any other value of these keys changes what the tensors mean, in a way that their names and shapes do not show.
_KEYS: KeyTable = {
    "weight_block_size": Only([_FP8_BLOCK, _FP8_BLOCK]),
    "quant_algo": Only(*_ALGORITHMS, "MIXED_PRECISION"),
    "transform_config": Only(),
    "sparsity_config": Only(),
    "config_groups": dict[str, dict[str, Any]],
}
_WEIGHT_KEYS: KeyTable = {
    "symmetric": Only(True),
    "block_structure": Only([_FP8_BLOCK, _FP8_BLOCK]),
    "actorder": Only("weight", "static", False),
}


def check_quantization(config: object, where: Path) -> None:
    """Refuses a `quantization_config` that cannot be read, before any weight is downloaded."""
    if not isinstance(config, dict) or config.get("quant_method") not in _METHODS:
        raise RapidMoEError(
            f"In {where}, quantization_config {config!r:.200} is not supported. Supported: {SUPPORTED}."
        )
    for group in read_keys(config, _KEYS, where).get("config_groups", {}).values():
        weights = read_keys(group, {"weights": dict[str, Any]}, where).get("weights", {})
        read_keys(weights, _WEIGHT_KEYS, where)
        read_keys(weights, {"num_bits": Only(4) if weights.get("type") == "int" else Only(4, 8)}, where)


def with_scales(stored: Tensors) -> Tensors:
    """Returns the tensors as the model names them. Each quantized one has its true shape, and carries its scales."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(ACTIVATION_SCALES)}
    _share_table_scales(tensors)
    for name, tensor in list(tensors.items()):
        if name.endswith(("_scale", "_scale_inv", "_scales", ".scale")):
            continue
        if name.endswith("_blocks") and tensor.kind in _BYTE_TYPES:
            del tensors[name]
            joined = _stacked_mxfp4(tensor, tensors)
        elif name.endswith(".weight_packed"):
            del tensors[name]
            joined = _packed(tensor, tensors)
        elif name.endswith(".weight") and tensor.kind in _BYTE_TYPES and tensor.shape:
            joined = _fp4(tensor, tensors)
        elif tensor.kind == FP8:
            joined = _fp8(tensor, tensors)
        else:
            continue
        tensors[joined.name] = joined
    return tensors


def _share_table_scales(tensors: Tensors) -> None:
    """Gives each shard of a table, `X.shard_N.weight`, the one scale that they have in common.

    That is `X.weight_scale` in FP8. In NVFP4 it is `X.weight_scale_2`, and each shard has its own block scales too.
    """
    shared: Tensors = {}
    for name, tensor in tensors.items():
        suffix = "_scale" if tensor.kind == FP8 else "_scale_2"
        shard = _SHARD.fullmatch(name)
        if shard and (scale := tensors.get(f"{shard['table']}.weight{suffix}")):
            shared[name + suffix] = scale
    for name, scale in shared.items():
        tensors.setdefault(name, scale)
        tensors.pop(scale.name, None)


def _fp8(tensor: StoredTensor, tensors: Tensors) -> StoredTensor:
    """Joins FP8 to its scales: one for the whole matrix, each row, each 32 of a row, or each block of 128 x 128."""
    scales = _take_scales(tensor, tensors)
    if math.prod(scales.shape) == 1:
        return replace(tensor, matrix_scales=_matrix_scale(scales))
    # NVIDIA's tool stores the scales of rows as a vector, and those of blocks as [rows, 1, columns, 1].
    if len(tensor.shape) == 2 and scales.shape == tensor.shape[:1]:
        scales = replace(scales, shape=(*scales.shape, 1))
    elif len(tensor.shape) == 2 and scales.shape[1::2] == (1, 1):
        scales = replace(scales, shape=scales.shape[::2])
    if scales.shape == (*tensor.shape[:-1], 1):
        return _in_blocks(tensor, scales, block=(1, tensor.shape[-1]))
    if tensor.shape == (*scales.shape[:-1], scales.shape[-1] * _MX_BLOCK):
        return _in_blocks(tensor, scales, block=(1, _MX_BLOCK))
    return _in_blocks(tensor, scales, block=(_FP8_BLOCK, _FP8_BLOCK))


def _fp4(packed: StoredTensor, tensors: Tensors) -> StoredTensor:
    """Joins pairs of FP4 to their scales. With a power of two for 32 that is MXFP4, and with FP8 for 16 it is NVFP4.

    NVFP4 also has one number for the whole matrix. NVIDIA's tool stores a factor, and compressed-tensors a divisor.
    """
    tensor = replace(packed, kind=FP4, shape=(*packed.shape[:-1], 2 * packed.shape[-1]))
    scales = _take_scales(tensor, tensors)
    if scales.kind != FP8:
        if scales.kind != E8M0:
            raise _unsupported(packed, f"{packed.kind} with scales of {scales.kind}")
        return _in_blocks(tensor, scales, block=(1, _MX_BLOCK))
    divisor = tensors.pop(f"{tensor.name}_global_scale", None)
    whole = divisor or tensors.pop(f"{tensor.name}_scale_2", None)
    if whole is None:
        raise RapidMoEError(
            f"{tensor.name} in {tensor.path} is NVFP4, so it needs {tensor.name}_scale_2. That is missing."
        )
    tensor = _in_blocks(tensor, scales, block=(1, 16))
    return replace(tensor, matrix_scales=_matrix_scale(whole), matrix_scales_divide=divisor is not None)


def _stacked_mxfp4(blocks: StoredTensor, tensors: Tensors) -> StoredTensor:
    """Reads `X_blocks` [experts, rows, blocks, 16 bytes] and `X_scales` as X."""
    shape = (*blocks.shape[:-2], math.prod(blocks.shape[-2:]))
    return _fp4(replace(blocks, name=blocks.name.removesuffix("_blocks"), shape=shape), tensors)


def _packed(packed: StoredTensor, tensors: Tensors) -> StoredTensor:
    """Reads a `weight_packed` of compressed-tensors, which is FP4 in bytes or else INT4 with eight to an int32."""
    name = packed.name.removesuffix("_packed")
    # The stated shape is not needed: a row that ends within a word will not have the length that the config implies.
    tensors.pop(f"{name}_shape", None)
    if len(packed.shape) < 2 or packed.kind not in ("U8", "I32"):
        raise _unsupported(packed, f"{packed.kind} {list(packed.shape)}")
    if packed.kind == "U8":
        return _fp4(replace(packed, name=name), tensors)
    columns = 8 * packed.shape[-1]
    tensor = replace(packed, name=name, kind=INT4, shape=(*packed.shape[:-1], columns))
    scales = _take_scales(tensor, tensors)
    groups = scales.shape[-1] if scales.shape else 0
    if groups == 0 or columns % groups:
        raise _unsupported(packed, f"INT4 with {columns} columns and scales of shape {list(scales.shape)}")
    return _in_blocks(tensor, scales, block=(1, columns // groups))


def _take_scales(tensor: StoredTensor, tensors: Tensors) -> StoredTensor:
    """Removes a tensor's scales from `tensors`, and returns them. In spite of its name, `_scale_inv` multiplies too."""
    name = tensor.name
    for scales_name in (
        f"{name}_scale_inv",
        f"{name}_scale",
        f"{name}_scales",
        f"{name.removesuffix('.weight')}.scale",
    ):
        if scales := tensors.pop(scales_name, None):
            if scales.kind not in (*_FLOAT_TYPES, FP8, E8M0, "U8"):
                raise _unsupported(scales, scales.kind)
            return replace(scales, kind=E8M0) if scales.kind == "U8" else scales
    raise RapidMoEError(
        f"{name} in {tensor.path} is {tensor.kind}, so it needs scales, such as {name}_scale_inv. They are missing."
    )


def _in_blocks(tensor: StoredTensor, scales: StoredTensor, block: tuple[int, int]) -> StoredTensor:
    """Gives a tensor its scales, and raises unless there is one for each block."""
    if len(tensor.shape) < 2:
        raise _unsupported(tensor, f"a vector of {tensor.kind}")
    blocks = [math.ceil(size / max(step, 1)) for size, step in zip(tensor.shape[-2:], block, strict=True)]
    shape = (*tensor.shape[:-2], *blocks)
    if scales.shape != shape:
        raise RapidMoEError(
            f"{tensor.name} in {tensor.path} is {tensor.kind}, so it needs {scales.name} of shape {list(shape)}. "
            f"That is {scales.kind} {list(scales.shape)}."
        )
    return replace(tensor, scales=scales, scale_block=block)


def _matrix_scale(scale: StoredTensor) -> StoredTensor:
    """Checks that a tensor is a single number, and presents it as a vector."""
    if math.prod(scale.shape) != 1 or scale.kind not in (*_FLOAT_TYPES, E8M0):
        raise _unsupported(scale, f"{scale.kind} {list(scale.shape)}")
    return replace(scale, shape=(1,))


def _unsupported(tensor: StoredTensor, description: str) -> RapidMoEError:
    return RapidMoEError(f"{tensor.name} in {tensor.path} is {description}. Supported: {SUPPORTED}.")
