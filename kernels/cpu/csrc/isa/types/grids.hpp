// Defines the types whose codes choose points of a grid. A block holds 256 weights. A sub-block has four *octets* of
// eight weights, each of which is one point, or two in the IQ3 types.
#pragma once

#include "block.hpp"

namespace rapidmoe {
namespace {

constexpr int kOctets = kSubBlock / 8;

// Returns 2 x scale + 1, by which all of these types multiply d.
template <class Isa>
RAPIDMOE_INLINE typename Isa::F32 odd(typename Isa::U32 scale) {
  return as_float<Isa>(scale * 2 + 1);
}

// Unpacks an octet of an IQ1 type. A weight is scale x (digit - 1 + 1/8), or with - 1/8 if the `minus` bit is set.
// That is scale/4 x (level - 4.5), where the level is 4 x digit + 1 - minus.
template <class Isa>
RAPIDMOE_INLINE void unpack_ternary(typename Isa::U32 point, typename Isa::U32 minus, int octet, SubBlock<Isa>& out) {
  const auto eight_levels = point << 2 | ((minus - 1) & 0x11111111);
  out.quads[2 * octet] = bits_of_bytes(eight_levels, 0, 4);
  out.quads[2 * octet + 1] = bits_of_bytes(eight_levels, 4, 4);
}

// A block has d, 8 words of indices' low bytes, and 16 bits for each sub-block: three high bits of each index, a 3-bit
// scale and the minus bit.
struct IQ1_S {
  static constexpr QuantType kType{.id = 19, .block_weights = 256, .block_bytes = 50, .table_words = 2048};
  static constexpr Levels kLevels{.top = 9, .zero = 4.5};
  static constexpr int kPoints = 32;

  template <class Isa>
  static RAPIDMOE_INLINE auto index(Block<Isa> block, int n) {
    return block.byte(n) | bits(block.word(8 + n / 8), n / 4 % 2 * 16 + n % 4 * 3, 3, /*to=*/8);
  }

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    const auto fields = block.word(8 + s / 2) >> (s % 2 * 16);
    out.steps[0] = block.d() * 0.25f * odd<Isa>(bits(fields, 12, 3));
    RAPIDMOE_UNROLL
    for (int octet = 0; octet < kOctets; ++octet)
      unpack_ternary(block.point(kOctets * s + octet), bits(fields, 15, 1), octet, out);
  }
};

// A block has 8 words of indices' low bytes, and 4 with a nibble for each octet: three high bits and the minus bit.
// Four 16-bit fields follow, each with four 3-bit scales and a nibble of d.
struct IQ1_M {
  static constexpr QuantType kType{.id = 29, .block_weights = 256, .block_bytes = 56, .table_words = 2048};
  static constexpr Levels kLevels{.top = 9, .groups = 2, .zero = 4.5};
  static constexpr int kPoints = 32;

  template <class Isa>
  static RAPIDMOE_INLINE auto index(Block<Isa> block, int n) {
    return block.byte(n) | bits(block.word(8 + n / 8), n % 8 * 4, 3, /*to=*/8);
  }

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    const auto nibbles_of_d = (block.word(12) >> 12 & 0x000F000F) | (block.word(13) >> 4 & 0x0F000F00);
    const auto d = Isa::half(nibbles_of_d | nibbles_of_d >> 12, 0);
    const auto scales = block.word(12 + s / 4) >> (s / 2 % 2 * 16 + s % 2 * 6);
    RAPIDMOE_UNROLL
    for (int half = 0; half < 2; ++half) out.steps[half] = d * 0.25f * odd<Isa>(bits(scales, 3 * half, 3));

    const auto nibbles = block.word(8 + s / 2) >> (s % 2 * 16);
    RAPIDMOE_UNROLL
    for (int octet = 0; octet < kOctets; ++octet)
      unpack_ternary(block.point(kOctets * s + octet), bits(nibbles, 4 * octet + 3, 1), octet, out);
  }
};

