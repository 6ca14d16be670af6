// Lists the quant types that the CPU kernels read. Each has a traits struct and an entry in `QuantTypes`, from which
// the kernel tables are generated. weights/quant_types.py has the matching rows, and docs/internals/bundle.md describes
// the fields.
//
// A vector's lanes are output rows, so a block's bit fields come apart with plain shifts, and no sum crosses lanes.
// A "quad" is the levels of four consecutive weights, one to a byte of the lane.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// Reads one block of `Isa::kLanes` consecutive rows of a panel.
template <class Isa>
struct BlockReader {
  using U32 = typename Isa::U32;

  const uint8_t* words;
  const uint8_t* scales;
  const uint32_t* table;

  RAPIDMOE_INLINE U32 word(int index) const { return load<U32>(words + index * 4 * kPanelRows); }
  RAPIDMOE_INLINE U32 byte(int index) const { return (word(index / 4) >> (index % 4 * 8)) & 255; }

  // Returns the fp16 scale of a type that holds it apart from the words.
  RAPIDMOE_INLINE typename Isa::F32 half_scale() const {
    return Isa::halves(reinterpret_cast<const uint16_t*>(scales));
  }
};

// Returns a reader for the rows from `first_row` on, in one block of a panel. matrices.hpp describes the layout.
template <class Isa, class Type>
RAPIDMOE_INLINE BlockReader<Isa> read_block(const uint8_t* block, int first_row, const uint32_t* table) {
  constexpr int kScaleBytes = Type::kBlockBytes % 4;
  constexpr int kWordBytes = Type::kBlockBytes - kScaleBytes;
  return {
      .words = block + first_row * 4,
      .scales = block + kPanelRows * kWordBytes + first_row * kScaleBytes,
      .table = table,
  };
}

template <class Isa>
RAPIDMOE_INLINE typename Isa::F32 as_float(typename Isa::U32 integers) {
  return __builtin_convertvector(typename Isa::I32(integers), typename Isa::F32);
}

// Widens the finite fp16 value in each lane's low half. Block scales are often subnormal, and arithmetic on subnormal
// floats is slow, so those are converted as integers.
template <class Isa>
RAPIDMOE_INLINE typename Isa::F32 low_half(typename Isa::U32 bits) {
  using U32 = typename Isa::U32;
  const U32 magnitude = bits & 0x7FFF;
  const U32 if_subnormal = U32(as_float<Isa>(magnitude) * 0x1p-24f);
  const U32 if_normal = (magnitude << 13) + 0x38000000;
  return typename Isa::F32((typename Isa::I32(magnitude) < 0x400 ? if_subnormal : if_normal) | (bits & 0x8000) << 16);
}

// Holds 16 unpacked weights of each row. A weight is step x level - offset, and the levels are unsigned.
template <class Isa>
struct Group {
  typename Isa::U32 quads[kGroup / 4];
  typename Isa::F32 step, offset;
};

// A type with superblocks, which superblocks.hpp multiplies. Its traits must add:
//
//   kId, kBlockBytes            its number in GGUF, and the size of its block there
//   kLevelBits                  how many bits the largest level has
//   unpack(block, g, group)     unpacks group g; in an unrolled loop, the compiler finds what the groups share
struct SuperblockType {
  static constexpr InputFormat kInputFormat = InputFormat::groups;
  static constexpr int kBlockWeights = kSuperblock;
  static constexpr int kTableWords = 0;
};

// A type with blocks of 32 weights, which small_blocks.hpp multiplies. Its traits must add:
//
//   kId, kBlockBytes            its number in GGUF, and the size of its block there
//   quad(block, index)          returns four signed levels
//   scale(block)                returns the factor that turns a level into a weight
struct SmallBlockType {
  static constexpr InputFormat kInputFormat = InputFormat::blocks;
  static constexpr int kBlockWeights = kBlock;
  static constexpr int kTableWords = 0;
};

struct IQ1_M : SuperblockType {
  static constexpr int kId = 29, kBlockBytes = 56, kLevelBits = 4;
  // The table is the grid. Byte i of a point holds digit i in its low nibble and digit i + 4 in its high nibble, and
  // a digit is a ternary plus 1.
  static constexpr int kTableWords = 2048;

  // A weight is scale x (ternary +/- 1/8), which is scale/4 x (4 digit + (1 if plus)) - 9/8 scale.
  template <class Isa>
  static RAPIDMOE_INLINE void unpack(BlockReader<Isa> block, int g, Group<Isa>& group) {
    using U32 = typename Isa::U32;
    const U32 low = block.word(12), high = block.word(13);
    const auto d = low_half<Isa>((low >> 12 & 0xF) | (low >> 24 & 0xF0) | (high >> 4 & 0xF00) | (high >> 16 & 0xF000));
    const U32 group_scale = (block.word(12 + g / 8) >> (g / 4 % 2 * 16 + g % 4 * 3)) & 7;
    const auto scale = d * as_float<Isa>(group_scale * 2 + 1);
    group.step = scale * 0.25f;
    group.offset = scale * 1.125f;
    RAPIDMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const U32 nibble = block.byte(32 + g) >> (4 * half);
      const U32 plus_mask = (nibble >> 3 & 1) - 1;
      const U32 point = Isa::gather(block.table, block.byte(2 * g + half) | (nibble & 7) << 8);
      const U32 eight_levels = point << 2 | (plus_mask & 0x11111111);
      group.quads[2 * half] = eight_levels & 0x0F0F0F0F;
      group.quads[2 * half + 1] = (eight_levels >> 4) & 0x0F0F0F0F;
    }
  }
};

