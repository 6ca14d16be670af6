// Products with GGUF's 256-weight block types. Lanes are output rows, so a block's bit fields come apart with plain
// shifts, and no sum crosses lanes. docs/bundle.md describes the fields.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// What every type unpacks to: 16 weights of each row, as step x level - offset.
template <class Isa>
struct Group {
  typename Isa::U32 levels[kGroup / 4];
  typename Isa::F32 step, offset;
};

// One block of Isa::kLanes rows.
template <class Isa>
struct Words {
  const uint32_t* first;

  RAPIDMOE_INLINE typename Isa::U32 operator[](int word) const {
    return load<typename Isa::U32>(first + word * kPanelRows);
  }
  RAPIDMOE_INLINE typename Isa::U32 byte(int at) const { return (*this)[at / 4] >> at % 4 * 8 & 255; }
};

template <class Isa>
RAPIDMOE_INLINE typename Isa::F32 as_float(typename Isa::U32 integers) {
  return __builtin_convertvector(typename Isa::I32(integers), typename Isa::F32);
}

// The finite fp16 value in each lane's low half. Block scales are often subnormal, so those avoid float arithmetic.
template <class Isa>
RAPIDMOE_INLINE typename Isa::F32 low_half(typename Isa::U32 bits) {
  using U32 = typename Isa::U32;
  const U32 size = bits & 0x7FFF, small = U32(as_float<Isa>(size) * 0x1p-24f), normal = (size << 13) + 0x38000000;
  return typename Isa::F32((typename Isa::I32(size) < 0x400 ? small : normal) | (bits & 0x8000) << 16);
}

template <class Isa>
RAPIDMOE_INLINE void unpack_q2_k(Words<Isa> words, Group<Isa>* groups) {
  const auto d = low_half<Isa>(words[20]), dmin = low_half<Isa>(words[20] >> 16);
  RAPIDMOE_UNROLL
  for (int g = 0; g < kBlockGroups; ++g) {
    groups[g].step = d * as_float<Isa>(words.byte(g) & 15);
    groups[g].offset = dmin * as_float<Isa>(words.byte(g) >> 4);
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 4; ++quad)
      groups[g].levels[quad] = words[4 + g / 8 * 8 + g % 2 * 4 + quad] >> g / 2 % 4 * 2 & 0x03030303;
  }
}

// Q5_K is Q4_K with a plane of fifth bits before its levels.
template <class Isa, int Bits>
RAPIDMOE_INLINE void unpack_q4_k(Words<Isa> words, Group<Isa>* groups) {
  const auto d = low_half<Isa>(words[0]), dmin = low_half<Isa>(words[0] >> 16);
  RAPIDMOE_UNROLL
  for (int j = 0; j < kBlockGroups / 2; ++j) {
    const auto s = words.byte(4 + j % 4), m = words.byte(8 + j % 4), rest = words.byte(12 + j % 4);
    const auto step = d * as_float<Isa>(j < 4 ? s & 63 : (rest & 15) | s >> 6 << 4);
    const auto offset = dmin * as_float<Isa>(j < 4 ? m & 63 : rest >> 4 | m >> 6 << 4);
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 8; ++quad) {
      Group<Isa>& group = groups[2 * j + quad / 4];
      group.step = step, group.offset = offset;
      group.levels[quad % 4] = words[(Bits == 5 ? 12 : 4) + j / 2 * 8 + quad] >> j % 2 * 4 & 0x0F0F0F0F;
      if (Bits == 5) group.levels[quad % 4] |= (words[4 + quad] >> j & 0x01010101) << 4;
    }
  }
}

template <class Isa>
RAPIDMOE_INLINE void unpack_q6_k(Words<Isa> words, Group<Isa>* groups) {
  const auto d = low_half<Isa>(words[52]);
  RAPIDMOE_UNROLL
  for (int g = 0; g < kBlockGroups; ++g) {
    groups[g].step = d * (as_float<Isa>(words.byte(192 + g) ^ 128) - 128);
    groups[g].offset = groups[g].step * 32;
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 4; ++quad)
      groups[g].levels[quad] = (words[g / 8 * 16 + g % 4 * 4 + quad] >> g / 4 % 2 * 4 & 0x0F0F0F0F) |
                               (words[32 + g / 8 * 8 + g % 2 * 4 + quad] >> g / 2 % 4 * 2 & 0x03030303) << 4;
  }
}

// Its levels alone are signed.
template <class Isa>
RAPIDMOE_INLINE void unpack_q8_0(Words<Isa> words, Group<Isa>* groups) {
  RAPIDMOE_UNROLL
  for (int g = 0; g < kBlockGroups; ++g) {
    groups[g].step = low_half<Isa>(words[64 + g / 4] >> g / 2 % 2 * 16);
    groups[g].offset = typename Isa::F32{};
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 4; ++quad) groups[g].levels[quad] = words[4 * g + quad];
  }
}

