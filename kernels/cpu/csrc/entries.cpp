// Launches the operations on entries: pooling tokens into them, caching them, and choosing among them.
#include <algorithm>
#include <numeric>

#include "sparse_caches.hpp"
#include "token_ring.hpp"

namespace rapidmoe {
namespace {

// Holds the operands of one call of `pool`. The ring spans one or two groups, and each gives one part of its columns.
struct Pooling {
  TokenRing ring;
  int64_t rows, columns, entry_width, group_tokens;
  const float* bias;  // This is null if there are no gates.
  float* out;

  void pool_row(Stream& stream, int thread, int64_t row) const {
    float* entry = out + row * entry_width;
    const int64_t length = ring.position(row) + 1;
    if (length % group_tokens != 0) {
      std::fill_n(entry, entry_width, 0.0f);
      return;
    }
    PooledToken* tokens = stream.pool.scratch<PooledToken>(thread, ring.length());
    int count = 0;
    ring.visit_latest(row, [&](int64_t position, TokenRing::Token token) {
      const int64_t part = (position - (length - ring.length())) / group_tokens;
      const int64_t column = part * entry_width;
      tokens[count++] = {
          .values = token.first + column,
          .gates = bias ? token.second + column : nullptr,
          .bias = bias ? bias + position % group_tokens * columns + column : nullptr,
      };
    });
    stream.kernels.pool_tokens(tokens, count, entry_width, entry);
  }

