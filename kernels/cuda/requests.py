"""Carries requests to the mailbox, and their answers back. shm/mailbox.hpp describes its layout.

The kernels address the mailbox across PCIe themselves, because only the device knows how much is selected, and a copy
in a graph has a fixed length. A *pair* is one routed expert of one row. Pair n gets the mailbox's entries from n x I
on, so no program needs another's count.
"""

from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda.arbiter import pair_stride
from rapidmoe.kernels.cuda.down import Selection
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.stages import DEPTH_BITS, FIRST_STAGE_COST, SECOND_STAGE_COST, SECOND_STAGE_FACTOR

_BLOCK = 1024
_LOOK_UP_BLOCK = 128
_RECORD_WORDS = tl.constexpr(6)  # This is the size of a `Record` in shm/mailbox.hpp.
# A kernel can read only globals of this type.
_DEPTH_BITS = tl.constexpr(DEPTH_BITS)
_FIRST_STAGE_COST = tl.constexpr(FIRST_STAGE_COST)
_SECOND_STAGE_COST = tl.constexpr(SECOND_STAGE_COST)
_SECOND_STAGE_FACTOR = tl.constexpr(SECOND_STAGE_FACTOR)


def select(
    tray: Mapping[str, Tensor],
    *,
    layer: int,
    x: Tensor,
    routing: Routing,
    gate: Tensor,
    up: Tensor,
    scores: Tensor,
    thresholds: Tensor,
    batch: Batch,
    stages: int,
    vector_gain: float,
) -> Selection:
    """Writes a request to refine into the tray's parts, and returns the device's own record of it.

    It selects the neurons with `scores` that reach their row's threshold. `CpuChannel` has the shapes.
    """
    rows, top_k, width = gate.shape
    selection = Selection(
        order=routing.experts.new_empty(rows * top_k, width), counts=routing.experts.new_empty(rows * top_k)
    )
    _select[top_k, rows](
        x=x,
        experts=routing.experts,
        weights=routing.weights,
        gate=gate,
        up=up,
        scores=scores,
        thresholds=thresholds,
        refined=batch.refined,
        order=selection.order,
        counts=selection.counts,
        request=tray["request"],
        records=tray["records"],
        sent_neurons=tray["neurons"],
        sent_depths=tray["depths"],
        sent_gate=tray["gate"],
        sent_up=tray["up"],
        sent_inputs=tray["inputs"],
        layer=layer,
        urgent=int(batch.urgent),
        width=width,
        hidden=x.shape[1],
        x_stride=x.stride(0),
        pair_stride=pair_stride(gate, up),
        stages=stages,
        vector_gain=float(vector_gain),
        WHOLE_EXPERTS=scores.ndim == 2,
        BLOCK=_BLOCK,
    )
    return selection


@triton.jit(do_not_specialize=["layer", "urgent", "stages"], do_not_specialize_on_alignment=["thresholds"])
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
    sent_depths: tl.tensor,
    sent_gate: tl.tensor,
    sent_up: tl.tensor,
    sent_inputs: tl.tensor,
    layer: tl.tensor,
    urgent: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    x_stride: tl.tensor,
    pair_stride: tl.tensor,
    stages: tl.tensor,
    vector_gain: tl.tensor,
    WHOLE_EXPERTS: tl.constexpr,  # A pair has one score, and not one for each vector.
    BLOCK: tl.constexpr,
) -> None:
    """Selects the neurons of one pair, and writes them with their depths, gate and up to the `sent_` arrays.

    It also fills the pair's part of a `Selection` (`order` and `counts`), and copies some of its row's input.
    """
    top_k = tl.num_programs(0)
    rows = tl.num_programs(1)
    row = tl.program_id(1)
    pair = row * top_k + tl.program_id(0)
    threshold = tl.load(thresholds + row)
    weight = tl.load(weights + pair)
    _copy_row(x + row * x_stride, sent_inputs + row * hidden, hidden, BLOCK)

    # Selected neurons fill `order` from the front, and the others fill it from the back.
    start = pair * width
    count = 0
    for first in range(0, width, BLOCK):
        i = first + tl.arange(0, BLOCK)
        depths, _ = _choose_depths(scores, pair, tl.minimum(i, width - 1), width, threshold, stages, WHOLE_EXPERTS)
        chosen = ((depths != 0) & (i < width) & (weight != 0)).to(tl.int32)
        chosen_so_far = count + tl.cumsum(chosen, 0)
        position = tl.where(chosen != 0, chosen_so_far - 1, width - 1 - (i - chosen_so_far))
        tl.store(order + start + position, i, i < width)
        count += tl.sum(chosen)

    # Gathering by the finished order makes the writes to the host contiguous. Scattered ones would each be a packet.
    tl.debug_barrier()
    cost = 0
    for first in range(0, count, BLOCK):
        i = first + tl.arange(0, BLOCK)
        neuron = tl.load(order + start + i, i < count, 0)
        depths, costs = _choose_depths(scores, pair, neuron, width, threshold, stages, WHOLE_EXPERTS)
        cost += tl.sum(tl.where(i < count, costs, 0))
        tl.store(sent_neurons + start + i, neuron, i < count)
        tl.store(sent_depths + start + i, depths.to(tl.uint8), i < count)
        tl.store(sent_gate + start + i, tl.load(gate + pair * pair_stride + neuron), i < count)
        tl.store(sent_up + start + i, tl.load(up + pair * pair_stride + neuron), i < count)

    tl.store(counts + pair, count)
    tl.atomic_add(refined + row, cost, sem="relaxed")
    # These words are the fields of `Record` and of `Request`, in order.
    _store_words(records + _RECORD_WORDS * pair, (row, tl.load(experts + pair), _bits(weight), 0, start, count))
    if pair == 0:
        _store_words(request, (layer, urgent, rows, rows * top_k, rows * top_k * width, 0, _bits(vector_gain)))


