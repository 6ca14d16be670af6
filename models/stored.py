"""A served model's weights apart from its routed experts, loaded for a device."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rapidmoe.kernels.device import Device, Weights
from rapidmoe.weights.bundle import EMBEDDING, HEAD
from rapidmoe.weights.files import Part, dequantize_matrix
from rapidmoe.weights.served import Served


def load_weights(device: Device, part: Part) -> Weights:
    return Weights(
        {name: device.load_matrix(blocks) for name, blocks in part.matrices.items()},
        {name: device.load_array(array) for name, array in part.arrays.items() if not name.startswith("experts.")},
    )


def load_head(device: Device, model: Served) -> Weights:
    part = model.part(HEAD)
    if model.config.tied_head:
        part = replace(part, matrices={"output": model.part(EMBEDDING).matrices["embedding"]})
    return load_weights(device, part)


class Embedding:
    """Stays on the host, where a step reads only its own tokens' rows."""

    def __init__(self, model: Served) -> None:
        self._blocks = model.part(EMBEDDING).matrices["embedding"].copy()
        self._scale = model.config.embedding_scale

    def __call__(self, tokens: Sequence[int]) -> Tensor:
        rows = dequantize_matrix(self._blocks[tokens or [0]])[: len(tokens)]  # the library cannot take none
        return torch.from_numpy(rows * self._scale)
