"""Attention over chosen groups and over a window, and the entries that go with them."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.sparse import ChosenGroups

from support.kernels import error, in_eight_bits, make_device

TOKENS = 300
PAGES = 30
TABLES = torch.randperm(PAGES, generator=torch.Generator().manual_seed(0)).int().view(3, -1)
SLOTS = 5
SCALE = 0.1


class Span(NamedTuple):
    """One sequence's part of a step."""

    sequence: int
    start: int
    end: int
    read_slot: int = -1
    write_slot: int = -1


# Steps are longer and shorter than any window or group. Sequence 1 moves to another slot, and later returns to the
# snapshot that it left. Sequence 2 moves in a step in which it has no rows.
STEPS = [
    [Span(0, 0, 45, -1, 0), Span(1, 0, 1, -1, 1), Span(2, 0, 32, -1, 2)],
    [Span(0, 45, 46, 0, 0), Span(1, 1, 250, 1, 1), Span(2, 32, 35, 2, 2)],
    [Span(2, 35, 35, 2, 4), Span(1, 250, 252, 1, 3), Span(0, 46, 48, 0, 0)],
    [Span(1, 252, 259, 3, -1), Span(2, 35, 36, 4, 4)],
    [Span(1, 250, 256, 1, 1)],
]


def batch_of_spans(spans):
    sequences, starts, ends, read_slots, write_slots = torch.tensor(spans).T
    lengths = ends - starts
    batch = empty_batch(int(lengths.sum()), len(spans), TABLES.shape[1], layers=1, urgent=False)
    batch.positions[:] = torch.cat([torch.arange(span.start, span.end) for span in spans])
    batch.sequences[:] = torch.repeat_interleave(lengths)
    batch.row_starts[1:] = lengths.cumsum(0)
    batch.page_tables[:] = TABLES[sequences]
    batch.read_slots[:] = read_slots
    batch.write_slots[:] = write_slots
    return batch


def random_choices(count, group_tokens):
    """Returns [TOKENS, count]: group 0, and then any order of ended, repeated, unfinished and impossible groups."""
    ended = torch.arange(1, TOKENS + 1)[:, None] // group_tokens
    indices = (torch.rand(TOKENS, count) * (ended + 5)).int() - 2
    indices[:, 0] = 0
    indices[::3, -1] = 2**31 - 1
    indices[1::3, -1] = -(2**31)
    return indices


def filled_with_nan(memory):
    """A failed request may leave that behind. The reference multiplies by what it masks, so it gets zeros."""
    if isinstance(memory, torch.Tensor):
        memory.fill_(torch.nan)
    else:
        memory.fill(0xFF)
    return memory


class Form(NamedTuple):
    """Describes an operation at some sizes.

    Attributes:
        inputs: Returns tensors with a row for each of a sequence's tokens. Caches hold their values without rounding.
        new_state: Returns a device's caches and slots, given its `DenseOps`.
        run: Takes the `DenseOps`, that state, a batch and the inputs' rows.
    """

    inputs: Callable
    new_state: Callable
    run: Callable


def grouped(heads, kv_heads, dim, *, count=None, group_tokens=1, sinks=False, bits=16):
    sink_values = torch.linspace(-3, 5, heads) if sinks else None

    def run(dense, state, batch, qkv, indices):
        chosen = ChosenGroups(indices[:, 1:], group_tokens) if count else None
        return dense.attention(*qkv.split([heads, kv_heads, kv_heads], 1), *state, batch, SCALE, sink_values, chosen)

    def inputs():
        indices = random_choices(count or 2, group_tokens)
        return in_eight_bits(TOKENS, heads + 2 * kv_heads, dim), torch.cat([indices[:, -1:], indices], 1)

    return Form(inputs, lambda dense: [dense.new_cache(PAGES, 2 * kv_heads * dim, bits)], run)


def latent(heads, rank, rope_dim, *, count=None, group_tokens=1, bits=16):
    def run(dense, state, batch, q, q_rope, keys, indices):
        chosen = ChosenGroups(indices, group_tokens) if count else None
        q_rope, k_rope = (q_rope, keys[:, rank:]) if rope_dim else (None, None)
        return dense.latent_attention(q, q_rope, keys[:, :rank], k_rope, *state, batch, SCALE, chosen)

    def inputs():
        queries = torch.randn(TOKENS, heads, rank), torch.randn(TOKENS, heads, rope_dim)
        return *queries, in_eight_bits(TOKENS, rank + rope_dim), random_choices(count or 2, group_tokens)

    return Form(inputs, lambda dense: [dense.new_cache(PAGES, rank + rope_dim, bits)], run)