  void run(Stream& stream) const {
    ring.check();
    stream.pool.run_ranges(rows, group_tokens, [&](int64_t first, int64_t end, int thread) {
      for (int64_t row = first; row < end; ++row) pool_row(stream, thread, row);
    });
    ring.save(stream);
  }
};

// Implements `DenseOps.pool`. The arrays from `positions` to `write_slots` are those of a `Batch`.
void pool_groups(Stream& stream, Array value_array, OptionalArray gate_array, OptionalArray bias, Array state,
                 Array positions, Array row_starts, Array read_slots, Array write_slots, int group_tokens, Array out) {
  const int64_t rows = value_array.shape(0), columns = value_array.shape(1), span = state.shape(1);
  require(group_tokens > 0, "a group must have at least one token");
  require(span == group_tokens || span == 2 * int64_t(group_tokens), "a pool's state must span one or two groups");
  require(gate_array.has_value() == bias.has_value(), "a pool must have both gates and a bias, or neither");
  const int64_t parts = span / group_tokens;
  require(columns % parts == 0, "a pool over two groups needs an even number of columns");
  Operands operands;
  const StridedRows values = operands.rows(value_array, "values", {rows, columns});
  const StridedRows gates = operands.optional_rows(gate_array, "gates", {rows, columns});
  const Pooling work{
      .ring = {operands, rows, columns, values, gates, state, positions, row_starts, read_slots, write_slots},
      .rows = rows,
      .columns = columns,
      .entry_width = columns / parts,
      .group_tokens = group_tokens,
      .bias = operands.optional_in<float>(bias, "bias", {group_tokens, columns}),
      .out = operands.out<float>(out, "out", {rows, columns / parts}),
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

// Implements `DenseOps.append_entries`. `positions`, `sequences` and `tables` are those of a `Batch`.
void append_entries(Stream& stream, Array x_array, Array entry_array, int group_tokens, Array positions,
                    Array sequences, Array tables) {
  const int64_t rows = x_array.shape(0), width = x_array.shape(1);
  Operands operands;
  const StridedRows x = operands.rows(x_array, "x", {rows, width});
  const EntryCache entries(operands, rows, width, entry_array, group_tokens, positions, sequences, tables);
  operands.launch(stream, [=, &stream] {
    entries.check();
    for_each_row(stream, rows, width, [&](int64_t row) { entries.append(row, x[row]); });
  });
}

// Holds the operands of one call of `select_entries`. It scores a band of rows, and then selects for each of them.
struct EntrySelection {
  static constexpr int kEntriesPerTask = 4 * kStrip;
  // A band's scores take at most 16 MB, unless one row alone has more.
  static constexpr int64_t kBandScores = 1 << 22;
  // This many rows share the work of gathering an entry, and their queries still fit in L2.
  static constexpr int kBandRows = 16;

  EntryCache entries;
  int64_t heads, width, count;
  StridedRows q, weights;  // `weights` may be null.
  int32_t* out;

  // A row with no more entries than it may choose takes them all, and needs no scores.
  int scored_entries(int64_t row) const { return entries.ended_groups(row) > count ? entries.ended_groups(row) : 0; }

  // Scores one task's entries for rows [first_row, end_row) of one sequence. `scores` is [those rows, stride].
  void score_rows(Stream& stream, int thread, int64_t first_row, int64_t end_row, int first_entry, int32_t* scores,
                  int64_t stride) const {
    int most_entries = 0;
    for (int64_t row = first_row; row < end_row; ++row) most_entries = std::max(most_entries, scored_entries(row));
    StoredToken listed[kEntriesPerTask + kStrip];  // The last strip is only prefetched.
    const int listed_count = std::min<int>(std::size(listed), most_entries - first_entry);
    for (int i = 0; i < listed_count; ++i) listed[i] = entries.entry(first_row, first_entry + i);

    FloatStrip* keys = stream.pool.scratch<FloatStrip>(thread, width + heads);
    FloatStrip* products = keys + width;
    for (int done = 0; done < std::min(listed_count, kEntriesPerTask); done += kStrip) {
      const int left = listed_count - done;
      stream.kernels.gather_keys({.at = listed + done, .count = std::min(left, kStrip), .listed = left}, 0, width,
                                 keys);
      for (int64_t row = first_row; row < end_row; ++row) {
        if (first_entry + done >= scored_entries(row)) continue;
        const StripProduct product{
            .heads = heads,
            .factors = q[row],
            .factor_stride = width,
            .sums = reinterpret_cast<float*>(products),
            .sum_stride = kStrip,
        };
        std::fill_n(product.sums, heads * kStrip, 0.0f);
        stream.kernels.add_strips(keys, width, product);
        stream.kernels.score_entries(products, weights[row], heads,
                                     scores + (row - first_row) * stride + first_entry + done);
      }
    }
  }

  // A task takes the same few entries of each of the band's sequences.
  void score_band(Stream& stream, int64_t first_row, int64_t end_row, int32_t* scores, int64_t stride) const {
    int most_entries = 0;
    for (int64_t row = first_row; row < end_row; ++row) most_entries = std::max(most_entries, scored_entries(row));
    stream.pool.run_ranges(most_entries, kEntriesPerTask, [&](int64_t first_entry, int64_t, int thread) {
      int64_t first = first_row;
      for (int64_t end = first + 1; end <= end_row; ++end) {
        if (end < end_row && entries.sequence(end) == entries.sequence(first)) continue;
        score_rows(stream, thread, first, end, first_entry, scores + (first - first_row) * stride, stride);
        first = end;
      }
    });
  }

  void select(Stream& stream, int64_t row, const int32_t* scores) const {
    int32_t* indices = out + row * count;
    const int ended = entries.ended_groups(row);
    if (ended > count) {
      stream.kernels.select_largest(scores, ended, count, indices);
      return;
    }
    std::iota(indices, indices + ended, 0);
    std::fill(indices + ended, indices + count, -1);
  }

  void run(Stream& stream) const {
    entries.check();
    const int64_t stride = (entries.most_ended_groups() / kStrip + 1) * kStrip;
    const int64_t band_rows = std::clamp<int64_t>(kBandScores / stride, 1, std::max(kBandRows, stream.pool.threads()));
    for (int64_t first = 0; first < entries.rows(); first += band_rows) {
      const int64_t rows = std::min(band_rows, entries.rows() - first);
      int32_t* scores = stream.integers.reserve(rows * stride);
      score_band(stream, first, first + rows, scores, stride);
      stream.pool.run(rows, [&](int64_t index, int) { select(stream, first + index, scores + index * stride); });
    }
  }
};

// Implements `DenseOps.select_entries`. `positions`, `sequences` and `tables` are those of a `Batch`.
void select_entries(Stream& stream, Array q, OptionalArray weights, Array entries, int group_tokens, Array positions,
                    Array sequences, Array tables, Array out) {
  const int64_t rows = q.shape(0), heads = q.shape(1), width = q.shape(2), count = out.shape(1);
  require(count > 0, "a row must choose at least one entry");
  Operands operands;
  const EntrySelection work{
      .entries = {operands, rows, width, entries, group_tokens, positions, sequences, tables},
      .heads = heads,
      .width = width,
      .count = count,
      .q = operands.rows(q, "q", {rows, heads, width}),
      .weights = operands.optional_rows(weights, "weights", {rows, heads}),
      .out = operands.out<int32_t>(out, "out", {rows, count}),
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

}  // namespace

void bind_entries(py::module_& module) {
  using namespace py::literals;
  module.def("pool", &pool_groups, "stream"_a, "values"_a, "gates"_a, "bias"_a, "state"_a, "positions"_a,
             "row_starts"_a, "read_slots"_a, "write_slots"_a, "group_tokens"_a, "out"_a);
  module.def("append_entries", &append_entries);
  module.def("select_entries", &select_entries);
}

}  // namespace rapidmoe