// Completes four bytes of seven signs each. The eighth sign makes the number of minus signs even.
template <class Isa>
RAPIDMOE_INLINE typename Isa::U32 with_parity(typename Isa::U32 signs) {
  static constexpr uint8_t kParity[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
  return signs | translate<Isa>(kParity, bits_of_bytes(signs ^ signs >> 4, 0, 4));
}

// Returns a byte of signs for each octet, from a word whose low 28 bits have seven for each.
template <class Isa>
RAPIDMOE_INLINE typename Isa::U32 unpack_signs(typename Isa::U32 word) {
  const auto in_halves = (word & 0x00003FFF) | (word << 2 & 0x3FFF0000);
  const auto in_bytes = in_halves + (in_halves & 0x3F803F80);  // Adding a field to itself moves it up by one bit.
  return with_parity<Isa>(in_bytes);
}

// Returns an octet's byte of `signs` in all four bytes of the lane.
template <class Isa>
RAPIDMOE_INLINE typename Isa::U8 signs_of(typename Isa::U32 signs, int octet) {
  static constexpr uint8_t kLaneStarts[16] = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
  return Isa::lookup(typename Isa::U8(signs), Isa::template repeat<16>(kLaneStarts) + uint8_t(octet));
}

// Unpacks an octet of an IQ2 type, whose digits choose among the magnitudes 8, 25 and 43. With its sign as a fourth
// bit, a digit is the index of its level.
template <class Isa>
RAPIDMOE_INLINE void unpack_iq2(typename Isa::U32 point, typename Isa::U32 signs, int octet, SubBlock<Isa>& out) {
  using U32 = typename Isa::U32;
  using U16 = typename Isa::U16;
  static constexpr uint8_t kLevels[16] = {43 + 8, 43 + 25, 43 + 43, 0, 0, 0, 0, 0, 43 - 8, 43 - 25, 43 - 43};
  // Each half of the lane keeps the signs of its own four digits, and a product moves each to the top of its nibble.
  const U16 own_signs = U16(U32(signs_of<Isa>(signs, octet)) & 0x00CC0033);
  const U32 signed_digits = point | (U32(own_signs * U16(U32{} + 0x01020408)) & 0x88888888);
  RAPIDMOE_UNROLL
  for (int half = 0; half < 2; ++half)
    out.quads[2 * octet + half] = translate<Isa>(kLevels, bits_of_bytes(signed_digits, 4 * half, 4));
}

// Returns the levels of quad q of an IQ3 type, which are `zero` plus or minus its magnitudes.
template <class Isa>
RAPIDMOE_INLINE typename Isa::U32 with_signs(typename Isa::U32 magnitudes, typename Isa::U32 signs, int q,
                                             uint8_t zero) {
  using U8 = typename Isa::U8;
  using U32 = typename Isa::U32;
  const U8 own_bit = U8(U32{} + (0x08040201u << (q % 2 * 4)));
  return U32(Isa::negate(U8(magnitudes), signs_of<Isa>(signs, q / 2), own_bit) + zero);
}

// A block has d, and two words for each sub-block: four indices, and then 28 signs and a 4-bit scale.
struct IQ2_XXS {
  static constexpr QuantType kType{.id = 16, .block_weights = 256, .block_bytes = 66, .table_words = 256};
  static constexpr Levels kLevels{.top = 86, .zero = 43};
  static constexpr int kPoints = 32;

  template <class Isa>
  static RAPIDMOE_INLINE auto index(Block<Isa> block, int n) {
    return block.byte(n / 4 * 8 + n % 4);
  }

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    out.steps[0] = block.d() * 0.125f * odd<Isa>(block.word(2 * s + 1) >> 28);
    const auto signs = unpack_signs<Isa>(block.word(2 * s + 1));
    RAPIDMOE_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) unpack_iq2(block.point(kOctets * s + octet), signs, octet, out);
  }
};

// Sets the steps of IQ2_XS and IQ2_S from a byte of two 4-bit scales.
template <class Isa>
RAPIDMOE_INLINE void unpack_iq2_steps(Block<Isa> block, int byte, SubBlock<Isa>& out) {
  RAPIDMOE_UNROLL
  for (int half = 0; half < 2; ++half)
    out.steps[half] = block.d() * 0.125f * odd<Isa>(bits(block.byte(byte), 4 * half, 4));
}

