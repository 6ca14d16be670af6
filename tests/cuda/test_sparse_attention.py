"""Attention to chosen groups, with sinks, and over a window with entries; and the pools that share a window's ring."""

from typing import NamedTuple

import pytest
import torch

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.gpu_worker.selftest.check import worst_error
from rapidmoe.kernels.sparse import ChosenGroups, EntryCache

from support.cuda import latent_attention, results
from support.kernels import TABLES, batch_of, in_eight_bits

pytestmark = pytest.mark.cuda
sweep = pytest.mark.sweep
TOLERANCE = 5e-3  # The softmax's weights are rounded to bf16.
NO_PAGE = 1 << 30  # Reading this page is an illegal access.


def in_bf16(*shape):
    return torch.randn(shape).bfloat16().float()


def random_choice(positions, count, group_tokens):
    """Each row has distinct groups in any order, of which some have not ended, and two indices that name no group."""
    ended = (positions + 1) // group_tokens
    indices = torch.stack([torch.randperm(max(count, int(n) + 2))[:count] for n in ended]).int()
    indices[:, 1] = -1
    indices[:, 2] = 2**31 - 1
    # With single tokens there is no unfinished group, and a row must see something.
    indices[indices == 0] = -5
    indices[:, 0] = 0
    return indices


def decode_batch(positions, tables):
    batch = empty_batch(len(positions), *tables.shape, layers=1, urgent=True)
    batch.positions[:] = torch.tensor(positions)
    batch.sequences[:] = torch.arange(len(positions))
    batch.row_starts[:] = torch.arange(len(positions) + 1)
    batch.page_tables[:] = tables
    return batch


class PagedAttention(NamedTuple):
    heads: int
    dim: int
    kv_heads: int = 0  # A latent cache has none.
    rope_dim: int = 0
    sinks: bool = False
    group_tokens: int = 0  # Dense attention has no groups.
    count: int = 0

    @property
    def width(self):
        return 2 * self.kv_heads * self.dim if self.kv_heads else self.dim + self.rope_dim

    def inputs(self, rows):
        return in_eight_bits(rows, self.heads * (self.dim + self.rope_dim) + self.width)

    def run(self, device, cache, x, indices, batch):
        def call(device, x, indices, batch):
            chosen = ChosenGroups(indices[:, 1:], self.group_tokens) if self.group_tokens else None
            scale = self.dim**-0.5
            if self.kv_heads:
                sinks = device.upload(torch.linspace(-3, 5, self.heads)) if self.sinks else None
                q, k, v = x.view(len(x), -1, self.dim).split([self.heads, self.kv_heads, self.kv_heads], 1)
                return device.dense.attention(q, k, v, cache, batch, scale, sinks, chosen)
            q, q_rope, latent, k_rope = x.split(
                [self.heads * self.dim, self.heads * self.rope_dim, self.dim, self.rope_dim], 1
            )
            q = q.unflatten(1, (self.heads, -1))
            if not self.rope_dim:
                return latent_attention(device, q, None, latent, None, cache, batch, scale, chosen)
            q_rope = q_rope.unflatten(1, (self.heads, -1))
            return latent_attention(device, q, q_rope, latent, k_rope, cache, batch, scale, chosen)

        # The indices are a slice of wider rows, as they are when layers carry them.
        return results(device, call, x, torch.nn.functional.pad(indices, (1, 0)), batch)


GROUPED = PagedAttention(heads=6, dim=32, kv_heads=2, sinks=True, group_tokens=4, count=70)
LATENT = PagedAttention(heads=3, dim=64, group_tokens=1, count=9)


@pytest.mark.parametrize(
    ("attention", "bits"),
    [
        (GROUPED, 16),
        (LATENT, 8),
        pytest.param(GROUPED._replace(dim=96, group_tokens=3, count=5), 8, marks=sweep),
        pytest.param(GROUPED._replace(group_tokens=0), 16, marks=sweep),
        pytest.param(LATENT._replace(group_tokens=0), 16, marks=sweep),
        pytest.param(LATENT._replace(heads=17, rope_dim=32, count=1100), 16, marks=sweep),
        pytest.param(LATENT._replace(dim=512, rope_dim=64), 8, marks=sweep),
    ],
    ids=str,
)
def test_paged_attention_matches_its_reference_over_mixed_steps(device, reference, attention, bits):
    caches = {each: each.dense.new_cache(10, attention.width, bits) for each in (device, reference)}
    caches[device][bits == 8].fill_(torch.nan)
    for spans in ([(0, 45), (0, 1)], [(45, 46), (1, 9), (0, 4)]):
        batch = batch_of(*spans)
        x = attention.inputs(len(batch.positions))
        indices = random_choice(batch.positions, max(attention.count, 3), max(attention.group_tokens, 1))
        found, expected = (attention.run(each, cache, x, indices, batch) for each, cache in caches.items())
        assert worst_error(found, expected) < TOLERANCE


