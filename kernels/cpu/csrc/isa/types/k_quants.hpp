// Defines the K types and IQ4_XS. A block holds 256 weights, and a group's step is d times a small integer.
#pragma once

#include "small_blocks.hpp"

namespace rapidmoe {
namespace {

// Returns quad q of sub-block s from a plane of 2-bit fields, in which four sub-blocks share eight words.
template <class Isa>
RAPIDMOE_INLINE typename Isa::U32 two_bit_quad(Block<Isa> block, int first_word, int s, int q, int to = 0) {
  return bits_of_bytes(block.word(first_word + s / 4 * 8 + q), s % 4 * 2, 2, to);
}

// A block has 16 bytes with a 4-bit scale and minimum each, 16 words of 2-bit levels, and a word with d and dmin.
struct Q2_K {
  static constexpr QuantType kType{.id = 10, .block_weights = 256, .block_bytes = 84};
  static constexpr Levels kLevels{.top = 3, .groups = 2, .has_minimum = true};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    RAPIDMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto scale_and_minimum = block.byte(2 * s + half);
      out.steps[half] = Isa::half(block.word(20), 0) * as_float<Isa>(scale_and_minimum & 15);
      out.minimums[half] = -Isa::half(block.word(20), 1) * as_float<Isa>(scale_and_minimum >> 4);
    }
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q) out.quads[q] = two_bit_quad(block, 4, s, q);
  }
};

// A block has 8 words of the levels' third bits, 16 of their low two bits, 2 of the scales' low four bits, 1 of the
// scales' high two bits, and d.
struct Q3_K {
  static constexpr QuantType kType{.id = 11, .block_weights = 256, .block_bytes = 110};
  static constexpr Levels kLevels{.top = 7, .groups = 2, .zero = 4};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    const auto low_bits = bits_of_bytes(block.word(24 + s / 2 % 2), s / 4 * 4, 4);
    const auto four_scales = low_bits | bits_of_bytes(block.word(26), s / 2 * 2, 2, /*to=*/4);
    RAPIDMOE_UNROLL
    for (int half = 0; half < 2; ++half)
      out.steps[half] = block.d() * as_float<Isa>(bits(four_scales, s % 2 * 16 + half * 8, 8) - 32);
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q)
      out.quads[q] = two_bit_quad(block, 8, s, q) | bits_of_bytes(block.word(q), s, 1, /*to=*/2);
  }
};

// A block has a word with d and dmin, 3 words of 6-bit scales and minimums, and 32 words of nibbles.
//
// A sub-block's halves have the same step. They are two groups all the same, so that the inputs are rounded as finely
// as for the `paper` recipe's other types. With one group, a `paper` bundle's scores move by more than rounding should.
struct Q4_K {
  static constexpr QuantType kType{.id = 12, .block_weights = 256, .block_bytes = 144};
  static constexpr Levels kLevels{.top = 15, .groups = 2, .has_minimum = true};

  // Returns sub-block s's scale if `which` is 0, and its minimum if it is 1. The last four sub-blocks have their low
  // bits in word 3, and their high bits above those of the first four.
  template <class Isa>
  static RAPIDMOE_INLINE typename Isa::F32 six_bits(Block<Isa> block, int s, int which) {
    const auto first_four = block.word(1 + which);
    const auto last_four = bits_of_bytes(block.word(3), 4 * which, 4) | bits_of_bytes(first_four, 6, 2, /*to=*/4);
    return as_float<Isa>(bits(s < 4 ? first_four : last_four, s % 4 * 8, 6));
  }

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out, int first_nibble_word = 4) {
    RAPIDMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      out.steps[half] = Isa::half(block.word(0), 0) * six_bits(block, s, 0);
      out.minimums[half] = -Isa::half(block.word(0), 1) * six_bits(block, s, 1);
    }
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q)
      out.quads[q] = bits_of_bytes(block.word(first_nibble_word + s / 2 * 8 + q), s % 2 * 4, 4);
  }
};

// Q5_K is Q4_K with eight words of fifth bits before its nibbles.
struct Q5_K {
  static constexpr QuantType kType{.id = 13, .block_weights = 256, .block_bytes = 176};
  static constexpr Levels kLevels{.top = 31, .has_minimum = true};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    Q4_K::unpack(block, s, out, /*first_nibble_word=*/12);
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q) out.quads[q] |= bits_of_bytes(block.word(4 + q), s, 1, /*to=*/4);
  }
};

// A block has 32 words of the levels' low four bits, 16 of their high two bits, 16 int8 scales, and d.
struct Q6_K {
  static constexpr QuantType kType{.id = 14, .block_weights = 256, .block_bytes = 210};
  static constexpr Levels kLevels{.top = 63, .groups = 2, .zero = 32};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    RAPIDMOE_UNROLL
    for (int half = 0; half < 2; ++half)
      out.steps[half] = block.d() * as_float<Isa>((block.byte(192 + 2 * s + half) ^ 128) - 128);
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const auto low_bits = bits_of_bytes(block.word(s / 4 * 16 + s % 2 * 8 + q), s / 2 % 2 * 4, 4);
      out.quads[q] = low_bits | two_bit_quad(block, 32, s, q, /*to=*/4);
    }
  }
};

// A block has a word with d and the scales' high two bits, one with their low four bits, and 32 of IQ4_NL's codes.
struct IQ4_XS {
  static constexpr QuantType kType{.id = 23, .block_weights = 256, .block_bytes = 136};
  static constexpr Levels kLevels = IQ4_NL::kLevels;

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    const auto scale = bits(block.word(1), 4 * s, 4) | bits(block.word(0), 16 + 2 * s, 2, /*to=*/4);
    out.steps[0] = Isa::half(block.word(0), 0) * as_float<Isa>(scale - 32);
    unpack_nibbles<4>(block, 2 + 4 * s, out.quads);
    translate_codes(IQ4_NL::kLevelOfCode, out);
  }
};

}  // namespace
}  // namespace rapidmoe
