import pytest
import torch

from rapidmoe.kernels.rope_style import RopeStyle

from support.kernels import STEPS, batch_of, error, in_eight_bits, make_device


def test_rope_matches_its_reference_far_into_the_context(isa, reference):
    x, frequencies = torch.randn(19, 7, 64)[:, 1:6], 1.5e6 ** -(torch.arange(32) / 32)
    positions = torch.randint(131072, (19,), dtype=torch.int32)
    assert (
        error(
            make_device().dense.rope(x, positions, frequencies, 1.3),
            reference.dense.rope(x, positions, frequencies, 1.3),
        )
        < 1e-6
    )


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 64), (3, 3, 32), (11, 1, 128), (32, 2, 256)])
def test_attention_matches_its_reference_over_mixed_steps_and_scattered_pages(isa, reference, heads, kv_heads, dim):
    device = make_device()
    ours, theirs = device.dense.new_cache(10, 2 * kv_heads * dim), reference.dense.new_cache(10, 2 * kv_heads * dim)
    ours[:] = 0xFF  # NaN, as a failed request may leave behind
    for spans in STEPS:
        batch = batch_of(*spans)
        qkv = torch.randn(len(batch.positions), heads + 2 * kv_heads, dim)
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
        expected = reference.dense.attention(q, k.bfloat16().float(), v.bfloat16().float(), theirs, batch, 0.3)
        assert error(device.dense.attention(q, k, v, ours, batch, 0.3), expected) < 1e-5


@pytest.mark.parametrize(("heads", "rank", "turned"), [(1, 32, 32), (15, 160, 32), (16, 512, 64)])
def test_latent_attention_matches_its_reference_and_caches_each_token_once(isa, reference, heads, rank, turned):
    device = make_device()
    ours, theirs = device.dense.new_cache(10, rank + turned), reference.dense.new_cache(10, rank + turned)
    assert ours.nbytes == 10 * 32 * (rank + turned) * 2
    ours[:] = 0xFF
    for spans in STEPS:
        batch = batch_of(*spans)
        rows = len(batch.positions)
        queries = torch.randn(rows, heads, rank), torch.randn(rows, heads, turned)
        keys = torch.randn(rows, rank + turned).split([rank, turned], 1)
        expected = reference.dense.latent_attention(
            *queries, *(part.bfloat16().float() for part in keys), theirs, batch, 0.1
        )
        assert error(device.dense.latent_attention(*queries, *keys, ours, batch, 0.1), expected) < 1e-5


@pytest.mark.parametrize(
    ("field", "value"), [("positions", 128), ("positions", -1), ("sequences", 3), ("page_tables", 10)]
)
def test_an_index_outside_the_cache_is_refused(field, value):
    device, batch, x = make_device(), batch_of((0, 1), (0, 1), (0, 1)), torch.ones(3, 1, 32)
    getattr(batch, field)[-1] = value
    with pytest.raises(IndexError):
        device.dense.attention(x, x, x, device.dense.new_cache(10, 64), batch, 1.0)
    with pytest.raises(IndexError):
        device.dense.latent_attention(x, x, x[:, 0], x[:, 0], device.dense.new_cache(10, 64), batch, 1.0)


@pytest.mark.parametrize("latent", [False, True], ids=["grouped", "latent"])
@pytest.mark.parametrize(("values", "tolerance"), [(in_eight_bits, 1e-5), (torch.randn, 0.02)], ids=["exact", "any"])
def test_an_eight_bit_cache_takes_half_the_room_and_matches_the_reference(isa, reference, latent, values, tolerance):
    def attend(device, cache, x, batch):
        if latent:
            return device.dense.latent_attention(x[:, :5], x[:, 5:10], x[:, 10], x[:, 11], cache, batch, 0.05)
        return device.dense.attention(*x.split([8, 2, 2], 1), cache, batch, 0.05)

    device, width = make_device(), 128 if latent else 256
    ours, theirs = device.dense.new_cache(10, width, bits=8), reference.dense.new_cache(10, width)
    assert ours.nbytes == 10 * 32 * width * 17 // 16
    ours[:] = 0xFF
    for spans in STEPS:
        batch = batch_of(*spans)
        x = values(len(batch.positions), 12, 64)
        assert error(attend(device, ours, x, batch), attend(reference, theirs, x, batch)) < tolerance
    x[0, 10, 3] = torch.nan
    assert attend(device, ours, x, batch).isfinite().flatten(1).all(1).tolist() == [False, True, True, True]


