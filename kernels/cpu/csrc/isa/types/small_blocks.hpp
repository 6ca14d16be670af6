// Defines the types whose blocks hold 32 or 64 weights.
#pragma once

#include "block.hpp"

namespace rapidmoe {
namespace {

// Unpacks `Words` words whose low nibbles are the first half of the levels, and whose high nibbles are the second.
template <int Words, class Isa>
RAPIDMOE_INLINE void unpack_nibbles(Block<Isa> block, int first_word, typename Isa::U32* quads) {
  RAPIDMOE_UNROLL
  for (int q = 0; q < 2 * Words; ++q) quads[q] = bits_of_bytes(block.word(first_word + q % Words), q / Words * 4, 4);
}

// Gives level i a fifth bit, which is bit i of `fifth_bits`.
template <class Isa>
RAPIDMOE_INLINE void add_fifth_bits(typename Isa::U32 fifth_bits, SubBlock<Isa>& out) {
  // The product has a copy of the four bits every 7 places, and so has bit i at bit 4 of byte i.
  RAPIDMOE_UNROLL
  for (int q = 0; q < kQuads; ++q) out.quads[q] |= (bits(fifth_bits, 4 * q, 4) * 0x02040810) & 0x10101010;
}

// Replaces each 4-bit code by its level.
template <class Isa>
RAPIDMOE_INLINE void translate_codes(const uint8_t (&levels)[16], SubBlock<Isa>& out) {
  RAPIDMOE_UNROLL
  for (int q = 0; q < kQuads; ++q) out.quads[q] = translate<Isa>(levels, out.quads[q]);
}

// A block has d, and 64 levels of two bits, lowest first.
struct Q2_0 {
  static constexpr QuantType kType{.id = 42, .block_weights = 64, .block_bytes = 18};
  static constexpr Levels kLevels{.top = 3, .zero = 1};

  // Exchanges the bits under `mask` with those that lie `distance` above them.
  template <class U32>
  static RAPIDMOE_INLINE U32 exchange(U32 word, uint32_t mask, int distance) {
    const U32 differences = (word ^ word >> distance) & mask;
    return word ^ differences ^ differences << distance;
  }

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    out.steps[0] = block.d();
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      // A word is four bytes of four levels. Transposing it puts the levels of one byte into four.
      const auto transposed = exchange(exchange(block.word(2 * s + q / 4), 0x00CC00CC, 6), 0x0000F0F0, 12);
      out.quads[q] = bits_of_bytes(transposed, q % 4 * 2, 2);
    }
  }
};

// A block has d, and four words of nibbles.
struct Q4_0 {
  static constexpr QuantType kType{.id = 2, .block_weights = 32, .block_bytes = 18};
  static constexpr Levels kLevels{.top = 15, .zero = 8};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int, SubBlock<Isa>& out) {
    out.steps[0] = block.d();
    unpack_nibbles<4>(block, 0, out.quads);
  }
};

// A block has a word with d and the minimum, and four words of nibbles.
struct Q4_1 {
  static constexpr QuantType kType{.id = 3, .block_weights = 32, .block_bytes = 20};
  static constexpr Levels kLevels{.top = 15, .has_minimum = true};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int, SubBlock<Isa>& out) {
    out.steps[0] = Isa::half(block.word(0), 0);
    out.minimums[0] = Isa::half(block.word(0), 1);
    unpack_nibbles<4>(block, 1, out.quads);
  }
};

// Q5_0 is Q4_0 with a word of fifth bits before its nibbles.
struct Q5_0 {
  static constexpr QuantType kType{.id = 6, .block_weights = 32, .block_bytes = 22};
  static constexpr Levels kLevels{.top = 31, .zero = 16};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int, SubBlock<Isa>& out) {
    out.steps[0] = block.d();
    unpack_nibbles<4>(block, 1, out.quads);
    add_fifth_bits(block.word(0), out);
  }
};

// Q5_1 is Q4_1 with a word of fifth bits before its nibbles.
struct Q5_1 {
  static constexpr QuantType kType{.id = 7, .block_weights = 32, .block_bytes = 24};
  static constexpr Levels kLevels{.top = 31, .has_minimum = true};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int, SubBlock<Isa>& out) {
    out.steps[0] = Isa::half(block.word(0), 0);
    out.minimums[0] = Isa::half(block.word(0), 1);
    unpack_nibbles<4>(block, 2, out.quads);
    add_fifth_bits(block.word(1), out);
  }
};

// A block has d, and 32 int8 values. Flipping the top bit of one adds 128 to it.
struct Q8_0 {
  static constexpr QuantType kType{.id = 8, .block_weights = 32, .block_bytes = 34};
  static constexpr Levels kLevels{.top = 255, .zero = 128};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int, SubBlock<Isa>& out) {
    out.steps[0] = block.d();
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q) out.quads[q] = block.word(q) ^ 0x80808080;
  }
};

// IQ4_NL is Q4_0 with unevenly spaced levels.
struct IQ4_NL {
  static constexpr QuantType kType{.id = 20, .block_weights = 32, .block_bytes = 18};
  static constexpr Levels kLevels{.top = 241, .zero = 128, .limits_pairs = true};
  static constexpr uint8_t kLevelOfCode[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int, SubBlock<Isa>& out) {
    out.steps[0] = block.d();
    unpack_nibbles<4>(block, 0, out.quads);
    translate_codes(kLevelOfCode, out);
  }
};

// A block has a byte e, and four words of E2M1 floats. Those count halves here, so the step is 2^(e - 128).
struct MXFP4 {
  static constexpr QuantType kType{.id = 39, .block_weights = 32, .block_bytes = 17};
  static constexpr Levels kLevels{.top = 24, .zero = 12};
  static constexpr uint8_t kLevelOfCode[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int, SubBlock<Isa>& out) {
    const typename Isa::I32 e = Isa::bytes(block.scales);
    // The second term is the larger only if e is 0 or 1, for which the step is subnormal.
    out.steps[0] = typename Isa::F32(larger((e - 1) << 23, (e + 1) << 21));
    unpack_nibbles<4>(block, 0, out.quads);
    translate_codes(kLevelOfCode, out);
  }
};

// A block has a word of four unsigned E4M3 scales, and then two words of E2M1 floats for each.
struct NVFP4 {
  static constexpr QuantType kType{.id = 40, .block_weights = 64, .block_bytes = 36, .has_row_scales = true};
  static constexpr Levels kLevels{.top = 24, .groups = 2, .zero = 12};

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    RAPIDMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int group = 2 * s + half;
      // ggml ignores the scale's top bit, and takes 0x7F, which is NaN, for 0.
      const auto scale = block.byte(group);
      const auto finite = scale & typename Isa::U32(scale != 0x7F) & 0x7F;
      // As an fp16 value the scale is 256 times too small, and the levels count halves.
      out.steps[half] = Isa::half(finite << 7, 0) * 128;
      unpack_nibbles<2>(block, 1 + 2 * group, out.quads + 4 * half);
    }
    translate_codes(MXFP4::kLevelOfCode, out);
  }
};

}  // namespace
}  // namespace rapidmoe
