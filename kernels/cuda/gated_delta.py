"""Computes the gated delta rule, whose state is a [key dim, value dim] matrix for each value head.

Decode runs the delta rule's recurrence. Prefill uses the chunkwise-parallel WY form of Yang, Kautz and Hatamizadeh,
"Gated Delta Networks: Improving Mamba2 with Delta Rule" (2024). With G the decay since a chunk began, S the state
at that point, and D[i, j] = G[i] / G[j] for j <= i, it computes for each chunk:

    corrections = (I + beta * strictly_lower(D * K K^T))^-1 (beta * (V - G * K S))
    output      = G * Q S + (D * Q K^T) corrections
    next S      = G[last] * S + (D[last] * K)^T corrections

The two square matrices do not depend on S, so one kernel makes them for all chunks at once, and another carries S
through them. Products with keys or the state use the tensor cores, in TF32; the state itself stays float32.

If each key channel has its own decay, G is a vector for each row, and goes inside the products: G * K S becomes
(G * K) S, and D * K K^T becomes (G * K) (K / G)^T. The decay's lower bound keeps 1 / G finite.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.cuda.recurrent import STEP_SIZES, find_chunk, find_slot, most_chunks, row_range
from rapidmoe.kernels.delta_weights import LEAST_LOWER_BOUND, DeltaWeights

_CHUNK_LEVELS = tl.constexpr(5)
_CHUNK_ROWS = tl.constexpr(1 << _CHUNK_LEVELS.value)
_COLUMNS = tl.constexpr(32)  # The columns of a head's state are independent, and a program takes this many.
_NORM_EPS = tl.constexpr(1e-6)
# A stronger decay leaves nothing of the state either, and it would cost the sums of logarithms their precision.
_LEAST_LOG_DECAY = tl.constexpr(-40.0)


def gated_delta(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, state: Tensor, batch: Batch
) -> Tensor:
    """Runs the gated delta rule of `DenseOps.gated_delta`, updates `state`, and returns [T, Hv, Dv].

    q and k are [T, Hk, Dk], and v is [T, Hv, Dv]. a, [T, Hv] or [T, Hv, Dk], sets how fast the state decays, and
    b [T, Hv] how strongly a row is written to it.
    """
    rows, key_heads, key_dim = q.shape
    _, value_heads, value_dim = v.shape
    _check_delta_shapes(q=q, k=k, v=v, a=a, b=b, weights=weights, state=state)
    sequences = len(batch.read_slots)
    out = v.new_empty(v.shape)

    # Each of the three kernels takes three of the four groups of arguments below.
    keys = {
        "q": q,
        "k": k,
        "q_stride": q.stride(0),
        "k_stride": k.stride(0),
        "row_starts": batch.row_starts,
        "rows": rows,
        "KEY_HEADS": key_heads,
        "VALUE_HEADS": value_heads,
        "TILED": weights.tiled_heads,
        "KEY_DIM": key_dim,
        "KEY_BLOCK": triton.next_power_of_2(key_dim),
        "LOWER_BOUND": weights.lower_bound,
    }
    gates = {
        "a": a,
        "b": b,
        "a_stride": a.stride(0),
        "b_stride": b.stride(0),
        "decay_rate": weights.decay_rate,
        "dt_bias": weights.dt_bias,
    }
    values = {
        "v": v,
        "v_stride": v.stride(0),
        "state": state,
        "slots": len(state),
        "read_slots": batch.read_slots,
        "write_slots": batch.write_slots,
        "out": out,
        "VALUE_DIM": value_dim,
    }
    state_grid = value_dim // _COLUMNS.value, value_heads, sequences
    if rows <= sequences:  # The step decodes: it has about one row for each sequence.
        _recur[state_grid](**keys, **gates, **values, num_stages=1, maxnreg=168)
        return out

    chunks: dict[str, Tensor | None] = {
        "solutions": v.new_empty(rows, value_heads, _CHUNK_ROWS.value),
        "scores": v.new_empty(rows, value_heads, _CHUNK_ROWS.value),
        "log_decays": v.new_empty(a.shape),
    }
    for name in ("decayed_queries", "decayed_keys", "final_keys"):
        chunks[name] = None if weights.lower_bound is None else v.new_empty(a.shape)
    chunk_grid = most_chunks(rows, sequences, _CHUNK_ROWS.value), value_heads
    _solve_chunks[chunk_grid](**keys, **gates, **chunks, sequences=sequences, num_warps=8, num_stages=1)
    _scan_chunks[state_grid](**keys, **values, **chunks, num_warps=8, num_stages=1)
    return out


@triton.jit(do_not_specialize=STEP_SIZES)
def _recur(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    state: tl.tensor,
    row_starts: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    TILED: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """Runs the recurrence on some columns of one head's state, for one sequence, a row at a time."""
    SLOT_SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    column = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    element = tl.arange(0, KEY_BLOCK)
    real = element < KEY_DIM
    key_column = _key_head(head, KEY_HEADS, VALUE_HEADS, TILED) * KEY_DIM + element
    cell = (head * KEY_DIM + element[:, None]) * VALUE_DIM + column[None, :]

    old_state, has_old_state = find_slot(state, read_slots + sequence, slots, SLOT_SIZE)
    memory = tl.load(old_state + cell, real[:, None] & has_old_state, 0.0)
    first, end = row_range(row_starts, sequence, rows)
    for row in range(first, end):
        query = _l2_norm(tl.load(q + row * q_stride + key_column, real, 0.0), 0) * KEY_DIM**-0.5
        key = _l2_norm(tl.load(k + row * k_stride + key_column, real, 0.0), 0)
        value = tl.load(v + row * v_stride + head * VALUE_DIM + column)
        beta = tl.sigmoid(tl.load(b + row * b_stride + head))
        if LOWER_BOUND is None:
            memory *= tl.exp(_log_decay(tl.load(a + row * a_stride + head), decay_rate + head, dt_bias + head))
        else:
            channel = head * KEY_DIM + element
            biased = tl.load(a + row * a_stride + channel, real, 0.0) + tl.load(dt_bias + channel, real, 0.0)
            memory *= tl.exp(_bounded_log_decay(biased, decay_rate + head, LOWER_BOUND))[:, None]
        correction = beta * (value - tl.sum(key[:, None] * memory, 0))
        memory += key[:, None] * correction[None, :]
        tl.store(out + (row * VALUE_HEADS + head) * VALUE_DIM + column, tl.sum(query[:, None] * memory, 0))
    new_state, has_new_state = find_slot(state, write_slots + sequence, slots, SLOT_SIZE)
    tl.store(new_state + cell, memory, real[:, None] & has_new_state)


