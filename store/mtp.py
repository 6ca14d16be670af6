"""Keeps an MTP head that RapidMoE cannot run in the bundle, so that using it one day will need no new conversion.

The tensors keep their names and shapes, because such heads differ too much for one layout (docs/internals/bundle.md).
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import GROUP_SIZE, TensorSpecs, total_bytes
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.blocks import quantize_matrix
from rapidmoe.weights.files import writing_part
from rapidmoe.weights.kinds import FLOAT_KINDS, Kind
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.narrow_types import E8M0, FP4
from rapidmoe.weights.tensor_spec import TensorSpec
from rapidmoe.weights.tensors import INTEGER_TYPES, TYPES, StoredTensor

MTP = "mtp.gguf"

_ROUTED_EXPERT = re.compile(r"\.experts\.|_exps\.")
_MAX_LAYERS = 4
_MAX_AXES = 4  # This is GGUF's limit.
_MAX_HEADER_BYTES = 4 << 20  # Every expert may have tensors of its own.


def estimated_bytes(config: ModelConfig, mtp_layers: int) -> int:
    """Estimates the file's size from the number of layers that the source's settings announce."""
    return TensorSpec(Kind.Q8_0, (mtp_layers * _layer_weights(config),)).size_bytes


def max_bytes(config: ModelConfig) -> int:
    """Returns the most that the file may take: a few layers in float32, each with its own embedding and head."""
    weights = _layer_weights(config) + 2 * config.vocab_size * config.hidden_size
    return TensorSpec(Kind.F32, (_MAX_LAYERS * weights,)).size_bytes + _MAX_HEADER_BYTES


def stored_specs(config: ModelConfig, tensors: Mapping[str, StoredTensor]) -> TensorSpecs:
    """Returns the type and shape in which the bundle holds each of the head's tensors."""
    specs = {name: TensorSpec(_stored_kind(tensor), tensor.shape) for name, tensor in tensors.items()}
    if total_bytes(specs) > max_bytes(config) - _MAX_HEADER_BYTES:
        raise RapidMoEError(f"This model's MTP head is larger than {_MAX_LAYERS} of its layers, which no bundle holds.")
    return specs


def write_mtp(path: Path, specs: TensorSpecs, tensors: Mapping[str, StoredTensor]) -> None:
    """Writes the head's tensors as `stored_specs` gave them, a chunk at a time."""
    with writing_part(path, specs) as write:
        for name, tensor in tensors.items():
            kind = specs[name].kind
            for rows in LazyTensor.of(tensor).stored_rows or ():
                if kind.name == tensor.kind and not tensor.matrix_scales:
                    write[name](tensor.stored(rows.span))
                elif kind == Kind.MXFP4:
                    write[name](_mxfp4_blocks(tensor, rows.span))
                else:
                    write[name](quantize_matrix(rows()).data if kind == Kind.Q8_0 else rows())


def _mxfp4_blocks(tensor: StoredTensor, rows: range) -> NDArray[np.uint8]:
    """Rearranges a checkpoint's MXFP4 into GGUF's blocks. Decoding and quantizing it again would take hours.

    A checkpoint has weights 2j and 2j + 1 in byte j. A GGUF block has its scale, and then weights j and j + 16.
    """
    assert tensor.scales is not None
    block_bytes = tensor.scale_block[1] // 2
    pairs = tensor.stored(rows).reshape(-1, block_bytes)
    nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(-1, 2, block_bytes)
    scales = tensor.scales.stored(rows).reshape(-1, 1)
    blocks: NDArray[np.uint8] = np.concatenate([scales, nibbles[:, 0] | nibbles[:, 1] << 4], axis=1)
    return blocks


def _stored_kind(tensor: StoredTensor) -> Kind:
    """Keeps a type that a GGUF can hold as it is. Other types, and experts in floats, become Q8_0."""
    if tensor.kind not in TYPES | INTEGER_TYPES or not 1 <= len(tensor.shape) <= _MAX_AXES or 0 in tensor.shape:
        raise RapidMoEError(
            f"{tensor.name} in {tensor.path} is {tensor.kind} {list(tensor.shape)}, which a bundle cannot hold."
        )
    if tensor.shape[-1] % GROUP_SIZE == 0 and tensor.kind == FP4 and tensor.scales and tensor.scales.kind == E8M0:
        return Kind.MXFP4
    has_own_kind = tensor.kind in Kind.__members__ and tensor.kind != Kind.Q2_0.name and not tensor.matrix_scales
    if has_own_kind and not (Kind[tensor.kind] in FLOAT_KINDS and _ROUTED_EXPERT.search(tensor.name)):
        return Kind[tensor.kind]
    return Kind.F32 if tensor.shape[-1] % GROUP_SIZE else Kind.Q8_0


def _layer_weights(config: ModelConfig) -> int:
    """Returns the number of weights in the last MoE layer, which an MTP head resembles."""
    specs = config.layer_tensors(config.moe_layers[-1]).values()
    return config.expert_shape.weights + sum(math.prod(spec.shape) for spec in specs)
