// Computes attention in which each row has its own list of tokens, wherever and however those are stored.
//
// It makes three passes, and divides each among the threads in its own way: the scores by tokens, the softmax by heads,
// and the output by columns. No sum is ever split, so the number of threads changes no bit. A task gathers its part of
// the tokens once, for all the heads that share them.
#pragma once

#include <algorithm>

#include "operands.hpp"

namespace rapidmoe {

// Holds the queries and the output. A KV head's keys, and its values, begin at element kv_head x dim of a token's. With
// MLA there is one KV head, and the `rope_dim` elements that follow are part of the key alone.
struct GatheredAttention {
  int64_t rows, heads, kv_heads, dim, rope_dim = 0;
  StridedRows q, q_rope = {};
  const float* sinks = nullptr;
  float scale;
  float* out;

  // `list_tokens(row, thread, tokens)` writes the tokens that a row sees, and returns their number, which is at most
  // `most_tokens`. A row that sees none gets zeros.
  template <class ListTokens>
  void run(Stream& stream, int64_t most_tokens, const ListTokens& list_tokens) const {
    const int64_t strips = divide_up(most_tokens, kStrip);
    // An odd number of strips keeps the heads' scores from all falling into the same sets of the L1 cache.
    const int64_t stride = (strips | 1) * kStrip;
    const int64_t band_rows =
        std::max<int64_t>(1, std::min(rows, stream.pool.threads() * kScoresPerThread / (heads * stride)));
    for (int64_t first = 0; first < rows; first += band_rows) {
      const Band band{
          .first_row = first,
          .rows = std::min(band_rows, rows - first),
          .stride = stride,
          .counts = stream.integers.reserve(band_rows),
          .tokens = stream.tokens.reserve(band_rows * stride),
          .scores = stream.floats.reserve(band_rows * heads * stride),
      };
      stream.pool.run(band.rows, [&](int64_t index, int thread) {
        band.counts[index] = list_tokens(first + index, thread, band.tokens + index * stride);
      });
      score(stream, band, strips);
      normalize(stream, band);
      sum_values(stream, band);
    }
  }

 private:
  static constexpr int64_t kScoresPerThread = 1 << 17;  // These stay in L2 from one pass to the next.
  static constexpr int64_t kHeadsAtOnce = 8;            // `add_strips` is slower with fewer.

  // Holds the scratch memory of the rows that go through the passes together. An `index` counts from `first_row`.
  struct Band {
    int64_t first_row, rows, stride;
    int32_t* counts;      // [rows]
    StoredToken* tokens;  // [rows, stride]
    float* scores;        // [rows, heads, stride]

    // Returns up to `most` of a row's tokens, from its `first` on.
    TokenList list(int64_t index, int first, int most) const {
      const int listed = counts[index] - first;
      return {.at = tokens + index * stride + first, .count = std::min(most, listed), .listed = listed};
    }
  };

  int64_t group_heads() const { return heads / kv_heads; }
  float* scores_of(const Band& band, int64_t index, int64_t head) const {
    return band.scores + (index * heads + head) * band.stride;
  }

  // A task takes 32 tokens of one KV head of one row.
  void score(Stream& stream, const Band& band, int64_t strips) const {
    stream.pool.run(band.rows * kv_heads * strips, [&](int64_t task, int thread) {
      const int first_token = task % strips * kStrip;
      const int64_t kv_head = task / strips % kv_heads;
      const int64_t index = task / strips / kv_heads;
      if (first_token >= band.counts[index]) return;

      const TokenList tokens = band.list(index, first_token, kStrip);
      const int64_t first_head = kv_head * group_heads();
      float* scores = scores_of(band, index, first_head) + first_token;
      for (int64_t head = 0; head < group_heads(); ++head) std::fill_n(scores + head * band.stride, kStrip, 0.0f);
      FloatStrip* keys = stream.pool.scratch<FloatStrip>(thread, kGatheredStrips);
      const auto add_part = [&](const float* queries, int64_t part_dim, int64_t first_element) {
        for (int64_t done = 0; done < part_dim; done += kGatheredStrips) {
          const int count = std::min<int64_t>(kGatheredStrips, part_dim - done);
          const StripProduct product{
              .heads = group_heads(),
              .factors = queries + first_head * part_dim + done,
              .factor_stride = part_dim,
              .sums = scores,
              .sum_stride = band.stride,
          };
          stream.kernels.gather_keys(tokens, first_element + done, count, keys);
          stream.kernels.add_strips(keys, count, product);
        }
      };
      add_part(q[band.first_row + index], dim, kv_head * dim);
      add_part(q_rope[band.first_row + index], rope_dim, dim);
    });
  }

  void normalize(Stream& stream, const Band& band) const {
    constexpr int64_t kScoreCost = 4;  // A score counts as this many elements of a simple kernel.
    for_each_row(stream, band.rows * heads, kScoreCost * band.stride, [&](int64_t task) {
      const int64_t index = task / heads;
      const int64_t head = task % heads;
      if (band.counts[index] == 0) return;
      stream.kernels.softmax(scores_of(band, index, head), band.counts[index], scale, sinks ? sinks[head] : kNoSink);
    });
  }

  // Each thread gets about two tasks. A KV head is cut by columns first, because tasks that differ only in their heads
  // gather the same values.
  void sum_values(Stream& stream, const Band& band) const {
    const int64_t strips = dim / kStrip;
    const int64_t wanted_parts = divide_up(2 * stream.pool.threads(), band.rows * kv_heads);
    const int64_t column_parts = std::min(strips, wanted_parts);
    const int64_t part_heads = kHeadsAtOnce * divide_up(group_heads(), kHeadsAtOnce * divide_up(wanted_parts, strips));
    const int64_t parts = column_parts * divide_up(group_heads(), part_heads);
    stream.pool.run(band.rows * kv_heads * parts, [&](int64_t task, int thread) {
      const int64_t column_part = task % column_parts;
      const int64_t first_member = task % parts / column_parts * part_heads;
      const int64_t kv_head = task / parts % kv_heads;
      const int64_t index = task / parts / kv_heads;
      const int64_t first_column = strips * column_part / column_parts * kStrip;
      const int64_t end_column = strips * (column_part + 1) / column_parts * kStrip;
      const int64_t first_head = kv_head * group_heads() + first_member;
      const int64_t head_count = std::min(part_heads, group_heads() - first_member);

      float* sums = out + ((band.first_row + index) * heads + first_head) * dim;
      for (int64_t head = 0; head < head_count; ++head)
        std::fill(sums + head * dim + first_column, sums + head * dim + end_column, 0.0f);
      FloatStrip* values = stream.pool.scratch<FloatStrip>(thread, kGatheredStrips);
      for (int first_token = 0; first_token < band.counts[index]; first_token += kGatheredStrips) {
        const TokenList tokens = band.list(index, first_token, kGatheredStrips);
        for (int64_t column = first_column; column < end_column; column += kStrip) {
          const StripProduct product{
              .heads = head_count,
              .factors = scores_of(band, index, first_head) + first_token,
              .factor_stride = band.stride,
              .sums = sums + column,
              .sum_stride = dim,
          };
          stream.kernels.gather_values(tokens, kv_head * dim + column, values);
          stream.kernels.add_strips(values, tokens.count, product);
        }
      }
    });
  }
};

}  // namespace rapidmoe
