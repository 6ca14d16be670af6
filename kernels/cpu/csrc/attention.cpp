// Launches RoPE, paged attention in its grouped-query (GQA) and latent (MLA) forms, and attention's output gate.
#include <algorithm>
#include <cmath>

#include "kv_cache.hpp"
#include "operands.hpp"
#include "split_attention.hpp"

namespace rapidmoe {
namespace {

constexpr int kRowsPerTask = 8;

// Rotates element i of one head with element i + pairs, and copies the elements from 2 x pairs on.
void rope_leading_halves(const float* x, const float* cos, const float* sin, int64_t pairs, int64_t dim,
                         float* __restrict out) {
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

  // Cuts the queries of one KV head, counted row by row, into groups that each lie in one sequence. The kernel reads
  // the cache once for a whole group. Writes where each group starts and where the last ends, and returns their number.
  int64_t cut_into_groups(int32_t* starts) const {
    const int64_t group_heads = heads / kv_heads;
    int64_t groups = 0;
    for (int64_t row = 0, end = 0; row < cache.rows(); row = end) {
      while (end < cache.rows() && cache.sequence(end) == cache.sequence(row)) ++end;
      for (int64_t query = row * group_heads; query < end * group_heads; query += kMaxQueries) starts[groups++] = query;
    }
    starts[groups] = cache.rows() * group_heads;
    return groups;
  }

  // Returns one KV head's queries [first, end).
  QueryGroup group(int64_t kv_head, int64_t first, int64_t end) const {
    const int64_t group_heads = heads / kv_heads;
    QueryGroup group{.cache = cache.head(first / group_heads, first_key(kv_head), first_value(kv_head), dim, dim),
                     .queries = {},
                     .count = int(end - first)};
    for (int64_t query = first; query < end; ++query) {
      const int64_t row = query / group_heads;
      const int64_t head = kv_head * group_heads + query % group_heads;
      group.queries[query - first] = {.in = q[row] + head * dim,
                                      .out = out + (row * heads + head) * dim,
                                      .length = cache.context_length(row),
                                      .sink = sinks ? sinks[head] : kNoSink};
    }
    return group;
  }

  // Appends the step's tokens to the cache, and then attends.
  void run(Stream& stream) const {
    cache.check();
    stream.pool.run(kv_heads, [&](int64_t kv_head, int) { append(kv_head); });
    int32_t* starts = stream.integers.reserve(cache.rows() * heads / kv_heads + 1);
    const int64_t groups = cut_into_groups(starts);
    SplitAttention(stream, dim, dim, cache.longest_context(), scale).run(kv_heads * groups, [&](int64_t index, float*) {
      return group(index / groups, starts[index % groups], starts[index % groups + 1]);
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

  // Returns one row's queries from `first_head` on. The two parts of each are joined in `room`.
  QueryGroup group(int64_t row, int64_t first_head, float* room) const {
    const int64_t key_dim = rank + rope_dim;
    QueryGroup group{.cache = cache.head(row, /*first_key=*/0, /*first_value=*/0, key_dim, rank),
                     .queries = {},
                     .count = int(std::min<int64_t>(kMaxQueries, heads - first_head))};
    for (int i = 0; i < group.count; ++i) {
      const int64_t head = first_head + i;
      float* joined = room + i * key_dim;
      std::copy_n(q[row] + head * rank, rank, joined);
      std::copy_n(q_rope[row] + head * rope_dim, rope_dim, joined + rank);
      group.queries[i] = {.in = joined, .out = out + (row * heads + head) * rank, .length = cache.context_length(row)};
    }
    return group;
  }

  // Appends the step's tokens to the cache, and then attends.
  void run(Stream& stream) const {
    cache.check();
    stream.pool.run(cache.rows(), [&](int64_t row, int) {
      cache.append(row, 0, StripAxis::dimensions, latent[row], rank);
      cache.append(row, rank, StripAxis::dimensions, k_rope[row], rope_dim);
    });
    const int64_t groups = (heads + kMaxQueries - 1) / kMaxQueries;
    const SplitAttention attention(stream, rank + rope_dim, rank, cache.longest_context(), scale);
    attention.run(cache.rows() * groups, [&](int64_t index, float* room) {
      return group(index / groups, index % groups * kMaxQueries, room);
    });
  }
};

// Implements `CpuDense.latent_attention` without `chosen`. `positions`, `sequences` and `tables` are those of a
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