@triton.jit(do_not_specialize=STEP_SIZES)
def _solve_chunks(
    q: tl.tensor,
    k: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    decay_rate: tl.tensor,
    dt_bias: tl.tensor,
    row_starts: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    log_decays: tl.tensor,
    decayed_queries: tl.tensor,
    decayed_keys: tl.tensor,
    final_keys: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    TILED: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
) -> None:
    """Writes what one chunk of one head needs apart from the state: the inverse times beta, D * Q K^T, and log G.

    These go to `solutions`, `scores` and `log_decays`. The module's docstring defines the symbols. With a decay for
    each channel it also writes G * Q, G * K and G[last] / G * K, to `decayed_queries`, `decayed_keys` and `final_keys`,
    because `_scan_chunks` has too few registers to compute them.
    """
    sequence, chunk = find_chunk(row_starts, sequences, _CHUNK_ROWS)
    first, end = row_range(row_starts, sequence, rows)
    if first + chunk * _CHUNK_ROWS >= end:
        return
    head = tl.program_id(1)
    within = tl.arange(0, _CHUNK_ROWS)
    row = (first + chunk * _CHUNK_ROWS + within).to(tl.int64)
    real = row < end
    key_start = _key_head(head, KEY_HEADS, VALUE_HEADS, TILED) * KEY_DIM
    queries = _load_normalized(q + row * q_stride + key_start, real, KEY_DIM, KEY_BLOCK) * KEY_DIM**-0.5
    keys = _load_normalized(k + row * k_stride + key_start, real, KEY_DIM, KEY_BLOCK)
    beta = tl.sigmoid(tl.load(b + row * b_stride + head, real, 0.0))
    head_row = row * VALUE_HEADS + head
    causal = within[:, None] >= within[None, :]

    if LOWER_BOUND is None:
        log_decay = _log_decay(tl.load(a + row * a_stride + head, real, 0.0), decay_rate + head, dt_bias + head)
        log_decay = tl.cumsum(log_decay, 0)
        tl.store(log_decays + head_row, log_decay, real)
        decay_between = tl.exp(tl.where(causal, log_decay[:, None] - log_decay[None, :], float("-inf")))
        key_products = decay_between * tl.dot(keys, tl.trans(keys), input_precision="tf32")
        query_products = decay_between * tl.dot(queries, tl.trans(keys), input_precision="tf32")
    else:
        element = tl.arange(0, KEY_BLOCK)[None, :]
        channel = head * KEY_DIM + element
        stored = real[:, None] & (element < KEY_DIM)
        biased = tl.load(a + row[:, None] * a_stride + channel, stored, 0.0)
        biased += tl.load(dt_bias + channel, element < KEY_DIM, 0.0)
        steps = tl.where(stored, _bounded_log_decay(biased, decay_rate + head, LOWER_BOUND), 0.0)
        log_decay = tl.cumsum(steps, 0)
        last_log_decay = tl.sum(steps, 0, keep_dims=True)
        cell = head_row[:, None] * KEY_DIM + element
        tl.store(log_decays + cell, log_decay, stored)
        tl.store(decayed_queries + cell, queries * tl.exp(log_decay), stored)
        tl.store(decayed_keys + cell, keys * tl.exp(log_decay), stored)
        tl.store(final_keys + cell, keys * tl.exp(last_log_decay - log_decay), stored)
        # Measured from half the chunk's decay, G and 1 / G are both at most e^80. A product with a later key may still
        # overflow, and is dropped.
        centred = log_decay - 0.5 * last_log_decay
        grown_keys = tl.trans(keys * tl.exp(-centred))
        key_products = tl.where(causal, tl.dot(keys * tl.exp(centred), grown_keys, input_precision="tf32"), 0.0)
        query_products = tl.where(causal, tl.dot(queries * tl.exp(centred), grown_keys, input_precision="tf32"), 0.0)
    inverse = _invert_unit_lower(beta[:, None] * key_products)

    pair = head_row[:, None] * _CHUNK_ROWS + within[None, :]
    tl.store(solutions + pair, inverse * beta[None, :], real[:, None])
    tl.store(scores + pair, query_products, real[:, None])