@triton.jit
def _choose_depths(
    scores: tl.tensor,
    pair: tl.tensor,
    neuron: tl.tensor,
    width: tl.tensor,
    threshold: tl.tensor,
    stages: tl.tensor,
    WHOLE_EXPERTS: tl.constexpr,
) -> tl.tuple:
    """Returns the packed depths of some of a pair's neurons, and what each neuron costs (kernels/stages.py)."""
    depths = tl.zeros(neuron.shape, tl.int32)
    costs = tl.zeros(neuron.shape, tl.int32)
    for vector in tl.static_range(3):
        score = tl.load(scores + pair) if WHOLE_EXPERTS else tl.load(scores + (3 * pair + vector) * width + neuron)
        first = (score >= threshold).to(tl.int32)
        second = ((score >= threshold * _SECOND_STAGE_FACTOR) & (stages > 1)).to(tl.int32)
        depths |= (first + second) << (_DEPTH_BITS * vector)
        costs += first * _FIRST_STAGE_COST + second * _SECOND_STAGE_COST
    return depths, costs


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    # Reinterprets a float as an int32, so that it can be stored among the words of a record.
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _store_words(target: tl.tensor, words: tl.tuple) -> None:
    """Writes up to 8 scalars with one vector store."""
    i = tl.arange(0, 8)
    all_words = tl.zeros((8,), tl.int32)
    for n in tl.static_range(len(words)):
        all_words = tl.where(i == n, words[n], all_words)
    tl.store(target + i, all_words, i < len(words))


