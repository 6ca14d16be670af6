"""A served model's weights apart from its routed experts, loaded for a device."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rapidmoe.kernels.device import Device, Weights
from rapidmoe.store.bundle import EMBEDDING, HEAD
from rapidmoe.store.model_store import ModelStore
from rapidmoe.weights.files import Part


def load_weights(device: Device, part: Part) -> Weights:
    return Weights(
        {name: device.dense.load_matrix(matrix) for name, matrix in part.matrices.items()},
        {name: device.load_array(array) for name, array in part.arrays.items() if not name.startswith("experts.")},
    )


def load_head(device: Device, model: ModelStore) -> Weights:
    part = model.part(HEAD)
    if model.config.tied_head:
        part = replace(part, matrices={"output": model.part(EMBEDDING).matrices["embedding"]})
    return load_weights(device, part)


class Embedding:
    """Stays on the host, where a step reads only its own tokens' rows."""

    def __init__(self, model: ModelStore) -> None:
        mapped = model.part(EMBEDDING).matrices["embedding"]
        self._matrix = replace(mapped, data=mapped.data.copy())
        self._scale = model.config.embedding_scale

    def __call__(self, tokens: list[int]) -> NDArray[np.float32]:
        return self._matrix.dequantize_rows(tokens) * np.float32(self._scale)
