"""Times one token of each form of sparse attention at two lengths of context, beside its indexer and dense attention.

Pages and choices are scattered at random. Every timing has a few layers' caches to itself, and a round reads over 1 GB
of other caches before it comes back to them, so none stays in the processor's cache.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from measurement import AttentionPart, AttentionTiming, Measurement, Options
from numpy.typing import NDArray

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cpu.dense import CpuDense
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.sparse import ChosenGroups, EntryCache
from rapidmoe.protocols.plan import CpuAffinity, pages_for
from rapidmoe.shm.mailbox import MailboxShape, private_mailbox

from support.refining import timed

CONTEXTS = (4096, 32768)
LAYERS = 4
SCALE = 0.05
WINDOW = 128
INDEXER_DIM = 128


@dataclass(frozen=True)
class Decode:
    """Makes the operands of a step that decodes the last token of a context."""

    dense: CpuDense
    batch: Batch
    context: int

    def cache(self, width: int) -> NDArray[np.uint8]:
        cache = self.dense.new_cache(pages_for(self.context), width)
        cache.fill(0x3C)  # Two of these bytes are a small bf16. Memory that was never written would all be one page.
        return cache

    def entries(self, width: int, group_tokens: int) -> EntryCache:
        entries = self.dense.new_entries(pages_for(self.context), width, group_tokens)
        entries.values.copy_(torch.randn(entries.values.shape))
        return entries

    def window(self, width: int) -> torch.Tensor:
        return self.dense.new_state(1, (WINDOW, width)).normal_()

    def choose(self, count: int, group_tokens: int) -> ChosenGroups:
        groups = torch.randperm(self.context // group_tokens)[:count].sort().values
        return ChosenGroups(groups.int()[None], group_tokens)


class Latent(NamedTuple):
    """Describes MLA, of rank 512."""

    heads: int
    rope_dim: int

    def attend(self, step: Decode, chosen: ChosenGroups | None = None) -> None:
        q = torch.randn(1, self.heads, 512)
        q_rope = torch.randn(1, self.heads, self.rope_dim) if self.rope_dim else None
        k_rope = torch.randn(1, self.rope_dim) if self.rope_dim else None
        cache = step.cache(512 + self.rope_dim)
        step.dense.latent_attention(q, q_rope, torch.randn(1, 512), k_rope, cache, step.batch, SCALE, chosen)


class Grouped(NamedTuple):
    """Describes GQA."""

    heads: int
    kv_heads: int
    dim: int

    def projections(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        k, v = torch.randn(2, 1, self.kv_heads, self.dim)
        return torch.randn(1, self.heads, self.dim), k, v

    def attend(self, step: Decode, chosen: ChosenGroups | None = None) -> None:
        cache = step.cache(2 * self.kv_heads * self.dim)
        step.dense.attention(*self.projections(), cache, step.batch, SCALE, chosen=chosen)

    def attend_to_window(self, step: Decode) -> None:
        state = step.window(2 * self.kv_heads * self.dim)
        step.dense.window_attention(*self.projections(), state, step.batch, SCALE, sinks=torch.randn(self.heads))


def window_and_entries(step: Decode, group_tokens: int, chosen: ChosenGroups | None = None) -> None:
    """Calls DeepSeek-V4's attention, which has 64 heads of 512 on one key that is also the value."""
    q, k, _ = Grouped(heads=64, kv_heads=1, dim=512).projections()
    entries = step.entries(512, group_tokens)
    step.dense.window_attention(q, k, None, step.window(512), step.batch, SCALE, torch.randn(64), entries, chosen)


def scan(step: Decode, heads: int, count: int, group_tokens: int) -> None:
    """Calls an indexer's selection."""
    entries = step.entries(INDEXER_DIM, group_tokens)
    step.dense.select_entries(torch.randn(1, heads, INDEXER_DIM), torch.randn(1, heads), entries, step.batch, count)


# Each of these calls one layer's operation, on caches of its own.
Parts = dict[AttentionPart, Callable[[Decode], None]]


def indexed(attention: Latent | Grouped, indexer_heads: int, count: int, group_tokens: int) -> Parts:
    return {
        AttentionPart.SPARSE: lambda step: attention.attend(step, step.choose(count, group_tokens)),
        AttentionPart.SCAN: lambda step: scan(step, indexer_heads, count, group_tokens),
        AttentionPart.DENSE: attention.attend,
    }


GPT_OSS = Grouped(heads=64, kv_heads=8, dim=64)
FORMS: dict[str, Parts] = {
    "DeepSeek-V3.2": indexed(Latent(heads=128, rope_dim=64), indexer_heads=64, count=2048, group_tokens=1),
    "GLM-5": indexed(Latent(heads=64, rope_dim=64), indexer_heads=32, count=2048, group_tokens=1),
    "GLM-5.3-Flash": indexed(Latent(heads=64, rope_dim=0), indexer_heads=32, count=512, group_tokens=4),
    "Qwen3.8": indexed(Grouped(heads=24, kv_heads=2, dim=256), indexer_heads=4, count=512, group_tokens=4),
    "DeepSeek-V4, groups of 4": {
        AttentionPart.SPARSE: lambda step: window_and_entries(step, 4, step.choose(512, 4)),
        AttentionPart.SCAN: lambda step: scan(step, heads=64, count=512, group_tokens=4),
        AttentionPart.DENSE: Latent(heads=64, rope_dim=0).attend,
    },
    "DeepSeek-V4, groups of 128": {AttentionPart.SPARSE: lambda step: window_and_entries(step, 128)},
    "gpt-oss": {AttentionPart.SPARSE: GPT_OSS.attend_to_window, AttentionPart.DENSE: GPT_OSS.attend},
}


def record(device: CpuDevice, layer: Callable[[Decode], None], context: int) -> Callable[[], object]:
    """Records a few layers' calls as one graph, as a worker does for decode. The graph keeps the operands alive."""
    batch = empty_batch(rows=1, sequences=1, pages=pages_for(context), layers=1, urgent=True)
    batch.positions[0] = context - 1
    batch.page_tables[0] = torch.randperm(pages_for(context))
    batch.read_slots[0] = 0
    batch.write_slots[0] = 0
    step = Decode(device.dense, batch, context)
    return device.capture(lambda: [layer(step) for _ in range(LAYERS)])


def measure(options: Options, folder: Path) -> Iterator[Measurement]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    host = Host(CpuAffinity(node=None, cpus=options.cpus, own_cores=True))
    device = CpuDevice(host, private_mailbox(MailboxShape(rows=1, top_k=1, width=256, hidden=256)))
    graphs = {
        (form, part, context): record(device, layer, context)
        for form, parts in FORMS.items()
        for part, layer in parts.items()
        for context in CONTEXTS
    }
    host.stream.pin(options.cpus)
    for replay in graphs.values():  # This allocates the scratch memory.
        replay()
    for _ in range(options.rounds):
        for (form, part, context), replay in graphs.items():
            yield AttentionTiming(form, part, context, timed(replay) / LAYERS)
    os.sched_setaffinity(0, options.cpus)
