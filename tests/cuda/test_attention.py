from dataclasses import replace

import numpy as np
import pytest
import torch

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.gpu_worker.selftest.check import worst_error
from rapidmoe.kernels.batch import Chunk
from rapidmoe.kernels.latent import LatentWeights
from rapidmoe.weights import synthetic
from rapidmoe.weights.kinds import Kind

from support.cuda import latent_attention, results
from support.kernels import STEPS, batch_of, in_eight_bits

pytestmark = pytest.mark.cuda
SHAPES = {
    "grouped": (4, 2, 64, 0),
    "two tiles of heads": (19, 1, 96, 0),
    "latent": (3, 1, 160, 96),
    "latent, two tiles": (17, 1, 64, 32),
}
each_shape = pytest.mark.parametrize(("heads", "kv_heads", "dim", "turned"), SHAPES.values(), ids=SHAPES)
TOLERANCE = 4e-3  # the softmax's weights are rounded to bf16


def attention_of(heads, kv_heads, dim, turned):
    """The width of the cache, of a row of inputs, and a function that cuts those up."""
    width = dim + turned if turned else 2 * kv_heads * dim

    def run(device, x, batch, cache):
        if turned:
            q, q_rope, *keys = x.split([heads * dim, heads * turned, dim, turned], 1)
            queries = (each.view(len(x), heads, -1) for each in (q, q_rope))
            return latent_attention(device, *queries, *keys, cache, batch, 0.1)
        return device.dense.attention(*x.view(len(x), -1, dim).split([heads, kv_heads, kv_heads], 1), cache, batch, 0.2)

    return width, heads * (dim + turned) + width, run


def in_bf16(*shape):
    return torch.randn(shape).bfloat16().float()


@each_shape
@pytest.mark.parametrize("bits", [16, 8])
def test_attention_matches_its_reference_over_mixed_steps_and_scattered_pages(
    device, reference, heads, kv_heads, dim, turned, bits
):
    width, inputs, run = attention_of(heads, kv_heads, dim, turned)
    caches = {device: device.dense.new_cache(10, width, bits), reference: reference.dense.new_cache(10, width)}
    caches[device][bits == 8].fill_(torch.nan)
    for spans in STEPS:
        batch = batch_of(*spans)
        x = in_bf16(len(batch.positions), inputs) if bits == 16 else in_eight_bits(len(batch.positions), inputs)
        found, expected = (results(d, lambda d, *args: run(d, *args, caches[d]), x, batch) for d in caches)
        assert worst_error(found, expected) < TOLERANCE


@each_shape
@pytest.mark.parametrize("first_page", [0, 2**31], ids=["near", "past 2^31 values"])
def test_a_long_context_is_split_and_a_short_one_beside_it_is_not(
    device, reference, heads, kv_heads, dim, turned, first_page
):
    width, inputs, run = attention_of(heads, kv_heads, dim, turned)
    first_page //= 32 * width
    past, batch, x = in_bf16(24 * 32, width), empty_batch(3, 3, 40, 1, urgent=True), in_bf16(3, inputs)
    batch.positions[:], batch.sequences[:] = torch.tensor([17 * 32 + 5, 0, 4 * 32]), torch.arange(3)
    batch.page_tables[0, :18], batch.page_tables[1, 0], batch.page_tables[2, :5] = torch.randperm(24).split([18, 1, 5])
    expected = results(reference, run, x, batch, past)
    cache = device.dense.new_cache(first_page + 24, width)
    cache.values[32 * first_page :] = past.bfloat16()
    batch.page_tables.add_(first_page)
    assert worst_error(results(device, lambda d, *args: run(d, *args, cache), x, batch), expected) < TOLERANCE