@triton.jit
def _invert_unit_lower(matrix: tl.tensor) -> tl.tensor:
    """Returns the inverse of I plus the strictly lower part of a chunk's square matrix.

    Each level joins the inverses of neighbouring diagonal blocks into one of twice the size. Summing the matrix's
    powers would take as many products, but when keys are alike those powers grow until float32 cannot cancel them.
    """
    i = tl.arange(0, _CHUNK_ROWS)[:, None]
    j = tl.arange(0, _CHUNK_ROWS)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i > j) & (i ^ j == 1), matrix, 0.0)
    for level in range(1, _CHUNK_LEVELS):
        between_blocks = tl.where((i > j) & ((i ^ j) >> level == 1), matrix, 0.0)
        inverse -= tl.dot(inverse, tl.dot(between_blocks, inverse, input_precision="ieee"), input_precision="ieee")
    return inverse


@triton.jit(do_not_specialize=STEP_SIZES)
def _scan_chunks(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    solutions: tl.tensor,
    scores: tl.tensor,
    log_decays: tl.tensor,
    decayed_queries: tl.tensor,
    decayed_keys: tl.tensor,
    final_keys: tl.tensor,
    state: tl.tensor,
    row_starts: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    TILED: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """Carries some columns of one head's state through one sequence, a chunk at a time, and writes the output.

    The arguments from `solutions` to `final_keys` come from `_solve_chunks`. The module's docstring has the equations.
    """
    SLOT_SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    column = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    within = tl.arange(0, _CHUNK_ROWS)
    element = tl.arange(0, KEY_BLOCK)[:, None]
    key_start = _key_head(head, KEY_HEADS, VALUE_HEADS, TILED) * KEY_DIM
    cell = (head * KEY_DIM + element) * VALUE_DIM + column

    old_state, has_old_state = find_slot(state, read_slots + sequence, slots, SLOT_SIZE)
    memory = tl.load(old_state + cell, (element < KEY_DIM) & has_old_state, 0.0)
    first, end = row_range(row_starts, sequence, rows)
    for start in range(first, end, _CHUNK_ROWS):
        row = (start + within).to(tl.int64)
        real = row < end
        head_row = row * VALUE_HEADS + head
        pair = head_row[:, None] * _CHUNK_ROWS + within[None, :]
        last_row = tl.minimum(start + _CHUNK_ROWS, end) - 1
        values = tl.load(v + row[:, None] * v_stride + head * VALUE_DIM + column, real[:, None], 0.0)

        if LOWER_BOUND is None:
            log_decay = tl.load(log_decays + head_row, real, 0.0)[:, None]
            keys = _load_normalized(k + row * k_stride + key_start, real, KEY_DIM, KEY_BLOCK)
            recalled = tl.exp(log_decay) * tl.dot(keys, memory, input_precision="tf32")
        else:
            keys = _load_rows(decayed_keys + head_row * KEY_DIM, real, KEY_DIM, KEY_BLOCK)
            recalled = tl.dot(keys, memory, input_precision="tf32")
        corrections = tl.dot(tl.load(solutions + pair, real[:, None], 0.0), values - recalled, input_precision="tf32")

        if LOWER_BOUND is None:
            queries = _load_normalized(q + row * q_stride + key_start, real, KEY_DIM, KEY_BLOCK) * KEY_DIM**-0.5
            mixed = tl.exp(log_decay) * tl.dot(queries, memory, input_precision="tf32")
        else:
            queries = _load_rows(decayed_queries + head_row * KEY_DIM, real, KEY_DIM, KEY_BLOCK)
            mixed = tl.dot(queries, memory, input_precision="tf32")
        mixed = tl.dot(tl.load(scores + pair, real[:, None], 0.0), corrections, mixed, input_precision="tf32")
        tl.store(out + head_row[:, None] * VALUE_DIM + column, mixed, real[:, None])

        if LOWER_BOUND is None:
            last_log_decay = tl.load(log_decays + last_row * VALUE_HEADS + head)
            corrections *= tl.exp(last_log_decay - log_decay)
        else:
            last_decays = log_decays + (last_row.to(tl.int64) * VALUE_HEADS + head) * KEY_DIM
            last_log_decay = tl.load(last_decays + element, element < KEY_DIM, 0.0)
            keys = _load_rows(final_keys + head_row * KEY_DIM, real, KEY_DIM, KEY_BLOCK)
        memory = tl.dot(tl.trans(keys), corrections, memory * tl.exp(last_log_decay), input_precision="tf32")
    new_state, has_new_state = find_slot(state, write_slots + sequence, slots, SLOT_SIZE)
    tl.store(new_state + cell, memory, (element < KEY_DIM) & has_new_state)


@triton.jit
def _key_head(head: tl.tensor, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, TILED: tl.constexpr) -> tl.tensor:
    # Returns the key head that a value head reads. `DeltaWeights` describes the two orders.
    return head % KEY_HEADS if TILED else head // (VALUE_HEADS // KEY_HEADS)


@triton.jit
def _load_normalized(starts: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the unit vectors of the rows that begin at `starts`, and zeros for those that are not `real`."""
    return _l2_norm(_load_rows(starts, real, SIZE, BLOCK), 1)


@triton.jit
def _load_rows(starts: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    element = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + element, real[:, None] & (element < SIZE), 0.0)


@triton.jit
def _l2_norm(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + _NORM_EPS)


@triton.jit
def _log_decay(a: tl.tensor, decay_rate: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    # Returns decay_rate * softplus(a + dt_bias), the logarithm of what a row multiplies the state by. `decay_rate` and
    # `dt_bias` are addresses. Above 20, softplus(x) equals x in float32, and exp could overflow.
    biased = a + tl.load(dt_bias)
    softplus = tl.where(biased > 20, biased, tl.log(1 + tl.exp(biased)))
    log_decay = tl.load(decay_rate) * softplus
    return tl.where(log_decay < _LEAST_LOG_DECAY, _LEAST_LOG_DECAY, log_decay)  # Unlike a maximum, this keeps a NaN.


@triton.jit
def _bounded_log_decay(biased: tl.tensor, decay_rate: tl.tensor, LOWER_BOUND: tl.constexpr) -> tl.tensor:
    # Returns the logarithm of each channel's decay, given a + dt_bias. `decay_rate` is an address.
    return LOWER_BOUND * tl.sigmoid(-tl.load(decay_rate) * biased)


def _check_delta_shapes(
    *, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, state: Tensor
) -> None:
    rows, key_heads, key_dim = q.shape
    _, value_heads, value_dim = v.shape
    if value_heads % key_heads:
        raise ValueError("the value heads must divide evenly among the key heads")
    if key_dim % 32 or value_dim % _COLUMNS.value:
        raise ValueError("the sizes of key and value heads must be multiples of 32")
    if weights.lower_bound is not None and not LEAST_LOWER_BOUND <= weights.lower_bound < 0:
        raise ValueError(f"the decay's lower bound must be negative, and at least {LEAST_LOWER_BOUND}")
    decay_shape = (value_heads,) if weights.lower_bound is None else (value_heads, key_dim)
    check_shape("q", q, (rows, key_heads, key_dim), strided_rows=True)
    check_shape("k", k, (rows, key_heads, key_dim), strided_rows=True)
    check_shape("v", v, (rows, value_heads, value_dim), strided_rows=True)
    check_shape("a", a, (rows, *decay_shape), strided_rows=True)
    check_shape("b", b, (rows, value_heads), strided_rows=True)
    check_shape("decay rate", weights.decay_rate, (value_heads,))
    check_shape("dt bias", weights.dt_bias, decay_shape)
    check_shape("state", state, (len(state), value_heads, key_dim, value_dim))
