// Launches for rotary positions and paged attention, grouped-query and latent.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "operands.hpp"

namespace rapidmoe {
namespace {

constexpr int kRowsPerTask = 8;

// With n frequencies, this rotates element i of each head with element i + n, and copies the elements from 2 n on.
void rope(Stream& stream, Array x_array, Array position_array, Array frequency_array, float gain, Array out_array) {
  const int64_t rows = x_array.shape(0), heads = x_array.shape(1), half = frequency_array.shape(0);
  const int64_t dim = x_array.shape(2);
  require(2 * half <= dim, "a head must have two elements for each frequency");
  Operands operands;
  const StridedRows x = operands.rows(x_array, "x", {rows, heads, dim});
  const int32_t* positions = operands.in<int32_t>(position_array, "positions", {rows});
  const float* frequencies = operands.in<float>(frequency_array, "frequencies", {half});
  float* out = operands.out<float>(out_array, "out", {rows, heads, dim});
  operands.launch(stream, [=, &stream] {
    stream.pool.run_ranges(rows, kRowsPerTask, [&](int64_t first, int64_t last, int thread) {
      float *cos = stream.pool.scratch<float>(thread, 2 * half), *sin = cos + half;
      for (int64_t row = first; row < last; ++row) {
        for (int i = 0; i < half; ++i) sincosf(float(positions[row]) * frequencies[i], sin + i, cos + i);
        for (int i = 0; i < half; ++i) sin[i] *= gain, cos[i] *= gain;
        for (int head = 0; head < heads; ++head) {
          const float* from = x[row] + head * dim;
          float* to = out + (row * heads + head) * dim;
          for (int i = 0; i < half; ++i) to[i] = from[i] * cos[i] - from[half + i] * sin[i];
          for (int i = 0; i < half; ++i) to[half + i] = from[half + i] * cos[i] + from[i] * sin[i];
          std::copy(from + 2 * half, from + dim, to + 2 * half);
        }
      }
    });
  });
}

// Rounds to the nearest bf16, ties to even, and returns that. The word's other half may be another thread's token.
float put(Strip& strip, int element, float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  std::memcpy(reinterpret_cast<char*>(strip.words + element % (kStrip / 2)) + element / (kStrip / 2) * 2, &rounded, 2);
  return std::bit_cast<float>(rounded << 16);
}

// Writes 32 of a token's elements into their square.
void put(Strip* square, bool keys, int token, const float* from) {
  for (int d = 0; d < kStrip; ++d) put(square[keys ? d : token], keys ? token : d, from[d]);
}

void put(ByteSquare& square, bool keys, int token, const float* from) {
  float largest = 0;
  for (int d = 0; d < kStrip; ++d) largest = std::max(largest, std::abs(from[d])) + from[d] * 0;  // a NaN stays
  const float scale = put(square.scales, token, largest / 127), inverse = scale > 1e-30f ? 1 / scale : 0;
  for (int d = 0; d < kStrip; ++d)
    square.strips[keys ? d : token][keys ? token : d] = int8_t(std::clamp(std::lrint(from[d] * inverse), -127l, 127l));
}

// One layer's cache, and where each row of a step lies in it.
class Pages {
 public:
  Pages(Operands& operands, int64_t rows, int64_t width, Array cache, Array positions, Array sequences, Array tables)
      : rows(rows),
        positions(operands.in<int32_t>(positions, "positions", {rows})),
        sequences(operands.in<int32_t>(sequences, "sequences", {rows})),
        count_(cache.shape(0)),
        square_bytes_(cache.shape(2) == sizeof(ByteSquare) ? sizeof(ByteSquare) : kStrip * sizeof(Strip)),
        page_bytes_(width / kStrip * square_bytes_),
        table_count_(tables.shape(0)),
        table_width_(tables.shape(1)),
        squares_(operands.out<uint8_t>(cache, "cache", {count_, width / kStrip, square_bytes_})),
        tables_(operands.in<int32_t>(tables, "page tables", {table_count_, table_width_})) {}

  // What a row sees of the keys and values that start at these of a token's elements.
  HeadCache head(int64_t row, int64_t keys, int64_t values, int64_t key_dim, int64_t value_dim) const {
    return {square(keys), square(values), page_bytes_, square_bytes_, table_of(row), int(key_dim), int(value_dim)};
  }

  // Writes a row's `dim` elements, from its token's element `first` on.
  void append(int64_t row, int64_t first, bool keys, const float* from, int64_t dim) const {
    const int token = positions[row] % kPageTokens;
    for (int d = 0; d < dim; d += kStrip) {
      uint8_t* at = square(first + d) + table_of(row)[positions[row] / kPageTokens] * page_bytes_;
      if (square_bytes_ == sizeof(ByteSquare))
        put(*reinterpret_cast<ByteSquare*>(at), keys, token, from + d);
      else
        put(reinterpret_cast<Strip*>(at), keys, token, from + d);
    }
  }

  // The values change between replays of a graph, so this is part of the launch.
  void check() const {
    for (int64_t row = 0; row < rows; ++row) {
      if (sequences[row] < 0 || sequences[row] >= table_count_ || positions[row] < 0 ||
          positions[row] / kPageTokens >= table_width_)
        throw std::out_of_range("a row lies outside the page tables");
      const bool continues = row > 0 && sequences[row] == sequences[row - 1];
      for (int page = continues ? positions[row - 1] / kPageTokens : 0; page <= positions[row] / kPageTokens; ++page)
        if (table_of(row)[page] < 0 || table_of(row)[page] >= count_)
          throw std::out_of_range("a page table names a page that the cache does not have");
    }
  }

