"""Scores neurons, and carries the selected ones to the mailbox and back. shm/mailbox.hpp has its layout.

The kernels address the mailbox across PCIe themselves. How much is selected is known only on the device, and a copy in
a graph has a fixed length. Routed expert n gets the entries from n x I on, so no program needs another's count.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.down import Selection
from rapidmoe.kernels.cuda.formats import PackedExperts
from rapidmoe.kernels.device import Batch, Routing

_BLOCK = 1024
_REFINE = tl.constexpr(1)  # a `RecordKind`


def score_neurons(
    gate: Tensor, up: Tensor, routing: Routing, base: PackedExperts, noise: float, gain: float
) -> tuple[Tensor, Tensor]:
    activations, scores, width = gate.new_empty(gate.shape), gate.new_empty(gate.shape), gate.shape[2]
    _score[routing.experts.numel(), triton.cdiv(width, _BLOCK)](
        *(gate, up, *routing, base.gate_up.row_scales, base.down.row_scales, activations, scores),
        *(float(noise), float(gain), width, _item_stride(gate, up), _BLOCK),
    )
    return activations, scores


def _item_stride(gate: Tensor, up: Tensor) -> int:
    (stride,) = {each.view(-1, each.shape[2]).stride(0) for each in (gate, up)}
    return stride


@triton.jit
def _score(
    gates: tl.tensor,
    ups: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    gate_up_scales: tl.tensor,
    down_scales: tl.tensor,
    activations: tl.tensor,
    scores: tl.tensor,
    noise: tl.tensor,
    gain: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    item, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, stored = i < width, tl.load(experts + item) * width
    gate, up = tl.load(gates + item * stride + i, real), tl.load(ups + item * stride + i, real)
    from_gate = tl.load(gate_up_scales + 2 * stored + i, real) * up
    from_up = tl.load(gate_up_scales + 2 * stored + width + i, real) * gate
    product, opening = gate * up, tl.sigmoid(gate)
    error = opening * tl.sqrt(product * product + noise * (from_gate * from_gate + from_up * from_up))
    tl.store(activations + item * width + i, gain * opening * product, real)
    tl.store(scores + item * width + i, tl.load(weights + item) * tl.load(down_scales + stored + i, real) * error, real)


def averaged_thresholds(scores: Tensor, thresholds: Tensor) -> Tensor:
    """The one operation that is left to torch's own kernels, for their sort."""
    ranked = scores.nan_to_num(0, 0, 0).sort(descending=True).values  # a failed row must not sway the others
    counts = (ranked.mean(0) >= thresholds[:, None]).sum(1)
    return ranked.gather(1, (counts[:, None] - 1).clamp_min(0))[:, 0].masked_fill(counts == 0, torch.inf)


def select(
    box: Mapping[str, Tensor],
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
        *(box[name] for name in ("request", "records", "neurons", "gate", "up", "inputs")),
        *(layer, int(batch.urgent), width, x.shape[1], x.stride(0), _item_stride(gate, up)),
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
    _copy_share(x + row * x_stride, sent_inputs + row * hidden, hidden, BLOCK)
    start = item * width
    for first in range(0, width, BLOCK):
        i = first + tl.arange(0, BLOCK)
        score = tl.load(scores + item * units + tl.minimum(i, units - 1))
        chosen = ((score >= threshold) & (i < width)).to(tl.int32)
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
    weight = tl.load(weights + item).to(tl.int32, bitcast=True)
    _store_words(records + 6 * item, (_REFINE, row, tl.load(experts + item), weight, start, count))
    if item == 0:
        _store_words(request, (layer, urgent, rows, rows * top_k, rows * top_k * width))


@triton.jit
def _store_words(target: tl.tensor, words: tl.tuple) -> None:
    i, all_words = tl.arange(0, 8), tl.zeros((8,), tl.int32)
    for n in tl.static_range(len(words)):
        all_words = tl.where(i == n, words[n], all_words)
    tl.store(target + i, all_words, i < len(words))


@triton.jit
def _copy_share(source: tl.tensor, target: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A row's programs take its blocks in turn. Loads are volatile, as no cache knows that the host has written."""
    for first in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        i = first + tl.arange(0, BLOCK)
        tl.store(target + i, tl.load(source + i, i < size, volatile=True), i < size)


def join(box: Mapping[str, Tensor], selection: Selection, activations: Tensor, hidden: int) -> Tensor:
    """Only values come from the host. Their places are the device's own record, which a dying peer cannot spoil."""
    (rows, top_k, width), out = activations.shape, activations.new_empty(len(activations), hidden)
    _join[top_k, rows](box["activations"], box["outputs"], *selection, activations, out, width, hidden, _BLOCK)
    return out


@triton.jit
def _join(
    corrected: tl.tensor,
    outputs: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    activations: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    item = row * tl.num_programs(0) + tl.program_id(0)
    start, count = item * width, tl.load(counts + item)
    _copy_share(outputs + row * hidden, out + row * hidden, hidden, BLOCK)
    for first in range(0, count, BLOCK):
        i = first + tl.arange(0, BLOCK)
        values = tl.load(corrected + start + i, i < count, volatile=True)
        tl.store(activations + start + tl.load(order + start + i, i < count, 0), values, i < count)
