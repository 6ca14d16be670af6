"""Random operands for the kernels."""

import numpy as np
import torch

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.device import Routing
from rapidmoe.protocols.plan import Seat
from rapidmoe.shm.mailbox import MailboxShape, private_mailbox
from rapidmoe.weights.blocks import IQ1_M, Q2_K, BlockExperts, Blocks, row_bytes
from rapidmoe.weights.codes import CodedExperts, vector_bytes

EXPERTS, TOP_K, WIDTH, HIDDEN = 5, 3, 203, 768
SHAPE = MailboxShape(64, TOP_K, WIDTH, HIDDEN)


def make_host(threads=3):
    return Host(Seat(None, (0,) * threads, own_cores=False))


def make_device(residuals=None, threads=3):
    """It refines for itself, from `residuals` as layer 0."""
    host = make_host(threads)
    refiner = _native.Refiner(host.stream)
    if residuals:
        refiner.add_layer(0, host.hold_experts(residuals))
    return CpuDevice(host, private_mailbox(SHAPE), refiner)


def random_experts(book, seed=0, size=1.0):
    """Any bytes are valid codes."""
    rng, length = np.random.default_rng(seed), vector_bytes(book.dims, HIDDEN)
    scales = rng.uniform(0.5, 1.5, (3, EXPERTS, WIDTH)).astype(np.float32) * np.float32(size * book.step / HIDDEN**0.5)
    return CodedExperts(
        book.entries,
        rng.integers(0, 256, (EXPERTS, WIDTH, 2, length), np.uint8),
        np.stack(scales[:2], -1),
        rng.integers(0, 256, (EXPERTS, WIDTH, length), np.uint8),
        scales[2],
    )


def random_blocks(gate_up, down, seed=0, size=1.0, fill=None):
    """Experts of those two GGUF types. Any bytes are valid, apart from the fp16 scales."""
    rng = np.random.default_rng(seed)

    def matrices(kind, rows, columns):
        shape = (EXPERTS * rows * -(-columns // 256), row_bytes(kind, 256))
        data = rng.integers(0, 256, shape, np.uint8) if fill is None else np.full(shape, fill, np.uint8)
        words, scale = data.view(np.uint16), size * {IQ1_M: 5e-3, Q2_K: 1e-3}.get(kind, 1e-4)
        halves = (rng.uniform(0.5, 1.5, (len(data), 2)) * [scale, 2 * scale]).astype(np.float16).view(np.uint16)
        if kind == IQ1_M:
            words[:, 24:] = words[:, 24:] & 0xFFF | halves[:, :1] >> np.arange(0, 16, 4, np.uint16) << 12
        else:
            words[:, slice(40, 42) if kind == Q2_K else slice(2)] = halves
        return Blocks(kind, data.reshape(EXPERTS, rows, -1))

    return BlockExperts(*(matrices(gate_up, WIDTH, HIDDEN) for _ in range(2)), matrices(down, HIDDEN, WIDTH))


def random_routing(rows):
    logits, experts = torch.randn(rows, EXPERTS).topk(TOP_K)
    return Routing(experts.int(), logits.softmax(-1))


def batch_with(thresholds, urgent=False):
    batch = empty_batch(len(thresholds), 1, 1, 1, urgent)
    batch.thresholds[0] = torch.as_tensor(thresholds)
    return batch


def whole_numbers(*shape, block):
    """Values that survive rounding to int8 with one scale a block, so that a kernel has no excuse for any error."""
    x = torch.randint(-126, 127, shape).float()
    x.view(-1, block)[:, 0] = 127
    return x / 64


def error(found, expected):
    """Of the worst row, relative to that row."""
    found, expected = found.flatten(1), expected.flatten(1)
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)).max())


def assert_same_bits_in_any_batch(make_layer, thresholds):
    """`make_layer` takes a number of threads."""
    rows = len(thresholds)
    x, routing, batch = torch.randn(rows, HIDDEN), random_routing(rows), batch_with(thresholds)
    together = make_layer(1)(x, routing, batch)
    assert 0.1 < batch.refined.sum() / (rows * TOP_K * WIDTH) < 0.9
    for threads, size in ((2, 1), (5, 4), (8, rows)):
        layer = make_layer(threads)
        parts = zip(*(tensor.split(size) for tensor in (x, *routing, thresholds)), strict=True)
        apart = [layer(some, Routing(experts, weights), batch_with(limits)) for some, experts, weights, limits in parts]
        assert torch.equal(torch.cat(apart), together)
