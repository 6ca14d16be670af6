// Finds and writes the tokens of a step in one layer's paged KV cache. kernels.hpp describes a page's layout.
#pragma once

#include <cstring>

#include "kv_rounding.hpp"
#include "page_tables.hpp"

namespace rapidmoe {

// Says what a strip of a square runs along. Keys lie along tokens, and values and latents along dimensions.
enum class StripAxis { tokens, dimensions };

// Holds one layer's cache, and the position and page table of each row of a step.
class KvCache : public PageTables {
 public:
  // `width` is the number of elements in a token.
  KvCache(Operands& operands, int64_t rows, int64_t width, Array cache, Array positions, Array sequences, Array tables)
      : PageTables(operands, rows, cache.shape(0), positions, sequences, tables),
        square_bytes_(cache.shape(2) == sizeof(ByteSquare) ? sizeof(ByteSquare) : kStrip * sizeof(Strip)),
        page_bytes_(width / kStrip * square_bytes_),
        squares_(operands.out<uint8_t>(cache, "cache", {cache.shape(0), width / kStrip, square_bytes_})) {}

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
    const int token = position(row) % kPageTokens;
    const int64_t page = page_table(row)[position(row) / kPageTokens];
    for (int done = 0; done < count; done += kStrip) {
      uint8_t* square = square_in_page_0(first + done) + page * page_bytes_;
      if (square_bytes_ == sizeof(ByteSquare))
        write_int8(*reinterpret_cast<ByteSquare*>(square), axis, token, elements + done);
      else
        write_bf16(reinterpret_cast<Strip*>(square), axis, token, elements + done);
    }
  }

 private:
  // It writes only two bytes, because the other half of the word may belong to another thread's token.
  static void store_bf16(Strip& strip, int element, uint16_t value) {
    constexpr int kHalf = kStrip / 2;
    char* word = reinterpret_cast<char*>(strip.words + element % kHalf);
    std::memcpy(word + element / kHalf * sizeof value, &value, sizeof value);
  }

  // These two write 32 of a token's elements into their square.
  static void write_bf16(Strip* square, StripAxis axis, int token, const float* elements) {
    for (int dim = 0; dim < kStrip; ++dim) {
      if (axis == StripAxis::tokens)
        store_bf16(square[dim], token, to_bf16(elements[dim]));
      else
        store_bf16(square[token], dim, to_bf16(elements[dim]));
    }
  }

  static void write_int8(ByteSquare& square, StripAxis axis, int token, const float* elements) {
    const ByteBlock block = to_byte_block(elements);
    store_bf16(square.scales, token, block.scale);
    for (int dim = 0; dim < kStrip; ++dim) {
      int8_t& cell = axis == StripAxis::tokens ? square.strips[dim][token] : square.strips[token][dim];
      cell = block.values[dim];
    }
  }

  uint8_t* square_in_page_0(int64_t element) const { return squares_ + element / kStrip * square_bytes_; }

  int64_t square_bytes_, page_bytes_;
  uint8_t* squares_;
};

}  // namespace rapidmoe