@pytest.mark.parametrize("first_page", [0, pytest.param(2**31, marks=sweep)], ids=["near", "past 2^31 values"])
def test_a_split_context_reads_nothing_but_its_chosen_groups(device, reference, first_page):
    first_page //= 32 * GROUPED.width
    position = 30 * 32 + 6
    tables = torch.randperm(64).view(2, 32)
    batch = decode_batch([position, 2], tables)
    groups = torch.arange(position // 4)
    groups = groups[groups // 8 % 3 == 0]  # These lie in every third page.
    indices = groups[torch.randperm(len(groups))[: GROUPED.count]].int().repeat(2, 1)
    indices[0, 32:64] = -1  # The second split sees nothing.
    past = in_bf16(64 * 32, GROUPED.width)
    x = GROUPED.inputs(2)
    expected = GROUPED.run(reference, past.clone(), x, indices, batch)

    tokens = torch.arange(position + 1)
    seen = tokens[torch.isin(tokens // 4, indices[0]) | (tokens // 4 == position // 4)]
    seen_rows = torch.cat([tables[0, seen // 32] * 32 + seen % 32, tables[1, 0] * 32 + torch.arange(2)])
    only_seen = torch.full_like(past, torch.nan).index_copy(0, seen_rows, past[seen_rows])
    cache = device.dense.new_cache(first_page + 64, GROUPED.width)
    cache.values[32 * first_page :] = only_seen.bfloat16()
    batch.page_tables[:] = torch.where(torch.isin(tables, seen_rows // 32), tables + first_page, NO_PAGE)
    assert worst_error(GROUPED.run(device, cache, x, indices, batch), expected) < TOLERANCE


@pytest.mark.parametrize("count", [LATENT.count, pytest.param(300, marks=sweep)], ids=["whole", "split"])
def test_a_padding_row_whose_indices_are_all_stale_gets_zeros(device, count):
    batch = decode_batch([0], torch.zeros(1, 9))
    indices = torch.arange(1, 1 + count, dtype=torch.int32)[None]
    (found,) = LATENT.run(device, device.dense.new_cache(1, LATENT.width, 8), LATENT.inputs(1), indices, batch)
    assert not found.any()


def test_a_padding_row_whose_indices_are_all_zero_sees_its_own_token(device, reference):
    batch = decode_batch([0], torch.zeros(1, 9))
    indices = torch.zeros(1, LATENT.count, dtype=torch.int32)
    x = LATENT.inputs(1)
    found, expected = (
        LATENT.run(each, each.dense.new_cache(1, LATENT.width, 8), x, indices, batch) for each in (device, reference)
    )
    assert worst_error(found, expected) < TOLERANCE


class Piece(NamedTuple):
    start: int
    end: int
    read: int
    write: int


# Slot 1 becomes a snapshot that later steps start from. Pieces are longer and shorter than a window or a pool's span.
RING_STEPS = [
    [Piece(0, 45, -1, 1), Piece(0, 1, -1, 3), Piece(0, 4, -1, -1)],
    [Piece(45, 48, 1, 0), Piece(1, 43, 3, 3)],
    [Piece(48, 49, 0, 0), Piece(43, 44, 3, 2), Piece(3, 4, -1, -1)],
    [Piece(45, 48, 1, -1), Piece(44, 48, 2, 2)],
    [Piece(49, 52, 0, 0)],
]


def batch_with_slots(pieces):
    starts, ends, reads, writes = torch.tensor(pieces).T
    rows = batch_of(*(piece[:2] for piece in pieces))
    batch = empty_batch(len(rows.positions), len(pieces), TABLES.shape[1], layers=1, urgent=False)
    batch.positions[:] = rows.positions
    batch.sequences[:] = rows.sequences
    batch.page_tables[:] = TABLES[: len(pieces)]
    batch.row_starts[1:] = (ends - starts).cumsum(0)
    batch.read_slots[:] = reads
    batch.write_slots[:] = writes
    return batch


def new_rings(device, reference, shape):
    states = {each: each.dense.new_state(4, shape) for each in (device, reference)}
    states[device].fill_(torch.nan)
    return states


class WindowAttention(NamedTuple):
    heads: int
    dim: int
    window: int
    kv_heads: int = 0  # Without KV heads, one key is also the value.
    sinks: bool = True
    group_tokens: int = 0  # Without groups, there are no entries.
    count: int = 0  # Without a count, a row sees all its entries.

    @property
    def width(self):
        return max(2 * self.kv_heads, 1) * self.dim

    def inputs(self, rows):
        return in_bf16(rows, self.heads * self.dim + self.width)

    def run(self, device, state, entries, x, indices, batch):
        def call(device, x, indices, batch):
            q, kv = x.view(len(x), -1, self.dim).tensor_split([self.heads], 1)
            k, v = kv.chunk(2, 1) if self.kv_heads else (kv, None)
            sinks = device.upload(torch.linspace(-3, 5, self.heads)) if self.sinks else None
            chosen = ChosenGroups(indices, self.group_tokens) if self.count else None
            if entries is not None:
                device.dense.append_entries(q[:, 0], entries, batch)
            return device.dense.window_attention(q, k, v, state, batch, 0.1, sinks, entries, chosen)

        return results(device, call, x, indices, batch)


WINDOW = WindowAttention(heads=6, dim=32, window=40, kv_heads=2)
COMPRESSED = WindowAttention(heads=3, dim=32, window=6, group_tokens=4, count=7)


@pytest.mark.parametrize(
    "attention",
    [
        WINDOW,
        COMPRESSED,
        pytest.param(WINDOW._replace(heads=19, dim=96, kv_heads=1, window=1, sinks=False), marks=sweep),
        pytest.param(WINDOW._replace(window=200), marks=sweep),
        pytest.param(COMPRESSED._replace(dim=96, group_tokens=3, count=0), marks=sweep),
        pytest.param(COMPRESSED._replace(dim=512, window=128), marks=sweep),
    ],
    ids=str,
)
def test_window_attention_matches_its_reference_over_mixed_steps_and_snapshots(device, reference, attention):
    states = new_rings(device, reference, (attention.window, attention.width))
    entries = dict.fromkeys(states)
    if attention.group_tokens:
        entries = {each: each.dense.new_entries(10, attention.dim, attention.group_tokens) for each in states}
    for pieces in RING_STEPS:
        batch = batch_with_slots(pieces)
        x = attention.inputs(len(batch.positions))
        indices = random_choice(batch.positions, max(attention.count, 3), max(attention.group_tokens, 1))
        found, expected = (attention.run(each, states[each], entries[each], x, indices, batch) for each in states)
        assert worst_error(found, expected) < TOLERANCE


@pytest.mark.parametrize(
    "attention",
    [
        COMPRESSED,
        pytest.param(COMPRESSED._replace(count=200), marks=sweep),
        pytest.param(COMPRESSED._replace(group_tokens=128, count=0), marks=sweep),
    ],
    ids=str,
)
def test_a_window_far_into_the_context_reads_only_the_pages_of_its_entries(device, reference, attention):
    size = attention.group_tokens
    position = 300 * size - 1
    pages = position // 32 + 1
    batch = decode_batch([position], torch.randperm(pages)[None])
    indices = random_choice(batch.positions, max(attention.count, 3), size)
    values = in_bf16(*reference.dense.new_entries(pages, attention.dim, size).values.shape)
    x = attention.inputs(1)

    def run(device, values):
        state = device.dense.new_state(0, (attention.window, attention.width))
        return attention.run(device, state, EntryCache(device.upload(values), size), x, indices, batch)

    expected = run(reference, values.clone())
    groups = torch.arange(300)
    seen = torch.isin(groups, indices) | (groups == 299) if attention.count else groups >= 0
    unread = ~torch.isin(torch.arange(pages), ((groups[seen] + 1) * size - 1) // 32)
    batch.page_tables[0, unread] = NO_PAGE
    assert worst_error(run(device, values.bfloat16()), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("columns", "group_tokens", "groups", "gated"),
    [
        (96, 4, 2, True),
        pytest.param(32, 4, 1, False, marks=sweep),
        pytest.param(600, 3, 2, False, marks=sweep),
        pytest.param(96, 48, 1, True, marks=sweep),
    ],
)
def test_a_pool_matches_its_reference_over_mixed_steps_and_snapshots(
    device, reference, columns, group_tokens, groups, gated
):
    def run(device, x, bias, batch):
        values, gates = x.chunk(2, 1)
        gating = (gates, bias) if gated else (None, None)
        return device.dense.pool(values, *gating, states[device], batch, group_tokens)

    states = new_rings(device, reference, (groups * group_tokens, 2 * columns if gated else columns))
    bias = torch.randn(group_tokens, columns)
    for pieces in RING_STEPS:
        batch = batch_with_slots(pieces)
        x = 3 * torch.randn(len(batch.positions), 2 * columns)
        assert worst_error(*(results(each, run, x, bias, batch) for each in states)) < 5e-6


def test_operands_that_do_not_fit_are_refused_before_any_launch(device):
    dense = device.dense
    batch = batch_with_slots([Piece(0, 2, -1, 0)]).map(device.upload)
    q = device.upload(torch.zeros(2, 4, 32))
    k = q[:, :1]
    state = dense.new_state(1, (8, 32))
    chosen = ChosenGroups(device.upload(torch.zeros(3, 5, dtype=torch.int32)), 4)
    entries = dense.new_entries(1, 32, 2)
    refusals = {
        "state must be": lambda: dense.window_attention(q, k, k, state, batch, 1),
        "one KV head": lambda: dense.window_attention(q, q, None, state, batch, 1),
        "groups of the same size": lambda: dense.window_attention(q, k, None, state, batch, 1, None, entries, chosen),
        "chosen indices must be": lambda: dense.window_attention(
            q, k, None, state, batch, 1, None, entries, chosen._replace(group_tokens=2)
        ),
        "holds 32 values for each token": lambda: dense.attention(q, k, k, dense.new_cache(1, 32), batch, 1),
        "one or two groups": lambda: dense.pool(k[:, 0], None, None, state, batch, 2),
        "x must be": lambda: dense.append_entries(q.flatten(1), entries, batch),
        "at least one entry": lambda: dense.select_entries(q, None, entries, batch, 0),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
