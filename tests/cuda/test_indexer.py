"""Selecting entries. The operands are small integers, whose scores are exact on any device and often tie."""

import pytest
import torch

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cuda import indexer
from rapidmoe.kernels.sparse import EntryCache, entries_per_page

from support.cuda import only_simulated, results
from support.kernels import batch_of

pytestmark = pytest.mark.cuda
HEADS, WIDTH, GROUP_TOKENS, COUNT = 3, 32, 4, 5


def integers(*shape, largest=1):
    return torch.randint(-largest, largest + 1, shape).float()


def rows_at(positions, pages):
    """Each row is the last of a sequence of its own. The sequences have the same pages, each in another order."""
    batch = empty_batch(len(positions), len(positions), pages, layers=1, urgent=True)
    batch.positions[:] = torch.tensor(positions)
    batch.sequences[:] = torch.arange(len(positions))
    batch.page_tables[:] = torch.stack([torch.randperm(pages) for _ in positions])
    return batch


def select(device, q, weights, values, batch, group_tokens=GROUP_TOKENS, count=COUNT):
    entries = device.dense.new_entries(len(values), values.shape[2], group_tokens)
    entries = EntryCache(device.upload(values.to(entries.values.dtype)), group_tokens)
    (chosen,) = results(
        device,
        lambda d, q, weights, batch: d.dense.select_entries(q, weights, entries, batch, count),
        q,
        weights,
        batch,
    )
    return chosen.tolist()


def test_appended_entries_are_selected_as_by_the_reference(device, reference):
    def run(device, q, weights, keys, batch):
        device.dense.append_entries(keys, caches[device], batch)
        return device.dense.select_entries(q, weights, caches[device], batch, COUNT)

    caches = {each: each.dense.new_entries(10, WIDTH, GROUP_TOKENS) for each in (device, reference)}
    for spans in ([(0, 27), (0, 1)], [(27, 36), (1, 4)]):
        batch = batch_of(*spans)
        rows = len(batch.positions)
        operands = integers(rows, HEADS, WIDTH), integers(rows, HEADS), integers(rows, WIDTH), batch
        (found,), (expected,) = (results(each, run, *operands) for each in caches)
        assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("heads", "width", "group_tokens", "count", "pages", "weighted"),
    [
        (HEADS, WIDTH, GROUP_TOKENS, COUNT, 100, True),
        pytest.param(17, 96, 1, 700, 400, False, marks=pytest.mark.sweep),
        pytest.param(64, 128, 128, 1, 200, True, marks=pytest.mark.sweep),
        pytest.param(1, 32, 3, 4200, 420, True, marks=pytest.mark.sweep),
    ],
)
def test_long_and_short_rows_get_exactly_the_best_entries_and_the_earlier_of_equals(
    device, reference, heads, width, group_tokens, count, pages, weighted
):
    batch = rows_at([32 * pages - 1, 0, 10 * pages + 3, 24 * pages], pages)
    values = integers(pages, entries_per_page(group_tokens), width)
    q = integers(4, heads, width)
    weights = integers(4, heads, largest=2) if weighted else None
    if weighted:
        weights[2] = -1  # The best scores are zeros of either sign, and the others are negative.
        weights[3] = 0
    found, expected = (select(each, q, weights, values, batch, group_tokens, count) for each in (device, reference))
    assert found == expected


def test_a_row_of_nan_still_gets_distinct_entries_that_exist(device):
    nan = torch.full((1, HEADS, WIDTH), torch.nan)
    values = integers(4, entries_per_page(GROUP_TOKENS), WIDTH)
    (chosen,) = select(device, nan, nan[:, :, 0].contiguous(), values, rows_at([99], 4))
    assert len(set(chosen) & set(range(100 // GROUP_TOKENS))) == COUNT


@only_simulated
@pytest.mark.sweep
def test_rows_whose_scores_do_not_fit_in_the_scratch_memory_are_taken_in_tiles(
    device, reference, simulation, monkeypatch
):
    batch = rows_at([319, 50, 200, 7, 300], 10)
    operands = integers(5, HEADS, WIDTH), integers(5, HEADS), integers(10, entries_per_page(GROUP_TOKENS), WIDTH), batch
    monkeypatch.setattr(
        indexer, "SELECTION_SCRATCH_BYTES", 1000
    )  # A row has 80 ranks, and 10 candidates with their ranks.
    assert select(device, *operands) == select(reference, *operands)
    assert simulation.launches.count("_scan_entries") == 3