def windowed(heads, kv_heads, dim, window, *, sinks=False):
    sink_values = torch.linspace(-3, 5, heads) if sinks else None

    def run(dense, state, batch, qkv):
        return dense.window_attention(*qkv.split([heads, kv_heads, kv_heads], 1), *state, batch, SCALE, sink_values)

    return Form(
        lambda: [torch.randn(TOKENS, heads + 2 * kv_heads, dim)],
        lambda dense: [dense.new_state(SLOTS, (window, 2 * kv_heads * dim))],
        run,
    )


def key_as_value(heads, dim, window, *, group_tokens=None, count=None):
    def run(dense, state, batch, qk, pooled, indices):
        slots, entries = state
        dense.append_entries(pooled, entries, batch)
        return dense.window_attention(
            *qk.split([heads, 1], 1),
            None,
            slots,
            batch,
            SCALE,
            sinks=torch.linspace(-3, 5, heads),
            entries=entries if group_tokens else None,
            chosen=ChosenGroups(indices, group_tokens) if count else None,
        )

    def inputs():
        indices = random_choices(count or 2, group_tokens or 1)
        return torch.randn(TOKENS, heads + 1, dim), in_eight_bits(TOKENS, dim), indices

    def new_state(dense):
        return [dense.new_state(SLOTS, (window, dim)), dense.new_entries(PAGES, dim, group_tokens or 1)]

    return Form(inputs, new_state, run)


def pooling(columns, group_tokens, *, groups=1, gated=True):
    bias = torch.randn(group_tokens, columns, generator=torch.Generator().manual_seed(0))

    def run(dense, state, batch, x):
        values, gates = x.chunk(2, 1)
        return dense.pool(values, *((gates, bias) if gated else (None, None)), *state, batch, group_tokens)

    shape = groups * group_tokens, 2 * columns if gated else columns
    return Form(lambda: [3 * torch.randn(TOKENS, 2 * columns)], lambda dense: [dense.new_state(SLOTS, shape)], run)


def selection(heads, width, count, group_tokens, *, weighted=True):
    def run(dense, state, batch, q, weights, keys):
        dense.append_entries(keys, *state, batch)
        return dense.select_entries(q, weights[:, 1:] if weighted else None, *state, batch, count)

    def inputs():
        """Small whole numbers make every score exact, and many of them equal."""
        shapes = [(TOKENS, heads, width), (TOKENS, heads + 1), (TOKENS, width)]
        return [torch.randint(-2, 3, shape).float() for shape in shapes]

    return Form(inputs, lambda dense: [dense.new_entries(PAGES, width, group_tokens)], run)