  int64_t rows;
  const int32_t *positions, *sequences;

 private:
  const int32_t* table_of(int64_t row) const { return tables_ + sequences[row] * table_width_; }
  uint8_t* square(int64_t element) const { return squares_ + element / kStrip * square_bytes_; }

  int64_t count_, square_bytes_, page_bytes_, table_count_, table_width_;
  uint8_t* squares_;
  const int32_t* tables_;
};

// A page is [KV head][keys, values][dim].
struct Attention {
  Pages pages;
  int64_t heads, kv_heads, dim;
  StridedRows q, k, v;
  float scale;
  float* out;

  void append(int64_t head) const {
    for (int64_t row = 0; row < pages.rows; ++row) {
      pages.append(row, head * 2 * dim, true, k[row] + head * dim, dim);
      pages.append(row, (head * 2 + 1) * dim, false, v[row] + head * dim, dim);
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
        queries[count++] = {q[row] + column, out + row * heads * dim + column, pages.positions[row] + 1};
        longest = std::max(longest, pages.positions[row] + 1);
        const bool ends = member + 1 == group && (row + 1 == last || pages.sequences[row + 1] != pages.sequences[row]);
        if (count < kMaxQueries && !ends) continue;
        stream.kernels.attend(pages.head(row, head * 2 * dim, (head * 2 + 1) * dim, dim, dim), queries, count, scale,
                              stream.pool.scratch<float>(thread, attend_scratch(count, longest, dim)));
        count = longest = 0;
      }
  }

  void run(Stream& stream) const {
    pages.check();
    const int64_t bands = (pages.rows + kRowsPerTask - 1) / kRowsPerTask;
    if (bands > 1) stream.pool.run(kv_heads, [&](int64_t head, int) { append(head); });
    stream.pool.run(kv_heads * bands, [&](int64_t task, int thread) {
      const int64_t head = task / bands, first = task % bands * kRowsPerTask;
      if (bands == 1) append(head);
      attend(stream, thread, head, first, std::min(pages.rows, first + kRowsPerTask));
    });
  }
};

void attention(Stream& stream, Array q, Array k, Array v, Array cache, Array positions, Array sequences, Array tables,
               float scale, Array out) {
  const int64_t rows = q.shape(0), heads = q.shape(1), kv_heads = k.shape(1), dim = q.shape(2);
  require(kv_heads > 0 && heads % kv_heads == 0, "the query heads must divide evenly among the KV heads");
  require(dim > 0 && dim % kStrip == 0, "the head size must be a multiple of 32");
  Operands operands;
  const Attention work{
      .pages = {operands, rows, kv_heads * 2 * dim, cache, positions, sequences, tables},
      .heads = heads,
      .kv_heads = kv_heads,
      .dim = dim,
      .q = operands.rows(q, "q", {rows, heads, dim}),
      .k = operands.rows(k, "k", {rows, kv_heads, dim}),
      .v = operands.rows(v, "v", {rows, kv_heads, dim}),
      .scale = scale,
      .out = operands.out<float>(out, "out", {rows, heads, dim}),
  };
  operands.launch(stream, [work, &stream] { work.run(stream); });
}

// A token is its latent vector, then its rotary key. Every head reads the same pages.
void latent_attention(Stream& stream, Array q_array, Array q_rope_array, Array latent_array, Array k_rope_array,
                      Array cache, Array positions, Array sequences, Array tables, float scale, Array out_array) {
  const int64_t rows = q_array.shape(0), heads = q_array.shape(1), rank = q_array.shape(2);
  const int64_t turned = q_rope_array.shape(2), dim = rank + turned;
  require(rank % kStrip == 0 && turned % kStrip == 0, "the latent and rotary sizes must be multiples of 32");
  Operands operands;
  const Pages pages(operands, rows, dim, cache, positions, sequences, tables);
  const StridedRows q = operands.rows(q_array, "q", {rows, heads, rank});
  const StridedRows q_rope = operands.rows(q_rope_array, "rotary q", {rows, heads, turned});
  const StridedRows latent = operands.rows(latent_array, "latent", {rows, rank});
  const StridedRows k_rope = operands.rows(k_rope_array, "rotary k", {rows, turned});
  float* out = operands.out<float>(out_array, "out", {rows, heads, rank});
  operands.launch(stream, [=, &stream] {
    pages.check();
    stream.pool.run(rows, [&](int64_t row, int) {
      pages.append(row, 0, false, latent[row], rank);
      pages.append(row, rank, false, k_rope[row], turned);
    });
    const int64_t groups = (heads + kMaxQueries - 1) / kMaxQueries;
    stream.pool.run(rows * groups, [&](int64_t task, int thread) {
      const int64_t row = task / groups, first = task % groups * kMaxQueries;
      const int count = std::min<int64_t>(kMaxQueries, heads - first), length = pages.positions[row] + 1;
      float* scratch = stream.pool.scratch<float>(thread, count * dim + attend_scratch(count, length, dim));
      Query queries[kMaxQueries];
      for (int64_t head = first; head < first + count; ++head) {
        queries[head - first] = {scratch, out + (row * heads + head) * rank, length};
        scratch = std::copy_n(q[row] + head * rank, rank, scratch);
        scratch = std::copy_n(q_rope[row] + head * turned, turned, scratch);
      }
      stream.kernels.attend(pages.head(row, 0, 0, dim, rank), queries, count, scale, scratch);
    });
  });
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
