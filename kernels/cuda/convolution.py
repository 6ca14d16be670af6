"""Computes the depthwise causal convolution, whose state is as many of a sequence's last inputs as its taps reach."""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.cuda.recurrent import STEP_SIZES, find_chunk, find_slot, most_chunks, row_range

_CHUNK_ROWS = 8
_TILE_VALUES = 1024  # A program takes this many rows x channels, which its registers can hold.


def causal_conv(x: Tensor, weight: Tensor, state: Tensor, batch: Batch, dilation: int = 1) -> Tensor:
    """Returns silu of the depthwise causal convolution of x [T, C] with `weight` [taps, C].

    `state` [slots, (taps - 1) x dilation, C] holds each sequence's earlier inputs, and is updated.
    """
    rows, channels = x.shape
    taps = len(weight)
    history = (taps - 1) * dilation
    check_shape("x", x, (rows, channels), strided_rows=True)
    check_shape("weight", weight, (taps, channels))
    check_shape("state", state, (len(state), history, channels))
    sequences = len(batch.read_slots)
    # Only a sequence's first chunk may read its old state, because that chunk's program overwrites it.
    chunk_rows = max(_CHUNK_ROWS, triton.next_power_of_2(history))
    block = max(_TILE_VALUES // chunk_rows, 1)
    out = x.new_empty(x.shape)
    _causal_conv[most_chunks(rows, sequences, chunk_rows), triton.cdiv(channels, block)](
        x=x,
        weight=weight,
        state=state,
        row_starts=batch.row_starts,
        read_slots=batch.read_slots,
        write_slots=batch.write_slots,
        out=out,
        rows=rows,
        sequences=sequences,
        slots=len(state),
        x_stride=x.stride(0),
        CHANNELS=channels,
        TAPS=taps,
        DILATION=dilation,
        ROWS=chunk_rows,
        BLOCK=block,
        maxnreg=128,
    )
    return out


@triton.jit(do_not_specialize=STEP_SIZES)
def _causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    state: tl.tensor,
    row_starts: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    x_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Convolves some channels of one chunk. A sequence's first chunk also saves the sequence's last inputs."""
    HISTORY: tl.constexpr = (TAPS - 1) * DILATION
    sequence, chunk = find_chunk(row_starts, sequences, ROWS)
    first, end = row_range(row_starts, sequence, rows)
    if (chunk > 0) & (first + chunk * ROWS >= end):
        return
    within = tl.arange(0, ROWS)[:, None]
    row = first + chunk * ROWS + within
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    real_channel = channel < CHANNELS
    old_state, has_old_state = find_slot(state, read_slots + sequence, slots, HISTORY * CHANNELS)
    new_state, has_new_state = find_slot(state, write_slots + sequence, slots, HISTORY * CHANNELS)
    history = old_state + HISTORY * CHANNELS + channel

    real = (row < end) & real_channel
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        source = row - HISTORY + tap * DILATION
        inputs = _load_inputs(x + channel, x_stride, history, has_old_state, source, first, real, CHANNELS)
        total += inputs * tl.load(weight + tap * CHANNELS + channel, real_channel, 0.0)
    tl.store(out + row.to(tl.int64) * CHANNELS + channel, total * tl.sigmoid(total), real)

    if (chunk == 0) & has_new_state:
        kept = (within < HISTORY) & real_channel
        last_rows = end - HISTORY + within
        last_inputs = _load_inputs(x + channel, x_stride, history, has_old_state, last_rows, first, kept, CHANNELS)
        tl.debug_barrier()  # The two slots may be one, and other threads read what this one writes.
        tl.store(new_state + within * CHANNELS + channel, last_inputs, kept)


@triton.jit
def _load_inputs(
    x: tl.tensor,
    x_stride: tl.tensor,
    history_end: tl.tensor,
    has_history: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Returns a sequence's inputs at these rows. Those before its `first` row come from its old state."""
    recent = tl.load(x + row.to(tl.int64) * x_stride, mask & (row >= first), 0.0)
    return recent + tl.load(history_end + (row - first) * CHANNELS, mask & (row < first) & has_history, 0.0)
