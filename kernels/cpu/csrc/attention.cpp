// Launches RoPE, paged attention in its grouped-query (GQA) and latent (MLA) forms, and attention's output gate.
#include <algorithm>
#include <cmath>

#include "kv_cache.hpp"
#include "operands.hpp"

namespace rapidmoe {
namespace {

constexpr int kRowsPerTask = 8;

// Rotates element i of one head with element i + pairs, and copies the elements from 2 x pairs on.
void rope_leading_halves(const float* x, const float* cos, const float* sin, int64_t pairs, int64_t dim, float* out) {
  for (int i = 0; i < pairs; ++i) out[i] = x[i] * cos[i] - x[pairs + i] * sin[i];
  for (int i = 0; i < pairs; ++i) out[pairs + i] = x[pairs + i] * cos[i] + x[i] * sin[i];
  std::copy(x + 2 * pairs, x + dim, out + 2 * pairs);
}

// Rotates each of the last 2 x pairs elements of one head with its neighbour, and copies the elements before them.
void rope_trailing_neighbours(const float* x, const float* cos, const float* sin, int64_t pairs, int64_t dim,
                              float* out) {
  const int64_t unrotated = dim - 2 * pairs;
  std::copy_n(x, unrotated, out);
  for (int i = 0; i < pairs; ++i) {
    const int64_t first = unrotated + 2 * i;
    out[first] = x[first] * cos[i] - x[first + 1] * sin[i];
    out[first + 1] = x[first + 1] * cos[i] + x[first] * sin[i];
  }
}

// Applies RoPE to x [rows, heads, dim]. `gain` multiplies the rotated elements. `trailing_neighbours` and `lag` are
// those of a `RopeStyle`.
void rope(Stream& stream, Array x_array, Array position_array, Array frequency_array, float gain,
          bool trailing_neighbours, int64_t lag, Array out_array) {
  const int64_t rows = x_array.shape(0), heads = x_array.shape(1), dim = x_array.shape(2);
  const int64_t pairs = frequency_array.shape(0);
  require(2 * pairs <= dim, "a head must have two elements for each frequency");
  Operands operands;
  const StridedRows x = operands.rows(x_array, "x", {rows, heads, dim});
  const int32_t* positions = operands.in<int32_t>(position_array, "positions", {rows});
  const float* frequencies = operands.in<float>(frequency_array, "frequencies", {pairs});
  float* out = operands.out<float>(out_array, "out", {rows, heads, dim});
  const auto rope_head = trailing_neighbours ? rope_trailing_neighbours : rope_leading_halves;
  operands.launch(stream, [=, &stream] {
    stream.pool.run_ranges(rows, kRowsPerTask, [&](int64_t first, int64_t end, int thread) {
      float* cos = stream.pool.scratch<float>(thread, 2 * pairs);
      float* sin = cos + pairs;
      for (int64_t row = first; row < end; ++row) {
        for (int i = 0; i < pairs; ++i) sincosf(float(positions[row] - lag) * frequencies[i], sin + i, cos + i);
        for (int i = 0; i < pairs; ++i) {
          sin[i] *= gain;
          cos[i] *= gain;
        }
        for (int head = 0; head < heads; ++head)
          rope_head(x[row] + head * dim, cos, sin, pairs, dim, out + (row * heads + head) * dim);
      }
    });
  });
}

// Holds the operands of one call of GQA. In the cache, a token holds each KV head's key and then that head's value.
struct GroupedQueryAttention {
  KvCache cache;
  int64_t heads, kv_heads, dim;
  StridedRows q, k, v;
  const float* sinks;  // This may be null.
  float scale;
  float* out;

  // These return the element of a cached token at which a head's key or value begins.
  int64_t first_key(int64_t kv_head) const { return kv_head * 2 * dim; }
  int64_t first_value(int64_t kv_head) const { return first_key(kv_head) + dim; }