FORMS = {
    "GQA with sinks": grouped(10, 2, 32, sinks=True),
    "sparse GQA": grouped(14, 2, 160, count=70, group_tokens=4, sinks=True),
    "sparse GQA in 8 bits": grouped(3, 3, 64, count=9, group_tokens=3, bits=8),
    "MLA without RoPE": latent(3, 64, 0),
    "sparse MLA": latent(19, 160, 32, count=200),
    "sparse MLA in 8 bits": latent(2, 64, 32, count=40, bits=8),
    "sparse MLA without RoPE": latent(5, 96, 0, count=7, group_tokens=4),
    "window": windowed(6, 2, 64, window=40, sinks=True),
    "window of one": windowed(1, 1, 32, window=1),
    "key as value": key_as_value(3, 32, window=5),
    "window and all entries": key_as_value(3, 64, window=7, group_tokens=48),
    "window and chosen entries": key_as_value(17, 32, window=130, group_tokens=4, count=20),
    "mean pool": pooling(40, 4, gated=False),
    "gated pool": pooling(70, 128),
    "overlapping pool": pooling(72, 4, groups=2),
    "overlapping mean pool": pooling(6, 3, groups=2, gated=False),
    "selection of tokens": selection(11, 160, count=40, group_tokens=1),
    "selection of groups": selection(1, 32, count=33, group_tokens=3, weighted=False),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def some_forms(*names):
    return pytest.mark.parametrize("form", [FORMS[name] for name in names], ids=names)


def poisoned_state(form, dense):
    state = form.new_state(dense)
    for each in state:
        filled_with_nan(each.values if isinstance(each, tuple) else each)
    return state


def rows_of(inputs_by_sequence, spans):
    parts = [[each[span.start : span.end] for each in inputs_by_sequence[span.sequence]] for span in spans]
    return [torch.cat(rows) for rows in zip(*parts, strict=True)]


def assert_close(found, expected):
    if expected.is_floating_point():
        assert error(found, expected) < 1e-5
    else:
        assert torch.equal(found, expected)


def alone(form, dense, inputs):
    """Runs a whole sequence in one step."""
    return form.run(dense, form.new_state(dense), batch_of_spans([Span(0, 0, len(inputs[0]))]), *inputs)


@each_form
def test_mixed_steps_and_snapshots_match_the_reference(isa, reference, form):
    dense, inputs = make_device().dense, [form.inputs() for _ in TABLES]
    ours, theirs = poisoned_state(form, dense), form.new_state(reference.dense)
    for spans in STEPS:
        batch, rows = batch_of_spans(spans), rows_of(inputs, spans)
        assert_close(form.run(dense, ours, batch, *rows), form.run(reference.dense, theirs, batch, *rows))


@each_form
def test_no_bit_depends_on_chunking_batching_or_threads(form):
    inputs = [form.inputs(), form.inputs()]
    expected = alone(form, make_device(threads=1).dense, inputs[0])
    for threads, ends in ((2, [3, 4, 5, 127, 128, 129, 299, 300]), (13, [255, 256, 300])):
        dense = make_device(threads=threads).dense
        state = poisoned_state(form, dense)
        for step, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            spans = [Span(1, 0, 3)] * (step % 2 == 0) + [Span(0, start, end, step % 2 if start else -1, 1 - step % 2)]
            found = form.run(dense, state, batch_of_spans(spans), *rows_of(inputs, spans))
            assert torch.equal(found[start - end :], expected[start:end])


@some_forms("sparse GQA", "sparse MLA", "window and chosen entries", "overlapping pool", "selection of groups")
def test_a_graph_follows_what_its_batch_holds_at_each_replay(reference, form):
    device, inputs = make_device(), [form.inputs()]
    state, batch = poisoned_state(form, device.dense), batch_of_spans([Span(0, 0, 60)])
    rows = rows_of(inputs, [Span(0, 0, 60)])
    replay = device.capture(lambda: form.run(device.dense, state, batch, *rows))
    expected = alone(form, reference.dense, inputs[0])
    for start in range(0, TOKENS, 60):
        spans = [Span(0, start, start + 60, 2 if start else -1, 2)]
        step = [*batch_of_spans(spans).tensors, *rows_of(inputs, spans)]
        for tensor, values in zip([*batch.tensors, *rows], step, strict=True):
            tensor.copy_(values)
        assert_close(replay(), expected[start : start + 60])


@some_forms("sparse GQA", "sparse GQA in 8 bits", "sparse MLA", "sparse MLA in 8 bits", "window and chosen entries")
def test_pages_that_were_not_chosen_are_never_read(form):
    dense, inputs, last = make_device().dense, form.inputs(), TOKENS - 1
    inputs[-1][last] = torch.arange(inputs[-1].shape[1]) % 8  # These groups all lie in the first page.
    expected = alone(form, dense, inputs)[last:]
    state = form.new_state(dense)
    form.run(dense, state, batch_of_spans([Span(0, 0, last, -1, 0)]), *(each[:last] for each in inputs))
    pages = state[-1].values if isinstance(state[-1], tuple) else state[-1]

    def decode():
        return form.run(dense, state, batch_of_spans([Span(0, last, TOKENS, 0)]), *(each[last:] for each in inputs))

    for page in TABLES[0, 1:-1]:
        filled_with_nan(pages[page])
    assert torch.equal(decode(), expected)
    filled_with_nan(pages[TABLES[0, 0]])
    assert decode().isnan().all()


def test_a_window_writes_only_the_row_of_a_new_token():
    form, dense = FORMS["window"], make_device().dense
    (qkv,), (slots,) = form.inputs(), form.new_state(dense)
    form.run(dense, [slots], batch_of_spans([Span(0, 0, 99, -1, 0)]), qkv[:99])
    before = slots.clone()
    form.run(dense, [slots], batch_of_spans([Span(0, 99, 100, 0, 0)]), qkv[99:100])
    assert (slots != before).any(2).sum() == 1


@some_forms("window", "overlapping pool")
def test_a_sequence_that_reads_no_slot_has_a_history_of_zeros(reference, form):
    batch, rows = batch_of_spans([Span(0, 50, 60)]), [each[:10] for each in form.inputs()]
    dense = make_device().dense
    expected = form.run(reference.dense, form.new_state(reference.dense), batch, *rows)
    assert_close(form.run(dense, poisoned_state(form, dense), batch, *rows), expected)


@pytest.mark.parametrize("form", [FORMS["sparse MLA"], grouped(4, 2, 32, count=3)], ids=["MLA", "GQA"])
def test_a_row_that_sees_no_token_gets_zeros(reference, form):
    """A padding row may, because its choices are stale."""
    inputs = [each[:1] for each in form.inputs()]
    inputs[-1][:] = 7
    assert not alone(form, make_device().dense, inputs).any()
    assert not alone(form, reference.dense, inputs).any()


@pytest.mark.parametrize("value", [0, -1, torch.inf, torch.nan])
def test_equal_scores_of_any_value_select_the_earliest_entries(isa, value):
    q, weights, keys = torch.ones(TOKENS, 11, 160), torch.full((TOKENS, 12), float(value)), torch.ones(TOKENS, 160)
    found = alone(FORMS["selection of tokens"], make_device().dense, [q, weights, keys])
    assert torch.equal(found[-1], torch.arange(40).int())


def test_selection_separates_scores_that_differ_in_their_last_bits(isa):
    steps, keys = torch.randperm(TOKENS), torch.zeros(TOKENS, 32)
    keys[:, :3] = torch.stack([torch.ones(TOKENS), steps // 16 * 2.0**-19, steps % 16 * 2.0**-23], 1)
    dense, batch = make_device().dense, batch_of_spans([Span(0, 0, TOKENS)])
    entries = dense.new_entries(PAGES, 32, 1)
    dense.append_entries(keys, entries, batch)
    for sign in (1.0, -1.0):
        found = dense.select_entries(torch.ones(TOKENS, 1, 32), torch.full((TOKENS, 1), sign), entries, batch, 50)
        assert found[-1].tolist() == sorted((sign * steps).topk(50).indices.tolist())


def test_selection_finds_a_few_entries_among_a_million():
    """So many scores are taken only a few rows at a time. Page 0 stands for most of the context."""
    dense, rows, pages = make_device().dense, 5, 2**15
    entries, batch = dense.new_entries(2, 32, 1), empty_batch(rows, 1, pages, layers=1, urgent=False)
    entries.values[1, torch.arange(rows), torch.arange(rows)] = 1
    marked = torch.tensor([3, 20_000, pages - 2])
    batch.page_tables[0, marked] = 1
    batch.positions[:] = torch.arange(32 * pages - rows, 32 * pages)
    found = dense.select_entries(torch.eye(rows, 32)[:, None], None, entries, batch, 4)
    assert found.tolist() == [[0, *(32 * marked + row).tolist()] for row in range(rows)]


@some_forms("sparse GQA", "sparse MLA", "window and chosen entries", "selection of groups")
@pytest.mark.parametrize(("field", "value"), [("positions", 320), ("sequences", 1), ("page_tables", PAGES)])
def test_an_index_outside_the_pages_is_refused(form, field, value):
    dense, batch = make_device(threads=1).dense, batch_of_spans([Span(0, 5, 6)])
    getattr(batch, field)[0] = value
    with pytest.raises(IndexError):
        form.run(dense, form.new_state(dense), batch, *(each[:1] for each in form.inputs()))


@some_forms("window", "mean pool")
@pytest.mark.parametrize(
    ("field", "values"),
    [("read_slots", [0, SLOTS]), ("write_slots", [1, 2]), ("positions", [0, 2, 0, 1]), ("positions", [0, 1, -1, 0])],
)
def test_slots_that_collide_and_positions_that_skip_are_refused(form, field, values):
    dense, batch = make_device(threads=1).dense, batch_of_spans([Span(0, 0, 2, 0, 0), Span(1, 0, 2, 1, 1)])
    getattr(batch, field)[:] = torch.tensor(values)
    with pytest.raises(IndexError):
        form.run(dense, form.new_state(dense), batch, *(each[:4] for each in form.inputs()))


def test_operands_that_do_not_go_together_are_refused():
    dense, batch, x = make_device().dense, batch_of_spans([Span(0, 0, 1)]), torch.ones(1, 1, 32)
    window, entries = dense.new_state(1, (4, 32)), dense.new_entries(PAGES, 32, 4)
    chosen = ChosenGroups(torch.zeros(1, 2, dtype=torch.int32), 2)
    calls = {
        "also its value": lambda: dense.window_attention(x, x, x, window, batch, 1.0, entries=entries),
        "need entries": lambda: dense.window_attention(x, x, None, window, batch, 1.0, chosen=chosen),
        "as long as": lambda: dense.window_attention(x, x, None, window, batch, 1.0, entries=entries, chosen=chosen),
        "state must be": lambda: dense.window_attention(x, x, x, window, batch, 1.0),
        "sinks must be": lambda: dense.window_attention(x, x, None, window, batch, 1.0, torch.ones(2)),
        "rotary part": lambda: dense.latent_attention(x, x, x[0], None, dense.new_cache(PAGES, 64), batch, 1.0, chosen),
        "cache must be": lambda: dense.attention(x, x, x, dense.new_cache(PAGES, 32), batch, 1.0, chosen=chosen),
        "one or two groups": lambda: dense.pool(x[0], None, None, window, batch, 3),
        "gates and a bias": lambda: dense.pool(x[0], x[0], None, window, batch, 4),
        "entries must be": lambda: dense.append_entries(torch.ones(1, 64), entries, batch),
        "at least one entry": lambda: dense.select_entries(x, None, entries, batch, 0),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


# The rest compare the reference itself with loops that take one token at a time.


def naive_attention(q, keys, values, sinks):
    """Attends from q [heads, D] to `keys` and `values` [tokens, KV heads, D]."""
    keys, values = (each.repeat_interleave(len(q) // each.shape[1], 1) for each in (keys, values))
    weights = (SCALE * (keys * q).sum(2)).double().exp()
    return ((weights[..., None] * values).sum(0) / (weights.sum(0) + sinks.exp())[:, None]).float()


def ended_choices(indices, position, group_tokens):
    return sorted({group for group in indices[position].tolist() if 0 <= group < (position + 1) // group_tokens})


def test_the_reference_attends_to_the_chosen_groups_and_the_unfinished_one(reference):
    form = grouped(4, 2, 32, count=5, group_tokens=3, sinks=True)
    qkv, indices = (each[:40] for each in form.inputs())
    q, k, v = qkv.split([4, 2, 2], 1)
    for position, found in enumerate(alone(form, reference.dense, [qkv, indices])):
        seen = [3 * group + i for group in ended_choices(indices, position, 3) for i in range(3)]
        seen += range((position + 1) // 3 * 3, position + 1)
        assert_close(found, naive_attention(q[position], k[seen], v[seen], torch.linspace(-3, 5, 4)))


@pytest.mark.parametrize("count", [None, 4])
def test_the_reference_attends_to_its_window_and_the_ended_entries(reference, count):
    form = key_as_value(2, 32, window=5, group_tokens=3, count=count)
    qk, pooled, indices = (each[:40] for each in form.inputs())
    for position, found in enumerate(alone(form, reference.dense, [qk, pooled, indices])):
        groups = ended_choices(indices, position, 3) if count else list(range((position + 1) // 3))
        seen = torch.cat([qk[max(0, position - 4) : position + 1, 2:], pooled[2::3][groups, None]])
        assert_close(found, naive_attention(qk[position, :2], seen, seen, torch.linspace(-3, 5, 2)))


def test_the_reference_pools_half_of_the_previous_group_and_half_of_its_own(reference):
    values, gates, bias = torch.randn(20, 6), torch.randn(20, 6), torch.randn(4, 6)
    state, batch = reference.dense.new_state(0, (8, 12)), batch_of_spans([Span(0, 0, 20)])
    logits, expected = gates + bias.repeat(5, 1), torch.zeros(20, 3)
    for start in range(0, 20, 4):
        previous, own = slice(max(0, start - 4), start), slice(start, start + 4)
        weights = torch.cat([logits[previous, :3], logits[own, 3:]]).softmax(0)
        expected[start + 3] = (weights * torch.cat([values[previous, :3], values[own, 3:]])).sum(0)
    assert_close(reference.dense.pool(values, gates, bias, state, batch, 4), expected)


def test_the_reference_selects_the_best_ended_entries_and_the_earlier_of_equals(reference):
    form = selection(2, 32, count=5, group_tokens=2)
    q, weights, keys = (each[:40] for each in form.inputs())
    for position, found in enumerate(alone(form, reference.dense, [q, weights, keys])):
        scores = [float((q[position] @ key).relu() @ weights[position, 1:]) for key in keys[1 : position + 1 : 2]]
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:5]
        assert found.tolist() == sorted(best) + [-1] * (5 - len(best))
