"""Carries requests to the mailbox, and their answers back. shm/mailbox.hpp has its layout.

The kernels address the mailbox across PCIe themselves. How much is selected is known only on the device, and a copy in
a graph has a fixed length. Routed expert n gets the entries from n x I on, so no program needs another's count.
"""

from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda.arbiter import item_stride
from rapidmoe.kernels.cuda.down import Selection
from rapidmoe.kernels.device import Routing

_BLOCK = 1024


def select(
    tray: Mapping[str, Tensor],
    layer: int,
    x: Tensor,
    routing: Routing,
    gate: Tensor,
    up: Tensor,
    scores: Tensor,
    thresholds: Tensor,
    batch: Batch,
) -> Selection:
    rows, top_k, width = gate.shape
    selection = Selection(routing.experts.new_empty(rows * top_k, width), routing.experts.new_empty(rows * top_k))
    _select[top_k, rows](
        *(x, *routing, gate, up, scores, thresholds, batch.refined, *selection),
        *(tray[name] for name in ("request", "records", "neurons", "gate", "up", "inputs")),
        *(layer, int(batch.urgent), width, x.shape[1], x.stride(0), item_stride(gate, up)),
        *(scores.shape[2], _BLOCK),
    )
    return selection


@triton.jit(do_not_specialize=["layer", "urgent"], do_not_specialize_on_alignment=["thresholds"])
def _select(
    x: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    scores: tl.tensor,
    thresholds: tl.tensor,
    refined: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    request: tl.tensor,
    records: tl.tensor,
    sent_neurons: tl.tensor,
    sent_gate: tl.tensor,
    sent_up: tl.tensor,
    sent_inputs: tl.tensor,
    layer: tl.tensor,
    urgent: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    x_stride: tl.tensor,
    stride: tl.tensor,
    units: tl.tensor,  # scores for each item: one a neuron, or one for all
    BLOCK: tl.constexpr,
) -> None:
    slot, top_k, row, rows = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.num_programs(1)
    item, threshold, count = row * top_k + slot, tl.load(thresholds + row), 0
    weight = tl.load(weights + item)
    _copy_share(x + row * x_stride, sent_inputs + row * hidden, hidden, BLOCK)
    start = item * width
    for first in range(0, width, BLOCK):
        i = first + tl.arange(0, BLOCK)
        score = tl.load(scores + item * units + tl.minimum(i, units - 1))
        chosen = ((score >= threshold) & (i < width) & (weight != 0)).to(tl.int32)
        rank = count + tl.cumsum(chosen, 0)
        tl.store(order + start + tl.where(chosen != 0, rank - 1, width - 1 - (i - rank)), i, i < width)
        count += tl.sum(chosen)

    # Gathering by the finished order makes the writes to the host contiguous. Scattered ones would each be a packet.
    tl.debug_barrier()
    for first in range(0, count, BLOCK):
        i = first + tl.arange(0, BLOCK)
        neuron = tl.load(order + start + i, i < count, 0)
        tl.store(sent_neurons + start + i, neuron, i < count)
        tl.store(sent_gate + start + i, tl.load(gate + item * stride + neuron), i < count)
        tl.store(sent_up + start + i, tl.load(up + item * stride + neuron), i < count)

    tl.store(counts + item, count)
    tl.atomic_add(refined + row, count, sem="relaxed")
    _store_words(records + 6 * item, (row, tl.load(experts + item), _bits(weight), 0, start, count))
    if item == 0:
        _store_words(request, (layer, urgent, rows, rows * top_k, rows * top_k * width))


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _store_words(target: tl.tensor, words: tl.tuple) -> None:
    i, all_words = tl.arange(0, 8), tl.zeros((8,), tl.int32)
    for n in tl.static_range(len(words)):
        all_words = tl.where(i == n, words[n], all_words)
    tl.store(target + i, all_words, i < len(words))


