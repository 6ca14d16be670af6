"""A bundle's weights apart from its routed experts, loaded for a device."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rapidmoe.kernels.device import Device, Weights
from rapidmoe.weights.bundle import EMBEDDING, HEAD, Bundle
from rapidmoe.weights.files import Part, dequantize_matrix


def load_weights(device: Device, part: Part) -> Weights:
    return Weights(
        {name: device.load_matrix(blocks) for name, blocks in part.matrices.items()},
        {name: device.load_array(array) for name, array in part.arrays.items() if not name.startswith("experts.")},
    )


def load_head(device: Device, bundle: Bundle) -> Weights:
    part = bundle.part(HEAD)
    if bundle.config.tied_head:
        part = replace(part, matrices={"output": bundle.part(EMBEDDING).matrices["embedding"]})
    return load_weights(device, part)


class Embedding:
    """Stays on the host, where a step reads only its own tokens' rows."""

    def __init__(self, bundle: Bundle) -> None:
        self._blocks = bundle.part(EMBEDDING).matrices["embedding"].copy()
        self._scale = bundle.config.embedding_scale

    def __call__(self, tokens: Sequence[int]) -> Tensor:
        return torch.from_numpy(dequantize_matrix(self._blocks[tokens]) * self._scale)
