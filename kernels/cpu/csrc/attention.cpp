// Launches for rotary positions and paged grouped-query attention.
#include <algorithm>
#include <bit>
#include <cmath>

#include "operands.hpp"

namespace rapidmoe {
namespace {

constexpr int kRowsPerTask = 8;

// Pairs element i of each head with element i + dim / 2.
void rope(Stream& stream, Array x_array, Array position_array, Array frequency_array, Array out_array) {
  const int64_t rows = x_array.shape(0), heads = x_array.shape(1), half = frequency_array.shape(0);
  Operands operands;
  const StridedRows x = operands.rows(x_array, "x", {rows, heads, 2 * half});
  const int32_t* positions = operands.in<int32_t>(position_array, "positions", {rows});
  const float* frequencies = operands.in<float>(frequency_array, "frequencies", {half});
  float* out = operands.out<float>(out_array, "out", {rows, heads, 2 * half});
  operands.launch(stream, [=, &stream] {
    stream.pool.run_ranges(rows, kRowsPerTask, [&](int64_t first, int64_t last, int thread) {
      float *cos = stream.pool.scratch<float>(thread, 2 * half), *sin = cos + half;
      for (int64_t row = first; row < last; ++row) {
        for (int i = 0; i < half; ++i) sincosf(float(positions[row]) * frequencies[i], sin + i, cos + i);
        for (int head = 0; head < heads; ++head) {
          const float* from = x[row] + head * 2 * half;
          float* to = out + (row * heads + head) * 2 * half;
          for (int i = 0; i < half; ++i) to[i] = from[i] * cos[i] - from[half + i] * sin[i];
          for (int i = 0; i < half; ++i) to[half + i] = from[half + i] * cos[i] + from[i] * sin[i];
        }
      }
    });
  });
}

// Rounds to the nearest bf16, ties to even.
void put(Strip& strip, int element, float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  const int shift = element / (kStrip / 2) * 16;
  uint32_t& word = strip.words[element % (kStrip / 2)];
  word = (word & ~(0xFFFFu << shift)) | rounded << shift;
}

struct Attention {
  int64_t rows, heads, kv_heads, dim, page_count, sequence_count, table_width;
  StridedRows q, k, v;
  Strip* cache;  // [page][KV head][keys, values][dim]
  const int32_t *positions, *sequences, *tables;
  float scale;
  float* out;

  const int32_t* table_of(int64_t row) const { return tables + sequences[row] * table_width; }
  int64_t page_stride() const { return kv_heads * 2 * dim; }

  // The values change between replays of a graph, so this is part of the launch.
  void check_pages() const {
    for (int64_t row = 0; row < rows; ++row) {
      if (sequences[row] < 0 || sequences[row] >= sequence_count || positions[row] < 0 ||
          positions[row] / kPageTokens >= table_width)
        throw std::out_of_range("a row lies outside the page tables");
      const bool continues = row > 0 && sequences[row] == sequences[row - 1];
      for (int page = continues ? positions[row - 1] / kPageTokens : 0; page <= positions[row] / kPageTokens; ++page)
        if (table_of(row)[page] < 0 || table_of(row)[page] >= page_count)
          throw std::out_of_range("a page table names a page that the cache does not have");
    }
  }

  void append(int64_t head) const {
    for (int64_t row = 0; row < rows; ++row) {
      const int token = positions[row] % kPageTokens;
      Strip* keys = cache + table_of(row)[positions[row] / kPageTokens] * page_stride() + head * 2 * dim;
      Strip* values = keys + dim;
      for (int d = 0; d < dim; ++d) put(keys[d], token, k[row][head * dim + d]);
      for (int d = 0; d < dim; ++d) put(values[d / kStrip * kStrip + token], d % kStrip, v[row][head * dim + d]);
    }
  }

  // Queries that share a KV head and a sequence go to the kernel together.
  void attend(Stream& stream, int thread, int64_t head, int64_t first, int64_t last) const {
    const int64_t group = heads / kv_heads;
    Query queries[kMaxQueries];
    int count = 0, longest = 0;
    for (int64_t row = first; row < last; ++row)
      for (int64_t member = 0; member < group; ++member) {
        const int64_t column = (head * group + member) * dim;
        queries[count++] = {q[row] + column, out + row * heads * dim + column, positions[row] + 1};
        longest = std::max(longest, positions[row] + 1);
        const bool ends = member + 1 == group && (row + 1 == last || sequences[row + 1] != sequences[row]);
        if (count < kMaxQueries && !ends) continue;
        const Strip* keys = cache + head * 2 * dim;
        stream.kernels.attend({keys, keys + dim, page_stride(), table_of(row), int(dim)}, queries, count, scale,
                              stream.pool.scratch<float>(thread, count * size_t(longest + kPageTokens)));
        count = longest = 0;
      }
  }

  void run(Stream& stream) const {
    check_pages();
    const int64_t bands = (rows + kRowsPerTask - 1) / kRowsPerTask;
    if (bands > 1) stream.pool.run(kv_heads, [&](int64_t head, int) { append(head); });
    stream.pool.run(kv_heads * bands, [&](int64_t task, int thread) {
      const int64_t head = task / bands, first = task % bands * kRowsPerTask;
      if (bands == 1) append(head);
      attend(stream, thread, head, first, std::min(rows, first + kRowsPerTask));
    });
  }
};

void attention(Stream& stream, Array q, Array k, Array v, Array cache, Array positions, Array sequences, Array tables,
               float scale, Array out) {
  const int64_t rows = q.shape(0), heads = q.shape(1), kv_heads = k.shape(1), dim = q.shape(2);
  require(kv_heads > 0 && heads % kv_heads == 0, "the query heads must divide evenly among the KV heads");
  require(dim % kStrip == 0, "the head size must be a multiple of 32");
  Operands operands;
  const Attention work{
      .rows = rows,
      .heads = heads,
      .kv_heads = kv_heads,
      .dim = dim,
      .page_count = cache.shape(0),
      .sequence_count = tables.shape(0),
      .table_width = tables.shape(1),
      .q = operands.rows(q, "q", {rows, heads, dim}),
      .k = operands.rows(k, "k", {rows, kv_heads, dim}),
      .v = operands.rows(v, "v", {rows, kv_heads, dim}),
      .cache = reinterpret_cast<Strip*>(
          operands.out<uint8_t>(cache, "cache", {cache.shape(0), kv_heads, 2, dim, sizeof(Strip)})),
      .positions = operands.in<int32_t>(positions, "positions", {rows}),
      .sequences = operands.in<int32_t>(sequences, "sequences", {rows}),
      .tables = operands.in<int32_t>(tables, "page tables", {tables.shape(0), tables.shape(1)}),
      .scale = scale,
      .out = operands.out<float>(out, "out", {rows, heads, dim}),
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

}  // namespace

void bind_attention(py::module_& module) {
  module.def("rope", &rope);
  module.def("attention", &attention);
}

}  // namespace rapidmoe