def test_threads_that_append_to_one_eight_bit_page_keep_each_others_scales():
    """Those of tokens 16 apart share a word."""
    device, batch, x = make_device(threads=2), batch_of((0, 32)), torch.randn(32, 1, 2048)
    alone, cache = (device.dense.new_cache(10, 4096, bits=8) for _ in range(2))
    make_device(threads=1).dense.latent_attention(x, x, x[:, 0], x[:, 0], alone, batch, 0.05)
    for _ in range(200):
        cache[9] = 0
        device.dense.latent_attention(x, x, x[:, 0], x[:, 0], cache, batch, 0.05)
        assert (cache[9] == alone[9]).all()


@pytest.mark.parametrize("pairs", [5, 32])
def test_partial_rope_rotates_the_start_of_each_head_and_copies_the_rest(reference, pairs):
    x, frequencies = torch.randn(9, 5, 256)[:, 1:4], 1e7 ** -(torch.arange(pairs) / pairs)
    operands = torch.randint(131072, (9,), dtype=torch.int32), frequencies, 1.3
    for dense in (make_device().dense, reference.dense):
        rotated = dense.rope(x[..., : 2 * pairs].contiguous(), *operands)
        assert torch.equal(dense.rope(x, *operands), torch.cat([rotated, x[..., 2 * pairs :]], 2))


@pytest.mark.parametrize("style", [RopeStyle(lag=3), RopeStyle(trailing_neighbours=True, lag=127)], ids=str)
def test_each_style_of_rope_multiplies_its_pairs_as_complex_numbers(reference, style):
    x, frequencies = torch.randn(9, 5, 32)[:, 1:4], 1e4 ** -(torch.arange(5) / 5)
    positions = torch.randint(1000, (9,), dtype=torch.int32)
    real = torch.arange(22, 32, 2) if style.trailing_neighbours else torch.arange(5)
    imaginary = real + 1 if style.trailing_neighbours else real + 5
    angles = (positions - style.lag)[:, None, None] * frequencies
    rotated = torch.complex(x[..., real], x[..., imaginary]) * torch.polar(torch.tensor(1.3), angles)
    expected = x.clone()
    expected[..., real] = rotated.real
    expected[..., imaginary] = rotated.imag
    for dense in (make_device().dense, reference.dense):
        assert error(dense.rope(x, positions, frequencies, 1.3, style), expected) < 1e-6


def test_rope_refuses_more_frequencies_than_a_head_has_pairs():
    with pytest.raises(ValueError, match="two elements for each frequency"):
        make_device().dense.rope(torch.ones(1, 1, 32), torch.zeros(1, dtype=torch.int32), torch.ones(17), 1.0)


@pytest.mark.parametrize("rows", [1, 5])
def test_output_gates_take_column_slices(isa, reference, rows):
    dense, projection, normed = make_device().dense, 4 * torch.randn(rows, 601), torch.randn(rows, 3, 96)
    y, gate = projection[:, 1:290], projection[:, 310:599]
    assert error(dense.sigmoid_gate(y, gate), reference.dense.sigmoid_gate(y, gate)) < 1e-6
    z = projection[:, 7:295].unflatten(1, (3, 96))
    assert error(dense.activate(z, normed, 1.0), reference.dense.activate(z, normed, 1.0)) < 1e-6


@pytest.mark.parametrize("bits", [16, 8])
def test_a_copied_page_serves_as_its_source_did(reference, bits):
    x = torch.randn(21, 4, 32)
    for dense in (make_device().dense, reference.dense):
        cache, last = dense.new_cache(10, 64, bits), batch_of((20, 21))
        dense.attention(*x[:20].split([2, 1, 1], 1), cache, batch_of((0, 20)), 0.3)
        expected = dense.attention(*x[20:].split([2, 1, 1], 1), cache, last, 0.3)
        dense.copy_page(cache, source=9, target=4)
        last.page_tables[0, 0] = 4
        assert torch.equal(dense.attention(*x[20:].split([2, 1, 1], 1), cache, last, 0.3), expected)
        for source, target in ((10, 0), (0, -1)):
            with pytest.raises(IndexError, match="has no page"):
                dense.copy_page(cache, source, target)
