"""Loads the two ends of a stored model: the embedding and the head."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rapidmoe.kernels.device import Device
from rapidmoe.layers.head import LmHead
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.store.layout import EMBEDDING, HEAD
from rapidmoe.store.model_store import ModelStore


def load_head(device: Device, model: ModelStore) -> LmHead:
    """Loads the final norm and the output matrix onto a device. A tied head's matrix is the embedding."""
    part = model.part(HEAD)
    output = model.part(EMBEDDING).matrices["embedding"] if model.config.tied_head else part.matrices["output"]
    return LmHead(device, model.config, output=output, norm=part.arrays["norm"])


class Embedding:
    """Holds the embedding in host memory, where a step reads only its own tokens' rows."""

    def __init__(self, model: ModelStore) -> None:
        (mapped,) = model.part(EMBEDDING).matrices["embedding"].parts
        # The matrix is mapped from its file. It is copied, so that no step has to wait for the disk.
        self._matrix = replace(mapped, data=mapped.data.copy())
        self._scale = np.float32(model.config.embedding_scale)

    def __call__(self, tokens: list[int]) -> Intermediates[NDArray[np.float32]]:
        """Returns the first layer's input."""
        return Intermediates(hidden=self._matrix[tokens].dequantize() * self._scale)
