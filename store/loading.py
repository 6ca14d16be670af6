"""Loads the two ends of a stored model: the embedding and the head."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rapidmoe.kernels.cpu import panels
from rapidmoe.kernels.device import Device
from rapidmoe.layers.common.head import LmHead
from rapidmoe.layers.common.lookup import TableLookup, TokenRuns
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.store.layout import EMBEDDING, HEAD
from rapidmoe.store.model_store import ModelStore


def load_head(device: Device, model: ModelStore) -> LmHead:
    """Loads the head onto a device. A tied head's matrix is the embedding."""
    part = model.part(HEAD)
    output = model.part(EMBEDDING).matrices["embedding"] if model.config.tied_head else part.matrices["output"]
    return LmHead(device, model.config, output=device.dense.load_matrix(output), weights=part)


class Embedding:
    """Looks tokens up in host memory, where a step reads only its own tokens' rows."""

    def __init__(self, model: ModelStore, tied_head: LmHead | None = None) -> None:
        """Loads the matrix, unless it is given a `tied_head` on a `cpu` device, which already holds it."""
        self._scale = np.float32(model.config.embedding_scale)
        self._streams = model.config.residual.streams
        self._look_up = TableLookup(model.config, model.tables())
        self._read_rows: Callable[[list[int]], NDArray[np.float32]]
        if tied_head:
            self._read_rows = lambda tokens: panels.read_rows(tied_head.output, tokens).dequantize()
        else:
            (mapped,) = model.part(EMBEDDING).matrices["embedding"].parts
            # A bundle's matrix is mapped from its file. It is copied, so that no step has to wait for the disk.
            own_data = np.require(mapped.data, requirements=["OWNDATA", "WRITEABLE"])
            self._read_rows = replace(mapped, data=own_data).row_reader()

    def __call__(self, runs: TokenRuns) -> Intermediates[NDArray[np.float32]]:
        """Returns the first layer's input for each token of each run. Every residual stream starts as the embedding."""
        rows = self.rows([token for run in runs for token in run.tokens])
        return Intermediates(rows if self._streams == 1 else np.tile(rows, self._streams), self._look_up(runs))

    def rows(self, tokens: list[int]) -> NDArray[np.float32]:
        """Returns the tokens' embeddings, [tokens, hidden size]."""
        return self._read_rows(tokens) * self._scale