@triton.jit
def _copy_row(source: tl.tensor, target: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Copies this program's part of a row. The row's programs take its blocks in rotation."""
    for first in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        i = first + tl.arange(0, BLOCK)
        tl.store(target + i, tl.load(source + i, i < size), i < size)


@triton.jit
def _add_slices(
    outputs: tl.tensor, target: tl.tensor, size: tl.tensor, stride: tl.tensor, slices: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Adds up the CPU workers' outputs for this program's part of a row, which is divided as in `_copy_row`.

    The loads are volatile, because no cache knows that the host has written.
    """
    for first in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        i = first + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for slice_index in range(slices):
            total += tl.load(outputs + slice_index * stride + i, i < size, 0.0, volatile=True)
        tl.store(target + i, total, i < size)


def join(tray: Mapping[str, Tensor], selection: Selection, activations: Tensor) -> Tensor:
    """Corrects the selected `activations` in place, and returns the residuals' output.

    Only values come from the host. Where they go is the device's own record, which a dying peer cannot spoil.
    """
    rows, top_k, width = activations.shape
    slices, mailbox_rows, hidden = tray["outputs"].shape
    out = activations.new_empty(rows, hidden)
    _join[top_k, rows](
        corrected=tray["activations"],
        outputs=tray["outputs"],
        order=selection.order,
        counts=selection.counts,
        activations=activations,
        out=out,
        width=width,
        hidden=hidden,
        mailbox_rows=mailbox_rows,
        slices=slices,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit(do_not_specialize=["mailbox_rows", "slices"])
def _join(
    corrected: tl.tensor,
    outputs: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    activations: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    mailbox_rows: tl.tensor,
    slices: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Scatters one pair's corrected activations back to their neurons, and adds up this program's part of the CPU
    # workers' outputs for its row. `slices` is the number of those workers.
    row = tl.program_id(1)
    pair = row * tl.num_programs(0) + tl.program_id(0)
    start = pair * width
    count = tl.load(counts + pair)
    _add_slices(outputs + row * hidden, out + row * hidden, hidden, mailbox_rows * hidden, slices, BLOCK)
    for first in range(0, count, BLOCK):
        i = first + tl.arange(0, BLOCK)
        values = tl.load(corrected + start + i, i < count, volatile=True)
        tl.store(activations + start + tl.load(order + start + i, i < count, 0), values, i < count)


def look_up(routing: Routing, table: Tensor) -> Routing:
    """Replaces each expert by its cache slot in `table` [E]. One whose slot is -1 gets slot 0 and weight 0."""
    shape = routing.experts.shape
    hits = Routing(routing.experts.new_empty(shape), routing.weights.new_empty(shape))
    _look_up[(triton.cdiv(shape.numel(), _LOOK_UP_BLOCK),)](
        experts=routing.experts,
        weights=routing.weights,
        table=table,
        slots=hits.experts,
        hit_weights=hits.weights,
        pairs=shape.numel(),
        BLOCK=_LOOK_UP_BLOCK,
    )
    return hits


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["table"])
def _look_up(
    experts: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    hit_weights: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(table + tl.load(experts + pair, pair < pairs, 0))
    tl.store(slots + pair, tl.maximum(slot, 0), pair < pairs)
    tl.store(hit_weights + pair, tl.load(weights + pair, (pair < pairs) & (slot >= 0), 0.0), pair < pairs)


def send_misses(
    tray: Mapping[str, Tensor],
    *,
    layer: int,
    x: Tensor,
    routing: Routing,
    table: Tensor,
    limits: Tensor,
    noted: Routing,
    urgent: bool,
) -> None:
    """Writes a request for misses into the tray's parts. Every pair gets a record, in which a hit has weight 0.

    A miss is an expert whose slot in `table` [E] is -1. `limits` holds thresholds for vectors [T], or the weights of
    the experts to refine whole [T, K]. The routing is also copied into `noted`.
    """
    rows, top_k = routing.experts.shape
    _send_misses[top_k, rows](
        x=x,
        experts=routing.experts,
        weights=routing.weights,
        table=table,
        limits=limits,
        noted_experts=noted.experts,
        noted_weights=noted.weights,
        request=tray["request"],
        records=tray["records"],
        sent_inputs=tray["inputs"],
        layer=layer,
        urgent=int(urgent),
        hidden=x.shape[1],
        x_stride=x.stride(0),
        WHOLE_EXPERTS=limits.ndim == 2,
        BLOCK=_BLOCK,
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
    WHOLE_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Writes one pair's record, and this program's part of its row's input. With WHOLE_EXPERTS, a threshold of 0 has the
    # expert refined, and one of infinity leaves it rough.
    top_k = tl.num_programs(0)
    rows = tl.num_programs(1)
    row = tl.program_id(1)
    pair = row * top_k + tl.program_id(0)
    _copy_row(x + row * x_stride, sent_inputs + row * hidden, hidden, BLOCK)
    expert = tl.load(experts + pair)
    weight = tl.load(weights + pair)
    tl.store(noted_experts + pair, expert)
    tl.store(noted_weights + pair, weight)
    if WHOLE_EXPERTS:
        critical = tl.load(limits + pair) != 0
        threshold = tl.where(critical, 0.0, float("inf"))
    else:
        threshold = tl.load(limits + row)
    missed_weight = tl.where(tl.load(table + expert) < 0, weight, 0.0)
    # These words are the fields of `Record` and of `Request`, in order.
    _store_words(records + _RECORD_WORDS * pair, (row, expert, _bits(missed_weight), _bits(threshold), 0, 0))
    if pair == 0:
        _store_words(request, (layer, urgent, rows, rows * top_k, 0))


def join_misses(tray: Mapping[str, Tensor], refined: Tensor) -> Tensor:
    """Returns the misses' output, and adds the cost of what was refined in them to `refined`."""
    slices, mailbox_rows, hidden = tray["outputs"].shape
    out = refined.new_empty(len(refined), hidden, dtype=tray["outputs"].dtype)
    _join_misses[triton.cdiv(hidden, _BLOCK), len(out)](
        outputs=tray["outputs"],
        counts=tray["refined"],
        out=out,
        refined=refined,
        hidden=hidden,
        mailbox_rows=mailbox_rows,
        slices=slices,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit(do_not_specialize=["mailbox_rows", "slices"])
def _join_misses(
    outputs: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    refined: tl.tensor,
    hidden: tl.tensor,
    mailbox_rows: tl.tensor,
    slices: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Adds up one block of the CPU workers' outputs for one row. The row's first program also adds the costs of
    # what they refined to `refined`.
    row = tl.program_id(1)
    _add_slices(outputs + row * hidden, out + row * hidden, hidden, mailbox_rows * hidden, slices, BLOCK)
    if tl.program_id(0) == 0:
        for slice_index in range(slices):
            tl.atomic_add(
                refined + row, tl.load(counts + slice_index * mailbox_rows + row, volatile=True), sem="relaxed"
            )
