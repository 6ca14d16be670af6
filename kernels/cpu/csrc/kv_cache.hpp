// Finds and writes the tokens of a step in one layer's paged KV cache. kernels.hpp describes a page's layout.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "operands.hpp"

namespace rapidmoe {

// Says what a strip of a square runs along. Keys lie along tokens, and values and latents along dimensions.
enum class StripAxis { tokens, dimensions };

// Holds one layer's cache, and the position and page table of each row of a step.
class KvCache {
 public:
  // `width` is the number of elements in a token.
  KvCache(Operands& operands, int64_t rows, int64_t width, Array cache, Array positions, Array sequences, Array tables)
      : rows_(rows),
        page_count_(cache.shape(0)),
        square_bytes_(cache.shape(2) == sizeof(ByteSquare) ? sizeof(ByteSquare) : kStrip * sizeof(Strip)),
        page_bytes_(width / kStrip * square_bytes_),
        table_count_(tables.shape(0)),
        table_width_(tables.shape(1)),
        positions_(operands.in<int32_t>(positions, "positions", {rows})),
        sequences_(operands.in<int32_t>(sequences, "sequences", {rows})),
        squares_(operands.out<uint8_t>(cache, "cache", {page_count_, width / kStrip, square_bytes_})),
        tables_(operands.in<int32_t>(tables, "page tables", {table_count_, table_width_})) {}

  int64_t rows() const { return rows_; }
  int32_t sequence(int64_t row) const { return sequences_[row]; }
  // Returns how many tokens a row attends to, its own among them.
  int context_length(int64_t row) const { return positions_[row] + 1; }

  // Returns one head of a row's sequence. Its keys and values begin at these elements of each token.
  HeadCache head(int64_t row, int64_t first_key, int64_t first_value, int64_t key_dim, int64_t value_dim) const {
    return {
        .keys = square_in_page_0(first_key),
        .values = square_in_page_0(first_value),
        .page_bytes = page_bytes_,
        .square_bytes = square_bytes_,
        .pages = page_table(row),
        .key_dim = int(key_dim),
        .value_dim = int(value_dim),
    };
  }

  // Writes `count` elements of a row's token, beginning at element `first`.
  void append(int64_t row, int64_t first, StripAxis axis, const float* elements, int64_t count) const {
    const int token = positions_[row] % kPageTokens;
    const int64_t page = page_table(row)[positions_[row] / kPageTokens];
    for (int done = 0; done < count; done += kStrip) {
      uint8_t* square = square_in_page_0(first + done) + page * page_bytes_;
      if (square_bytes_ == sizeof(ByteSquare))
        write_int8(*reinterpret_cast<ByteSquare*>(square), axis, token, elements + done);
      else
        write_bf16(reinterpret_cast<Strip*>(square), axis, token, elements + done);
    }
  }

  // Throws unless every page that a row attends to exists. The values change between replays of a graph, so this is
  // called each time that the kernel runs.
  void check() const {
    for (int64_t row = 0; row < rows_; ++row) {
      const int last_page = positions_[row] / kPageTokens;
      if (sequences_[row] < 0 || sequences_[row] >= table_count_ || positions_[row] < 0 || last_page >= table_width_)
        throw std::out_of_range("a row lies outside the page tables");
      const bool continues_sequence = row > 0 && sequences_[row] == sequences_[row - 1];
      const int first_unchecked = continues_sequence ? positions_[row - 1] / kPageTokens : 0;
      for (int page = first_unchecked; page <= last_page; ++page)
        if (page_table(row)[page] < 0 || page_table(row)[page] >= page_count_)
          throw std::out_of_range("a page table names a page that the cache does not have");
    }
  }

 private:
  // Stores the nearest bf16, with ties to even, and returns it. It writes only two bytes, because the other half of
  // the word may belong to another thread's token.
  static float store_bf16(Strip& strip, int element, float value) {
    constexpr int kHalf = kStrip / 2;
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    char* word = reinterpret_cast<char*>(strip.words + element % kHalf);
    std::memcpy(word + element / kHalf * 2, &rounded, 2);
    return std::bit_cast<float>(rounded << 16);
  }

  // These two write 32 of a token's elements into their square.
  static void write_bf16(Strip* square, StripAxis axis, int token, const float* elements) {
    for (int dim = 0; dim < kStrip; ++dim) {
      if (axis == StripAxis::tokens)
        store_bf16(square[dim], token, elements[dim]);
      else
        store_bf16(square[token], dim, elements[dim]);
    }
  }

  // The 32 elements share one scale, which maps the largest magnitude to 127.
  static void write_int8(ByteSquare& square, StripAxis axis, int token, const float* elements) {
    float largest = 0;
    // A maximum drops a NaN, so the product with zero carries it into the scale.
    for (int dim = 0; dim < kStrip; ++dim) largest = std::max(largest, std::abs(elements[dim])) + elements[dim] * 0;
    const float scale = store_bf16(square.scales, token, largest / 127);
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    for (int dim = 0; dim < kStrip; ++dim) {
      int8_t& cell = axis == StripAxis::tokens ? square.strips[dim][token] : square.strips[token][dim];
      cell = int8_t(std::clamp(std::lrint(elements[dim] * inverse), -127l, 127l));
    }
  }

  const int32_t* page_table(int64_t row) const { return tables_ + sequences_[row] * table_width_; }
  uint8_t* square_in_page_0(int64_t element) const { return squares_ + element / kStrip * square_bytes_; }

  int64_t rows_, page_count_, square_bytes_, page_bytes_, table_count_, table_width_;
  const int32_t *positions_, *sequences_;
  uint8_t* squares_;
  const int32_t* tables_;
};

}  // namespace rapidmoe
