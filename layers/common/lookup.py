"""Looks a model's tables up on the host, so that no kernel needs token ids. Serving and conversion share this."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import NO_TOKEN, Table
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.steps import Segment
from rapidmoe.weights.row_table import RowTable, Shards
from rapidmoe.weights.tensors import Floats


class TokenRun(NamedTuple):
    """Holds consecutive tokens of one sequence, as a `Segment` does. By default they begin the sequence."""

    tokens: list[int]
    preceding_tokens: Sequence[int] = ()


TokenRuns = Sequence[TokenRun | Segment]


class TableLookup:
    """Makes the `carried` values that enter the first layer: each table's rows, and zeros under every other name."""

    def __init__(self, config: ModelConfig, shards: Mapping[str, Shards]) -> None:
        """`shards` says where each of the config's tables is stored."""
        self._widths = config.intermediate_widths.carried
        self._tables = config.tables
        self._rows = {
            name: RowTable(shards[name]) if table.index_limit is None else read_indices(table, shards[name])
            for name, table in config.tables.items()
        }

    def __call__(self, runs: TokenRuns) -> dict[str, Floats]:
        """Returns a row for each token of each run."""
        tokens = sum(len(run.tokens) for run in runs)
        carried = {name: np.zeros((tokens, width), np.float32) for name, width in self._widths.items()}
        if tokens:
            for name, table in self._tables.items():
                picked = table.pick_rows(_histories(runs, table.preceding_tokens))
                rows: NDArray[Any] = self._rows[name][picked.ravel()]
                carried[name] = rows.view(np.float32).reshape(tokens, -1)
        return carried


def read_indices(table: Table, shards: Shards) -> NDArray[np.int32]:
    """Reads the whole of a table of indices. Raises if one is out of range, since kernels rely on them."""
    assert table.index_limit is not None
    indices = np.concatenate([shard.read_integers() for shard in shards]).reshape(table.spec.shape)
    if indices.min() < 0 or indices.max() >= table.index_limit:
        raise RapidMoEError(
            f"{shards[0].name} in {shards[0].path} holds an index that is not from 0 to {table.index_limit - 1}. "
            "Download the model again."
        )
    return indices.astype(np.int32)


def _histories(runs: TokenRuns, preceding: int) -> NDArray[np.int64]:
    """Returns [tokens, 1 + preceding]: each token, and then those before it in its sequence, the nearest first."""
    tokens: list[int] = []
    starts: list[int] = []
    for run in runs:
        before = [NO_TOKEN] * preceding + list(run.preceding_tokens)
        starts += range(len(tokens), len(tokens) + len(run.tokens))
        tokens += before[len(before) - preceding :] + run.tokens
    windows: NDArray[np.int64] = sliding_window_view(np.array(tokens, np.int64), 1 + preceding)[starts, ::-1]
    return windows
