"""Random operands for the kernels."""

import numpy as np
import torch

from rapidmoe.convert.codebooks import FIRST_STAGE, SECOND_STAGE
from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.device import Gating, Routing
from rapidmoe.kernels.router_config import Router
from rapidmoe.kernels.stages import NEURON_COST
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.shm.mailbox import MailboxShape, private_mailbox
from rapidmoe.weights import synthetic

from support.ggufs import decoded

EXPERTS, TOP_K, WIDTH, HIDDEN = 5, 3, 203, 768
SHAPE = MailboxShape(64, TOP_K, WIDTH, HIDDEN)
TABLES = torch.tensor([[9, 2, 7, 0], [3, 8, 1, 6], [5, 4, 0, 0]], dtype=torch.int32)
STEPS = [((0, 45), (0, 1), (0, 32)), ((45, 46), (1, 99), (32, 33)), ((46, 47), (99, 100), (33, 35))]


def make_host(threads=3):
    return Host(CpuAffinity(None, (0,) * threads, own_cores=False))


def make_device(*residuals, threads=3, shape=SHAPE):
    """It refines for itself, from these stages of residuals as layer 0."""
    host = make_host(threads)
    refiner = _native.Refiner(host.stream)
    if residuals:
        refiner.add_layer(0, tuple(map(host.hold_experts, residuals)))
    return CpuDevice(host, private_mailbox(shape), refiner)


def random_experts(book, seed=0, size=1.0):
    size *= book.step * np.square(book.entries, dtype=float).mean() ** 0.5  # as the converter scales that book
    return synthetic.coded_experts(np.random.default_rng(seed), (EXPERTS, WIDTH, HIDDEN), book.entries, size)


def random_stages():
    return random_experts(FIRST_STAGE, seed=1, size=0.35), random_experts(SECOND_STAGE, seed=2, size=0.1)


def random_blocks(gate_up, down, seed=0, size=1.0):
    return synthetic.block_experts(
        np.random.default_rng(seed), (EXPERTS, WIDTH, HIDDEN), (gate_up, gate_up, down), size
    )


def linear_by_gguf(x, matrix, weight_dtype=torch.float32):
    """The product of x [rows, heads, inputs] with the weights that the `gguf` package decodes."""
    _, heads, inputs = x.shape
    weights = torch.from_numpy(decoded(matrix)).to(weight_dtype)
    return torch.einsum("thi,hoi->tho", x.double(), weights.double().reshape(heads, -1, inputs)).float()


def gating_for(router, rows, hidden):
    """Returns a random router of 15 experts. Some of its preset experts are repeated, and some do not exist."""
    bias = torch.randn(15) / 4 - 2  # below zero, where masking a group with 0 would go wrong
    if not router.selection_bias and not router.logit_bias:
        bias.zero_()
    gating = Gating(torch.randn(15, hidden) / 20, bias, router)
    if not router.preset:
        return gating
    preset = torch.randint(-1, 17, (rows, router.top_k), dtype=torch.int32)
    preset[0, -1] = preset[0, 1]
    return gating._replace(preset_experts=preset)


def random_gating():
    return Gating(torch.randn(EXPERTS, HIDDEN) / HIDDEN**0.5, torch.zeros(EXPERTS), Router(TOP_K))


def random_routing(rows):
    logits, experts = torch.randn(rows, EXPERTS).topk(TOP_K)
    return Routing(experts.int(), logits.softmax(-1))


def batch_with(thresholds, urgent=False):
    batch = empty_batch(len(thresholds), 1, 1, 1, urgent)
    batch.thresholds[0] = torch.as_tensor(thresholds)
    return batch


def batch_of(*spans):
    """One (start, end) for each of the three sequences."""
    positions = torch.cat([torch.arange(*span) for span in spans])
    batch = empty_batch(len(positions), *TABLES.shape, layers=1, urgent=False)
    batch.positions[:] = positions
    batch.sequences[:] = torch.repeat_interleave(torch.tensor([end - start for start, end in spans]))
    batch.page_tables[:] = TABLES
    return batch


def whole_numbers(*shape, block):
    """Values that survive rounding to int8 with one scale a block, so that a kernel has no excuse for any error."""
    x = torch.randint(-126, 127, shape).float()
    x.view(-1, block)[:, 0] = 127
    return x / 64


def unrounded_by_any_type(*shape):
    """Whole numbers that survive every quant type's way of rounding its inputs."""
    x = whole_numbers(*shape, block=16)
    pairs = x.view(-1, 2)
    pairs[pairs.sum(1).abs() > 127 / 64, 1] *= -1  # The IQ4 types would give a larger pair a larger scale.
    return x


def in_eight_bits(*shape):
    """Whole numbers, with another scale for every 32."""
    scales = 2.0 ** torch.randint(-3, 2, (shape[0] * int(np.prod(shape[1:])) // 32, 1))
    return (whole_numbers(*shape, block=32).view(-1, 32) * scales).view(shape)


def error(found, expected):
    """Of the worst row, relative to that row."""
    found, expected = found.flatten(1), expected.flatten(1)
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)).max())


def assert_same_bits_in_any_batch(make_layer, thresholds):
    """`make_layer` takes a number of threads."""
    rows = len(thresholds)
    x, gating, batch = torch.randn(rows, HIDDEN), random_gating(), batch_with(thresholds)
    together = make_layer(1)(x, gating, batch)
    assert 0.1 < batch.refined.sum() / (rows * TOP_K * WIDTH * NEURON_COST) < 0.9
    for threads, size in ((2, 1), (5, 4), (8, rows)):
        layer = make_layer(threads)
        parts = zip(x.split(size), thresholds.split(size), strict=True)
        apart = [layer(some, gating, batch_with(limits)) for some, limits in parts]
        assert torch.equal(torch.cat(apart), together)