  // Writes one KV head's keys and values of all the step's rows to the cache.
  void append(int64_t kv_head) const {
    for (int64_t row = 0; row < cache.rows(); ++row) {
      cache.append(row, first_key(kv_head), StripAxis::tokens, k[row] + kv_head * dim, dim);
      cache.append(row, first_value(kv_head), StripAxis::dimensions, v[row] + kv_head * dim, dim);
    }
  }

  // Attends from rows [first, end). Queries that share a KV head and a sequence go to the kernel together, so that it
  // reads the cache once for all of them.
  void attend(Stream& stream, int thread, int64_t kv_head, int64_t first, int64_t end) const {
    const int64_t group_heads = heads / kv_heads;
    Query queries[kMaxQueries];
    int count = 0;
    int longest = 0;
    for (int64_t row = first; row < end; ++row) {
      const int length = cache.context_length(row);
      const bool is_last_row = row + 1 == end || cache.sequence(row + 1) != cache.sequence(row);
      for (int64_t member = 0; member < group_heads; ++member) {
        const int64_t query_head = kv_head * group_heads + member;
        queries[count++] = {
            .in = q[row] + query_head * dim,
            .out = out + (row * heads + query_head) * dim,
            .length = length,
            .sink = sinks ? sinks[query_head] : kNoSink,
        };
        longest = std::max(longest, length);
        const bool is_last_query = is_last_row && member + 1 == group_heads;
        if (count < kMaxQueries && !is_last_query) continue;

        const HeadCache head = cache.head(row, first_key(kv_head), first_value(kv_head), dim, dim);
        float* scratch = stream.pool.scratch<float>(thread, attend_scratch(count, longest, dim));
        stream.kernels.attend(head, queries, count, scale, scratch);
        count = 0;
        longest = 0;
      }
    }
  }