// A block has 16 bytes of 4-bit scales and minimums, 16 words of 2-bit levels, and one word with d and dmin.
struct Q2_K : SuperblockType {
  static constexpr int kId = 10, kBlockBytes = 84, kLevelBits = 2;

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(BlockReader<Isa> block, int g, Group<Isa>& group) {
    const auto d_and_dmin = block.word(20);
    group.step = low_half<Isa>(d_and_dmin) * as_float<Isa>(block.byte(g) & 15);
    group.offset = low_half<Isa>(d_and_dmin >> 16) * as_float<Isa>(block.byte(g) >> 4);
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 4; ++quad)
      group.quads[quad] = (block.word(4 + g / 8 * 8 + g % 2 * 4 + quad) >> (g / 2 % 4 * 2)) & 0x03030303;
  }
};

// Unpacks what Q4_K and Q5_K share: a 6-bit scale and minimum for every 32 weights, and the levels' low four bits.
template <class Isa>
RAPIDMOE_INLINE void unpack_nibbles(BlockReader<Isa> block, int first_level_word, int g, Group<Isa>& group) {
  const int pair = g / 2;
  const auto scale = block.byte(4 + pair % 4), minimum = block.byte(8 + pair % 4);
  // The last four pairs have their low bits in these bytes, and their high bits above those of the first four.
  const auto low_bits = block.byte(12 + pair % 4);
  const auto d_and_dmin = block.word(0);
  group.step = low_half<Isa>(d_and_dmin) * as_float<Isa>(pair < 4 ? scale & 63 : (low_bits & 15) | scale >> 6 << 4);
  group.offset =
      low_half<Isa>(d_and_dmin >> 16) * as_float<Isa>(pair < 4 ? minimum & 63 : low_bits >> 4 | minimum >> 6 << 4);
  RAPIDMOE_UNROLL
  for (int quad = 0; quad < 4; ++quad)
    group.quads[quad] = (block.word(first_level_word + pair / 2 * 8 + g % 2 * 4 + quad) >> (pair % 2 * 4)) & 0x0F0F0F0F;
}

struct Q4_K : SuperblockType {
  static constexpr int kId = 12, kBlockBytes = 144, kLevelBits = 4;

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(BlockReader<Isa> block, int g, Group<Isa>& group) {
    unpack_nibbles<Isa>(block, 4, g, group);
  }
};

// Q5_K is Q4_K with eight words of fifth bits before its nibbles.
struct Q5_K : SuperblockType {
  static constexpr int kId = 13, kBlockBytes = 176, kLevelBits = 5;

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(BlockReader<Isa> block, int g, Group<Isa>& group) {
    unpack_nibbles<Isa>(block, 12, g, group);
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 4; ++quad)
      group.quads[quad] |= ((block.word(4 + g % 2 * 4 + quad) >> (g / 2)) & 0x01010101) << 4;
  }
};

// A block has 32 words of the levels' low four bits, 16 of their high two bits, 16 int8 scales, and an fp16 d. A weight
// is d x scale x (level - 32).
struct Q6_K : SuperblockType {
  static constexpr int kId = 14, kBlockBytes = 210, kLevelBits = 6;

  template <class Isa>
  static RAPIDMOE_INLINE void unpack(BlockReader<Isa> block, int g, Group<Isa>& group) {
    const auto signed_scale = as_float<Isa>(block.byte(192 + g) ^ 128) - 128;
    group.step = block.half_scale() * signed_scale;
    group.offset = group.step * 32;
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      const auto low_bits = (block.word(g / 8 * 16 + g % 4 * 4 + quad) >> (g / 4 % 2 * 4)) & 0x0F0F0F0F;
      const auto high_bits = (block.word(32 + g / 8 * 8 + g % 2 * 4 + quad) >> (g / 2 % 4 * 2)) & 0x03030303;
      group.quads[quad] = low_bits | high_bits << 4;
    }
  }
};

struct Q8_0 : SmallBlockType {
  static constexpr int kId = 8, kBlockBytes = 34;

  template <class Isa>
  static RAPIDMOE_INLINE typename Isa::U8 quad(BlockReader<Isa> block, int index) {
    return typename Isa::U8(block.word(index));
  }

  template <class Isa>
  static RAPIDMOE_INLINE typename Isa::F32 scale(BlockReader<Isa> block) {
    return block.half_scale();
  }
};

template <class... Types>
struct TypeList {};

using QuantTypes = TypeList<IQ1_M, Q2_K, Q4_K, Q5_K, Q6_K, Q8_0>;

}  // namespace
}  // namespace rapidmoe