// A block has d, 16 bits for each octet, which are a 9-bit index and seven signs, and 8 bytes of scales.
struct IQ2_XS {
  static constexpr QuantType kType{.id = 17, .block_weights = 256, .block_bytes = 74, .table_words = 512};
  static constexpr Levels kLevels{.top = 86, .groups = 2, .zero = 43};
  static constexpr int kPoints = 32;

  template <class Isa>
  static RAPIDMOE_INLINE auto index(Block<Isa> block, int n) {
    return bits(block.word(n / 2), n % 2 * 16, 9);
  }

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    unpack_iq2_steps(block, 64 + s, out);
    const auto two_sign_bytes = [](auto word) { return (word >> 9 & 0x007F) | (word >> 17 & 0x7F00); };
    const auto signs =
        with_parity<Isa>(two_sign_bytes(block.word(2 * s)) | two_sign_bytes(block.word(2 * s + 1)) << 16);
    RAPIDMOE_UNROLL
    for (int octet = 0; octet < kOctets; ++octet) unpack_iq2(block.point(kOctets * s + octet), signs, octet, out);
  }
};

// A block has d, 8 words of indices' low bytes, 8 of signs, 8 bytes of indices' high two bits, and 8 of scales.
struct IQ2_S {
  static constexpr QuantType kType{.id = 22, .block_weights = 256, .block_bytes = 82, .table_words = 1024};
  static constexpr Levels kLevels = IQ2_XS::kLevels;
  static constexpr int kPoints = 32;

  template <class Isa>
  static RAPIDMOE_INLINE auto index(Block<Isa> block, int n) {
    return block.byte(n) | bits(block.word(16 + n / 16), n % 16 * 2, 2, /*to=*/8);
  }

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    unpack_iq2_steps(block, 72 + s, out);
    RAPIDMOE_UNROLL
    for (int octet = 0; octet < kOctets; ++octet)
      unpack_iq2(block.point(kOctets * s + octet), block.word(8 + s), octet, out);
  }
};

// A block has d, 16 words of indices, and a word for each sub-block with 28 signs and a 4-bit scale. The magnitudes are
// all even, and halving them lets a sum take twice as many.
struct IQ3_XXS {
  static constexpr QuantType kType{.id = 18, .block_weights = 256, .block_bytes = 98, .table_words = 256};
  static constexpr Levels kLevels{.top = 62, .zero = 31};
  static constexpr int kPoints = 64;

  template <class Isa>
  static RAPIDMOE_INLINE auto index(Block<Isa> block, int n) {
    return block.byte(n);
  }

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    out.steps[0] = block.d() * 0.5f * odd<Isa>(block.word(16 + s) >> 28);
    const auto signs = unpack_signs<Isa>(block.word(16 + s));
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q)
      out.quads[q] = with_signs<Isa>(block.point(kQuads * s + q) >> 1, signs, q, kLevels.zero);
  }
};

// A block has d, 16 words of indices' low bytes, 8 bytes of their ninth bits, 8 words of signs, and one of scales.
struct IQ3_S {
  static constexpr QuantType kType{.id = 21, .block_weights = 256, .block_bytes = 110, .table_words = 512};
  static constexpr Levels kLevels{.top = 30, .zero = 15};
  static constexpr int kPoints = 64;

  template <class Isa>
  static RAPIDMOE_INLINE auto index(Block<Isa> block, int n) {
    return block.byte(n) | bits(block.word(16 + n / 32), n % 32, 1, /*to=*/8);
  }

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(Block<Isa> block, int s, SubBlock<Isa>& out) {
    out.steps[0] = block.d() * odd<Isa>(bits(block.word(26), 4 * s, 4));
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q)
      out.quads[q] = with_signs<Isa>(block.point(kQuads * s + q), block.word(18 + s), q, kLevels.zero);
  }
};

}  // namespace
}  // namespace rapidmoe
