"""Tables that are looked up by token, on their way from a source to the first layer."""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from rapidmoe.convert.tables import write_tables
from rapidmoe.gpu_worker.batches import split_segment
from rapidmoe.layers.common.lookup import TableLookup, TokenRun
from rapidmoe.layers.common.spec import Table
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.steps import Segment
from rapidmoe.store import layout
from rapidmoe.weights.gguf_header import read_header
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.row_table import RowTable
from rapidmoe.weights.tensor_spec import TensorSpec
from rapidmoe.weights.tensors import StoredTensor

WEIGHTS = np.random.default_rng(0).standard_normal((50, 32), np.float32)
INDICES = np.random.default_rng(1).integers(9, size=(50, 3))
INDEX_TABLE = Table(role="indices", spec=TensorSpec(Kind.I32, INDICES.shape), index_limit=9)
# A token gets its own row and those of the two before it. Before the sequence's start, that is the last row.
HISTORY_TABLE = Table(
    role="weights",
    spec=TensorSpec(Kind.Q8_0, WEIGHTS.shape),
    preceding_tokens=2,
    rows_per_token=3,
    pick_rows=lambda histories: histories % 50,
)


def stored(path, array, kind):
    path.write_bytes(b"header" + array.tobytes())
    return StoredTensor(name=path.name, path=path, offset=6, kind=kind, shape=array.shape)


def config_with(**tables):
    widths = {"other": 2} | {name: table.width for name, table in tables.items()}
    return SimpleNamespace(tables=tables, intermediate_widths=Intermediates(hidden=0, carried=widths))


@pytest.fixture
def model(tmp_path):
    parts = np.split(WEIGHTS, [7, 30])
    weights = [stored(tmp_path / f"shard_{number}", part, "F32") for number, part in enumerate(parts)]
    tables = {"weights": weights, "indices": [stored(tmp_path / "indices", INDICES, "I64")]}
    return SimpleNamespace(config=config_with(weights=HISTORY_TABLE, indices=INDEX_TABLE), tables=tables)


def test_each_token_gets_the_rows_that_its_own_sequence_picks(model):
    carried = TableLookup(model.config, model.tables)([TokenRun([6, 7]), TokenRun([]), TokenRun([30], [1, 2, 29])])
    assert list(carried) == ["other", "weights", "indices"]
    np.testing.assert_array_equal(carried["other"], np.zeros((3, 2)))
    np.testing.assert_array_equal(carried["weights"], WEIGHTS[[[6, 49, 49], [7, 6, 49], [30, 29, 2]]].reshape(3, -1))
    np.testing.assert_array_equal(carried["indices"].view(np.int32), INDICES[[6, 7, 30]])


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_the_pieces_of_a_segment_get_the_rows_of_the_whole(model, rows):
    look_up = TableLookup(model.config, model.tables)
    whole = Segment(list(range(20)), start=1, pages=[0], refine=0, decode_from=0, output=None, preceding_tokens=[40])
    np.testing.assert_array_equal(look_up(split_segment(whole, rows))["weights"], look_up([whole])["weights"])


def test_a_bundle_holds_a_table_in_several_files_and_only_missing_ones_are_written_again(model, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "TABLE_FILE_BYTES", 20 * 34)
    files = layout.table_files(model.config)
    assert [len(file.rows) for file in files.values()] == [20, 20, 10, 50]
    write_tables(model, tmp_path, report=lambda *progress: None)
    kept_inode = (tmp_path / "table-000.gguf").stat().st_ino
    (tmp_path / "table-001.gguf").unlink()
    write_tables(model, tmp_path, report=lambda *progress: None)
    assert (tmp_path / "table-000.gguf").stat().st_ino == kept_inode

    copies = {"weights": [], "indices": []}
    for name, file in files.items():
        with (tmp_path / name).open("rb") as opened:
            copies[file.table] += read_header(opened, tmp_path / name).tensors
    runs = [TokenRun(list(range(50)))]
    expected = TableLookup(model.config, model.tables)(runs)
    found = TableLookup(model.config, copies)(runs)
    np.testing.assert_allclose(found["weights"], expected["weights"], atol=0.02)
    assert found["indices"].tobytes() == expected["indices"].tobytes()


def test_an_index_out_of_range_is_refused(model):
    with pytest.raises(RapidMoEError, match="not from 0 to 7"):
        TableLookup(config_with(indices=replace(INDEX_TABLE, index_limit=8)), model.tables)


def test_a_row_that_is_not_finite_or_not_there_is_an_error(tmp_path):
    shard = stored(tmp_path / "table", np.array([[1], [np.nan], [3]], np.float32), "F32")
    table = RowTable([shard])
    os.truncate(shard.path, 6 + 8)
    assert table[np.array([0])] == 1
    with pytest.raises(RapidMoEError, match="NaN"):
        table[np.array([0, 1])]
    with pytest.raises(RapidMoEError, match="ends within"):
        table[np.array([2])]
    with pytest.raises(IndexError):
        table[np.array([3])]


def test_reading_rows_all_over_a_huge_table_takes_no_memory(tmp_path):
    shard = StoredTensor(name="table", path=tmp_path / "sparse", offset=0, kind="IQ4_NL", shape=(320_000_000, 160))
    shard.path.touch()
    os.truncate(shard.path, shard.rows * shard.row_bytes)
    random = np.random.default_rng(0)
    before_bytes = psutil.Process().memory_info().rss
    table = RowTable([shard])
    for _ in range(20):  # If the file were mapped, each of these rows would keep at least 4 KiB resident.
        assert not table[random.integers(shard.rows, size=400)].any()
    assert psutil.Process().memory_info().rss - before_bytes < 12 << 20