  // Appends the step's tokens to the cache, and then attends. A task takes one KV head and one band of a few rows.
  void run(Stream& stream) const {
    cache.check();
    // A band of rows reads what earlier bands append. With one band, a task can append for itself and save a barrier.
    const int64_t bands = (cache.rows() + kRowsPerTask - 1) / kRowsPerTask;
    if (bands > 1) stream.pool.run(kv_heads, [&](int64_t kv_head, int) { append(kv_head); });
    stream.pool.run(kv_heads * bands, [&](int64_t task, int thread) {
      const int64_t kv_head = task / bands;
      const int64_t first = task % bands * kRowsPerTask;
      if (bands == 1) append(kv_head);
      attend(stream, thread, kv_head, first, std::min(cache.rows(), first + kRowsPerTask));
    });
  }
};

// Implements `DenseOps.attention` without `chosen`. `positions`, `sequences` and `tables` are those of a `Batch`.
void attention(Stream& stream, Array q, Array k, Array v, Array cache, Array positions, Array sequences, Array tables,
               float scale, OptionalArray sinks, Array out) {
  const int64_t rows = q.shape(0), heads = q.shape(1), dim = q.shape(2);
  const int64_t kv_heads = k.shape(1);
  require(kv_heads > 0 && heads % kv_heads == 0, "the query heads must divide evenly among the KV heads");
  require(dim > 0 && dim % kStrip == 0, "the head size must be a multiple of 32");
  Operands operands;
  const GroupedQueryAttention work{
      .cache = {operands, rows, kv_heads * 2 * dim, cache, positions, sequences, tables},
      .heads = heads,
      .kv_heads = kv_heads,
      .dim = dim,
      .q = operands.rows(q, "q", {rows, heads, dim}),
      .k = operands.rows(k, "k", {rows, kv_heads, dim}),
      .v = operands.rows(v, "v", {rows, kv_heads, dim}),
      .sinks = operands.optional_in<float>(sinks, "sinks", {heads}),
      .scale = scale,
      .out = operands.out<float>(out, "out", {rows, heads, dim}),
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

// Holds the operands of one call of MLA. In the cache, a token holds its latent vector and then its RoPE key. Every
// head reads the same pages. Without RoPE, `rope_dim` is 0.
struct LatentAttention {
  KvCache cache;
  int64_t heads, rank, rope_dim;
  StridedRows q, q_rope, latent, k_rope;
  float scale;
  float* out;

  // Attends from one row's heads, beginning at `first_head`. The two parts of each query are joined in scratch memory.
  void attend(Stream& stream, int thread, int64_t row, int64_t first_head) const {
    const int64_t key_dim = rank + rope_dim;
    const int count = std::min<int64_t>(kMaxQueries, heads - first_head);
    const int length = cache.context_length(row);
    float* scratch = stream.pool.scratch<float>(thread, count * key_dim + attend_scratch(count, length, key_dim));
    Query queries[kMaxQueries];
    for (int i = 0; i < count; ++i) {
      const int64_t head = first_head + i;
      float* joined = scratch + i * key_dim;
      std::copy_n(q[row] + head * rank, rank, joined);
      std::copy_n(q_rope[row] + head * rope_dim, rope_dim, joined + rank);
      queries[i] = {.in = joined, .out = out + (row * heads + head) * rank, .length = length};
    }
    const HeadCache head = cache.head(row, /*first_key=*/0, /*first_value=*/0, key_dim, rank);
    stream.kernels.attend(head, queries, count, scale, scratch + count * key_dim);
  }

  // Appends the step's tokens to the cache, and then attends. A task takes one row and up to kMaxQueries heads.
  void run(Stream& stream) const {
    cache.check();
    stream.pool.run(cache.rows(), [&](int64_t row, int) {
      cache.append(row, 0, StripAxis::dimensions, latent[row], rank);
      cache.append(row, rank, StripAxis::dimensions, k_rope[row], rope_dim);
    });
    const int64_t groups = (heads + kMaxQueries - 1) / kMaxQueries;
    stream.pool.run(cache.rows() * groups, [&](int64_t task, int thread) {
      attend(stream, thread, task / groups, task % groups * kMaxQueries);
    });
  }
};

// Implements `DenseOps.latent_attention` without `chosen`. `positions`, `sequences` and `tables` are those of a
// `Batch`.
void latent_attention(Stream& stream, Array q, OptionalArray q_rope, Array latent, OptionalArray k_rope, Array cache,
                      Array positions, Array sequences, Array tables, float scale, Array out) {
  const int64_t rows = q.shape(0), heads = q.shape(1), rank = q.shape(2);
  require(q_rope.has_value() == k_rope.has_value(), "the query and the key must both have a rotary part, or neither");
  const int64_t rope_dim = q_rope ? q_rope->shape(2) : 0;
  require(rank % kStrip == 0 && rope_dim % kStrip == 0, "the latent and rotary sizes must be multiples of 32");
  Operands operands;
  const LatentAttention work{
      .cache = {operands, rows, rank + rope_dim, cache, positions, sequences, tables},
      .heads = heads,
      .rank = rank,
      .rope_dim = rope_dim,
      .q = operands.rows(q, "q", {rows, heads, rank}),
      .q_rope = operands.optional_rows(q_rope, "rotary q", {rows, heads, rope_dim}),
      .latent = operands.rows(latent, "latent", {rows, rank}),
      .k_rope = operands.optional_rows(k_rope, "rotary k", {rows, rope_dim}),
      .scale = scale,
      .out = operands.out<float>(out, "out", {rows, heads, rank}),
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

// Multiplies attention's output by the sigmoid of its gate.
void sigmoid_gate(Stream& stream, Array y_array, Array gate_array, Array out_array) {
  const int64_t rows = y_array.shape(0), width = y_array.shape(1);
  Operands operands;
  const StridedRows y = operands.rows(y_array, "y", {rows, width});
  const StridedRows gate = operands.rows(gate_array, "gate", {rows, width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    stream.pool.run(
        rows, [&](int64_t row, int) { stream.kernels.sigmoid_gate(y[row], gate[row], width, out + row * width); });
  });
}

}  // namespace

void bind_attention(py::module_& module) {
  module.def("rope", &rope);
  module.def("sigmoid_gate", &sigmoid_gate);
  module.def("attention", &attention);
  module.def("latent_attention", &latent_attention);
}

}  // namespace rapidmoe