@triton.jit
def _copy_share(source: tl.tensor, target: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A row's programs take its blocks in turn."""
    for first in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        i = first + tl.arange(0, BLOCK)
        tl.store(target + i, tl.load(source + i, i < size), i < size)


@triton.jit
def _add_slices(
    outputs: tl.tensor, target: tl.tensor, size: tl.tensor, stride: tl.tensor, slices: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Likewise. Loads are volatile, as no cache knows that the host has written."""
    for first in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        i, total = first + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
        for each in range(slices):
            total += tl.load(outputs + each * stride + i, i < size, 0.0, volatile=True)
        tl.store(target + i, total, i < size)


def join(tray: Mapping[str, Tensor], selection: Selection, activations: Tensor) -> Tensor:
    """Only values come from the host. Their places are the device's own record, which a dying peer cannot spoil."""
    (rows, top_k, width), (slices, most, hidden) = activations.shape, tray["outputs"].shape
    out = activations.new_empty(rows, hidden)
    _join[top_k, rows](
        tray["activations"], tray["outputs"], *selection, activations, out, width, hidden, most, slices, _BLOCK
    )
    return out


@triton.jit(do_not_specialize=["most", "slices"])
def _join(
    corrected: tl.tensor,
    outputs: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    activations: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    most: tl.tensor,
    slices: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    item = row * tl.num_programs(0) + tl.program_id(0)
    start, count = item * width, tl.load(counts + item)
    _add_slices(outputs + row * hidden, out + row * hidden, hidden, most * hidden, slices, BLOCK)
    for first in range(0, count, BLOCK):
        i = first + tl.arange(0, BLOCK)
        values = tl.load(corrected + start + i, i < count, volatile=True)
        tl.store(activations + start + tl.load(order + start + i, i < count, 0), values, i < count)


def look_up(routing: Routing, table: Tensor) -> Routing:
    held, items = Routing(*(each.new_empty(each.shape) for each in routing)), routing.experts.numel()
    _look_up[(triton.cdiv(items, 128),)](*routing, table, *held, items, 128)
    return held


@triton.jit(do_not_specialize=["items"], do_not_specialize_on_alignment=["table"])
def _look_up(
    experts: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    held_weights: tl.tensor,
    items: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    item = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(table + tl.load(experts + item, item < items, 0))
    tl.store(slots + item, tl.maximum(slot, 0), item < items)
    tl.store(held_weights + item, tl.load(weights + item, (item < items) & (slot >= 0), 0.0), item < items)


def send_misses(
    tray: Mapping[str, Tensor],
    layer: int,
    x: Tensor,
    routing: Routing,
    table: Tensor,
    limits: Tensor,
    noted: Routing,
    urgent: bool,
) -> None:
    _send_misses[routing.experts.shape[::-1]](
        *(x, *routing, table, limits, *noted, tray["request"], tray["records"], tray["inputs"]),
        *(layer, int(urgent), x.shape[1], x.stride(0), limits.ndim == 2, _BLOCK),
    )


@triton.jit(
    do_not_specialize=["layer", "urgent"],
    do_not_specialize_on_alignment=["table", "limits", "noted_experts", "noted_weights"],
)
def _send_misses(
    x: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    limits: tl.tensor,
    noted_experts: tl.tensor,
    noted_weights: tl.tensor,
    request: tl.tensor,
    records: tl.tensor,
    sent_inputs: tl.tensor,
    layer: tl.tensor,
    urgent: tl.tensor,
    hidden: tl.tensor,
    x_stride: tl.tensor,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    top_k, row, rows = tl.num_programs(0), tl.program_id(1), tl.num_programs(1)
    item = row * top_k + tl.program_id(0)
    _copy_share(x + row * x_stride, sent_inputs + row * hidden, hidden, BLOCK)
    expert, weight = tl.load(experts + item), tl.load(weights + item)
    tl.store(noted_experts + item, expert)
    tl.store(noted_weights + item, weight)
    threshold = tl.where(tl.load(limits + item) != 0, 0.0, float("inf")) if WHOLE else tl.load(limits + row)
    missed = tl.where(tl.load(table + expert) < 0, weight, 0.0)
    _store_words(records + 6 * item, (row, expert, _bits(missed), _bits(threshold), 0, 0))
    if item == 0:
        _store_words(request, (layer, urgent, rows, rows * top_k, 0))


def join_misses(tray: Mapping[str, Tensor], refined: Tensor) -> Tensor:
    slices, most, hidden = tray["outputs"].shape
    out = refined.new_empty(len(refined), hidden, dtype=tray["outputs"].dtype)
    _join_misses[triton.cdiv(hidden, _BLOCK), len(out)](
        tray["outputs"], tray["refined"], out, refined, hidden, most, slices, _BLOCK
    )
    return out


@triton.jit(do_not_specialize=["most", "slices"])
def _join_misses(
    outputs: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    refined: tl.tensor,
    hidden: tl.tensor,
    most: tl.tensor,
    slices: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    _add_slices(outputs + row * hidden, out + row * hidden, hidden, most * hidden, slices, BLOCK)
    if tl.program_id(0) == 0:
        for each in range(slices):
            tl.atomic_add(refined + row, tl.load(counts + each * most + row, volatile=True), sem="relaxed")