// A weight is t x (ternary +/- 1/8), which is t/4 x (4 (ternary + 1) + (1 if plus)) - 9t/8.
template <class Isa>
RAPIDMOE_INLINE void unpack_iq1_m(Words<Isa> words, const uint32_t* grid, Group<Isa>* groups) {
  using U32 = typename Isa::U32;
  const U32 low = words[12], high = words[13];
  const auto d = low_half<Isa>((low >> 12 & 0xF) | (low >> 24 & 0xF0) | (high >> 4 & 0xF00) | (high >> 16 & 0xF000));
  RAPIDMOE_UNROLL
  for (int g = 0; g < kBlockGroups; ++g) {
    const auto t = d * as_float<Isa>((words[12 + g / 8] >> (g / 4 % 2 * 16 + g % 4 * 3) & 7) * 2 + 1);
    groups[g].step = t * 0.25f, groups[g].offset = t * 1.125f;
    RAPIDMOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const U32 nibble = words.byte(32 + g) >> 4 * half, plus = (nibble >> 3 & 1) - 1;
      const U32 eight = Isa::gather(grid, words.byte(2 * g + half) | (nibble & 7) << 8) << 2 | (plus & 0x11111111);
      groups[g].levels[2 * half] = eight & 0x0F0F0F0F;
      groups[g].levels[2 * half + 1] = eight >> 4 & 0x0F0F0F0F;
    }
  }
}

template <class Isa, int Bits>
RAPIDMOE_INLINE typename Isa::I32 dot_levels(const Group<Isa>& group, const InputGroup& input) {
  using U8 = typename Isa::U8;
  if constexpr (Bits == 8) {
    typename Isa::SignedSum sum;
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 4; ++quad)
      sum.add(typename Isa::Signed(U8(group.levels[quad])), Isa::splat(input.values + 4 * quad));
    return sum.result(input.sum);
  } else {
    typename Isa::Sum sum;
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      sum.add(U8(group.levels[quad]), Isa::splat(input.values + 4 * quad));
      if (quad == 3 || (quad == 1 && Bits == 6)) sum.fold();
    }
    return sum.lanes;
  }
}

template <class Isa, int Bits, int Inputs>
RAPIDMOE_INLINE void add_block(const Group<Isa>* groups, const InputGroup* const* inputs, int first, float* out) {
  using F32 = typename Isa::F32;
  F32 products[Inputs] = {}, offsets[Inputs] = {};
  for (int g = 0; g < kBlockGroups; ++g) {
    RAPIDMOE_UNROLL
    for (int i = 0; i < Inputs; ++i) {
      const InputGroup& input = inputs[i][first + g];
      const F32 exact = __builtin_convertvector(dot_levels<Isa, Bits>(groups[g], input), F32);
      products[i] = Isa::fma(exact, groups[g].step * input.scale, products[i]);
      offsets[i] = Isa::fma(groups[g].offset, broadcast<F32>(input.scaled_sum), offsets[i]);
    }
  }
  RAPIDMOE_UNROLL
  for (int i = 0; i < Inputs; ++i)
    store(out + i * kPanelRows, load<F32>(out + i * kPanelRows) + (products[i] - offsets[i]));
}

template <class Isa>
RAPIDMOE_KERNEL void multiply_panel(const BlockMatrices& matrices, const uint32_t* panel,
                                    const InputGroup* const* inputs, int input_count, float* out) {
  constexpr int kAheadWords = 1024;
  const int words = block_bytes(matrices.type) / 4 * kPanelRows;
  __builtin_memset(out, 0, input_count * kPanelRows * sizeof(float));
  for (int block = 0; block < matrices.blocks; ++block, panel += words) {
    for (int lane = 0; lane < kPanelRows; lane += Isa::kLanes) {
      for (int at = lane * words / kPanelRows; at < (lane + Isa::kLanes) * words / kPanelRows; at += 16)
        prefetch(panel + kAheadWords + at);
      Group<Isa> groups[kBlockGroups];
      const auto add = [&](auto bits) {
        in_groups<2>(input_count, [&](int input, auto size) {
          add_block<Isa, bits.value, size>(groups, inputs + input, block * kBlockGroups,
                                           out + input * kPanelRows + lane);
        });
      };
      using enum BlockType;
      const BlockType type = matrices.type;
      if (type == iq1_m) unpack_iq1_m<Isa>({panel + lane}, matrices.grid, groups);
      if (type == q2_k) unpack_q2_k<Isa>({panel + lane}, groups);
      if (type == q4_k) unpack_q4_k<Isa, 4>({panel + lane}, groups);
      if (type == q5_k) unpack_q4_k<Isa, 5>({panel + lane}, groups);
      if (type == q6_k) unpack_q6_k<Isa>({panel + lane}, groups);
      if (type == q8_0) unpack_q8_0<Isa>({panel + lane}, groups);
      type == q8_0 ? add(Constant<8>{}) : type == q6_k ? add(Constant<6>{}) : add(Constant<5>{});
    }
  }
}

}  // namespace
}  // namespace rapidmoe