@pytest.mark.parametrize("bits", [16, 8])
def test_a_copied_page_serves_as_its_source_did(device, bits):
    width, inputs, run = attention_of(*SHAPES["grouped"])
    cache, x, last = device.dense.new_cache(10, width, bits), torch.randn(6, inputs), batch_of((5, 6))

    def attend(rows, batch):
        return results(device, lambda d, *args: run(d, *args, cache), rows, batch)[0]

    attend(x[:5], batch_of((0, 5)))
    expected = attend(x[5:], last)
    device.dense.copy_page(cache, source=9, target=4)
    last.page_tables[0, 0] = 4
    assert torch.equal(attend(x[5:], last), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(("heads", "bits"), [(16, 16), (32, 8)])
def test_attention_matches_its_reference_at_the_shapes_of_qwen3_5(device, reference, heads, bits):
    width, inputs, run = attention_of(heads, 2, 256, 0)
    caches = {each: each.dense.new_cache(10, width, bits) for each in (device, reference)}
    for spans in ([(0, 34), (0, 1)], [(34, 35), (1, 2)]):
        batch = batch_of(*spans)
        x = in_eight_bits(len(batch.positions), inputs) / 4
        found, expected = (results(d, lambda d, *args: run(d, *args, caches[d]), x, batch) for d in caches)
        assert worst_error(found, expected) < TOLERANCE


def chunked_steps():
    """Two steps of three sequences. The second has a chunk between other rows, whose context is 4.5 times its size."""
    first, second = batch_of((0, 3), (0, 70), (0, 9)), batch_of((3, 4), (70, 90), (9, 11))
    return [
        replace(first, chunks=(Chunk(1, slice(3, 73), 0), Chunk(2, slice(73, 82), 0))),
        replace(second, chunks=(Chunk(1, slice(1, 21), 70),)),
    ]


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "bits"), [(4, 2, 64, 16), (7, 1, 96, 8), (2, 2, 160, 16)])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_chunks_of_a_prompt_are_tiled_beside_other_rows(device, reference, heads, kv_heads, dim, bits, has_sinks):
    def run(device, x, sinks, batch):
        return device.dense.attention(*x.split([heads, kv_heads, kv_heads], 1), caches[device], batch, 0.1, sinks)

    caches = {each: each.dense.new_cache(10, 2 * kv_heads * dim, bits) for each in (device, reference)}
    caches[device][bits == 8].fill_(torch.nan)
    sinks = torch.randn(heads) if has_sinks else None
    for batch in chunked_steps():
        x = (in_bf16 if bits == 16 else in_eight_bits)(len(batch.positions), heads + 2 * kv_heads, dim)
        assert worst_error(*(results(each, run, x, sinks, batch) for each in caches)) < TOLERANCE


@pytest.mark.parametrize(
    ("rope_dim", "bits", "kind"), [(64, 16, Kind.Q8_0), (96, 8, Kind.BF16), (0, 16, Kind.Q5_0), (32, 16, Kind.NVFP4)]
)
def test_mla_expanded_and_absorbed_matches_its_reference(device, reference, rope_dim, bits, kind):
    heads, rank, dim, value_dim = (2, 128, 64, 64) if kind == Kind.NVFP4 else (2, 160, 96, 32)
    random = np.random.default_rng(0)
    matrices = (
        synthetic.matrix(random, heads * rank, dim, kind),
        synthetic.matrix(random, heads * value_dim, rank, kind),
    )
    norm, frequencies = torch.rand(rank) + 0.5, torch.rand(rope_dim // 2) if rope_dim else None

    def run(device, q, latent, norm, frequencies, batch):
        weights = LatentWeights(norm, 1e-6, *map(device.dense.load_matrix, matrices), frequencies, 1.1)
        q_rope, k_rope = (q[..., dim:], latent[:, rank:]) if rope_dim else (None, None)
        return device.dense.mla(q[..., :dim], q_rope, latent[:, :rank], k_rope, weights, caches[device], batch, 0.1)

    caches = {each: each.dense.new_cache(10, rank + rope_dim, bits) for each in (device, reference)}
    caches[device][bits == 8].fill_(torch.nan)
    for batch in [*chunked_steps(), batch_of((4, 4), (90, 91), (11, 11))]:
        rows = len(batch.positions)
        operands = (
            torch.randn(rows, heads, dim + rope_dim),
            torch.randn(rows, rank + rope_dim),
            norm,
            frequencies,
            batch,
        )
        assert worst_error(*(results(each, run, *operands) for each in caches)) < 0.025
