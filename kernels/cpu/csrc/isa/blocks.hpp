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

// Each of these unpacks group g of a block. In an unrolled loop, the compiler finds what the groups share.
template <class Isa>
RAPIDMOE_INLINE void unpack_q2_k(Words<Isa> words, int g, Group<Isa>& group) {
  group.step = low_half<Isa>(words[20]) * as_float<Isa>(words.byte(g) & 15);
  group.offset = low_half<Isa>(words[20] >> 16) * as_float<Isa>(words.byte(g) >> 4);
  RAPIDMOE_UNROLL
  for (int quad = 0; quad < 4; ++quad)
    group.levels[quad] = words[4 + g / 8 * 8 + g % 2 * 4 + quad] >> g / 2 % 4 * 2 & 0x03030303;
}

// Q5_K is Q4_K with a plane of fifth bits before its levels.
template <class Isa, int Bits>
RAPIDMOE_INLINE void unpack_q4_k(Words<Isa> words, int g, Group<Isa>& group) {
  const int j = g / 2;
  const auto s = words.byte(4 + j % 4), m = words.byte(8 + j % 4), rest = words.byte(12 + j % 4);
  group.step = low_half<Isa>(words[0]) * as_float<Isa>(j < 4 ? s & 63 : (rest & 15) | s >> 6 << 4);
  group.offset = low_half<Isa>(words[0] >> 16) * as_float<Isa>(j < 4 ? m & 63 : rest >> 4 | m >> 6 << 4);
  RAPIDMOE_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    group.levels[quad] = words[(Bits == 5 ? 12 : 4) + j / 2 * 8 + g % 2 * 4 + quad] >> j % 2 * 4 & 0x0F0F0F0F;
    if (Bits == 5) group.levels[quad] |= (words[4 + g % 2 * 4 + quad] >> j & 0x01010101) << 4;
  }
}

template <class Isa>
RAPIDMOE_INLINE void unpack_q6_k(Words<Isa> words, int g, Group<Isa>& group) {
  group.step = low_half<Isa>(words[52]) * (as_float<Isa>(words.byte(192 + g) ^ 128) - 128);
  group.offset = group.step * 32;
  RAPIDMOE_UNROLL
  for (int quad = 0; quad < 4; ++quad)
    group.levels[quad] = (words[g / 8 * 16 + g % 4 * 4 + quad] >> g / 4 % 2 * 4 & 0x0F0F0F0F) |
                         (words[32 + g / 8 * 8 + g % 2 * 4 + quad] >> g / 2 % 4 * 2 & 0x03030303) << 4;
}

// Its levels alone are signed.
template <class Isa>
RAPIDMOE_INLINE void unpack_q8_0(Words<Isa> words, int g, Group<Isa>& group) {
  group.step = low_half<Isa>(words[64 + g / 4] >> g / 2 % 2 * 16);
  group.offset = typename Isa::F32{};
  RAPIDMOE_UNROLL
  for (int quad = 0; quad < 4; ++quad) group.levels[quad] = words[4 * g + quad];
}

// A weight is t x (ternary +/- 1/8), which is t/4 x (4 (ternary + 1) + (1 if plus)) - 9t/8.
template <class Isa>
RAPIDMOE_INLINE void unpack_iq1_m(Words<Isa> words, const uint32_t* grid, int g, Group<Isa>& group) {
  using U32 = typename Isa::U32;
  const U32 low = words[12], high = words[13];
  const auto d = low_half<Isa>((low >> 12 & 0xF) | (low >> 24 & 0xF0) | (high >> 4 & 0xF00) | (high >> 16 & 0xF000));
  const auto t = d * as_float<Isa>((words[12 + g / 8] >> (g / 4 % 2 * 16 + g % 4 * 3) & 7) * 2 + 1);
  group.step = t * 0.25f, group.offset = t * 1.125f;
  RAPIDMOE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const U32 nibble = words.byte(32 + g) >> 4 * half, plus = (nibble >> 3 & 1) - 1;
    const U32 eight = Isa::gather(grid, words.byte(2 * g + half) | (nibble & 7) << 8) << 2 | (plus & 0x11111111);
    group.levels[2 * half] = eight & 0x0F0F0F0F;
    group.levels[2 * half + 1] = eight >> 4 & 0x0F0F0F0F;
  }
}

// It also prefetches the group's share of a later block: the core would drop most of a burst.
template <class Isa, BlockType Type>
RAPIDMOE_INLINE void unpack(const uint32_t* block, int lane, const uint32_t* grid, int g, Group<Isa>& group) {
  constexpr int kAheadWords = 2048;  // two of the largest blocks, as a block's words are not read in order
  constexpr int kPasses = kPanelRows / Isa::kLanes, kLines = (block_bytes(Type) / 4 + kPasses - 1) / kPasses;
  RAPIDMOE_UNROLL
  for (int line = g * kLines / kBlockGroups; line < (g + 1) * kLines / kBlockGroups; ++line)
    prefetch(block + kAheadWords + (lane / Isa::kLanes * kLines + line) * kPanelRows);
  using enum BlockType;
  if constexpr (Type == iq1_m) unpack_iq1_m<Isa>({block + lane}, grid, g, group);
  if constexpr (Type == q2_k) unpack_q2_k<Isa>({block + lane}, g, group);
  if constexpr (Type == q4_k) unpack_q4_k<Isa, 4>({block + lane}, g, group);
  if constexpr (Type == q5_k) unpack_q4_k<Isa, 5>({block + lane}, g, group);
  if constexpr (Type == q6_k) unpack_q6_k<Isa>({block + lane}, g, group);
  if constexpr (Type == q8_0) unpack_q8_0<Isa>({block + lane}, g, group);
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

// One block's product with one input.
template <class Isa, int Bits>
struct BlockSum {
  using F32 = typename Isa::F32;
  F32 products{}, offsets{};

  RAPIDMOE_INLINE void add(const Group<Isa>& group, const InputGroup& input) {
    const F32 exact = __builtin_convertvector(dot_levels<Isa, Bits>(group, input), F32);
    products = Isa::fma(exact, group.step * input.scale, products);
    offsets = Isa::fma(group.offset, broadcast<F32>(input.scaled_sum), offsets);
  }
  RAPIDMOE_INLINE void add_to(float* out) const { store(out, load<F32>(out) + (products - offsets)); }
};

template <class Isa, int Bits>
RAPIDMOE_APART void multiply_unpacked(const Group<Isa>* groups, const InputGroup* const* inputs, int input_count,
                                      int first_group, float* out) {
  in_groups<Isa::kSums / 4>(input_count, [&](int input, auto size) {
    BlockSum<Isa, Bits> sums[size.value];
    for (int g = 0; g < kBlockGroups; ++g) {
      RAPIDMOE_UNROLL
      for (int i = 0; i < size.value; ++i) sums[i].add(groups[g], inputs[input + i][first_group + g]);
    }
    RAPIDMOE_UNROLL
    for (int i = 0; i < size.value; ++i) sums[i].add_to(out + (input + i) * kPanelRows);
  });
}

template <class Isa, BlockType Type>
RAPIDMOE_APART void multiply_blocks(const BlockMatrices& matrices, const uint32_t* panel,
                                    const InputGroup* const* inputs, int input_count, float* out) {
  constexpr int kBits = Type == BlockType::q8_0 ? 8 : Type == BlockType::q6_k ? 6 : 5;
  constexpr int kWords = block_bytes(Type) / 4 * kPanelRows;
  const uint32_t* const grid = matrices.grid;
  for (int block = 0; block < matrices.blocks; ++block, panel += kWords)
    for (int lane = 0; lane < kPanelRows; lane += Isa::kLanes) {
      if (input_count > 1) {
        Group<Isa> groups[kBlockGroups];
        RAPIDMOE_UNROLL
        for (int g = 0; g < kBlockGroups; ++g) unpack<Isa, Type>(panel, lane, grid, g, groups[g]);
        multiply_unpacked<Isa, kBits>(groups, inputs, input_count, block * kBlockGroups, out + lane);
        continue;
      }
      BlockSum<Isa, kBits> sum;  // straight from the registers
      RAPIDMOE_UNROLL
      for (int g = 0; g < kBlockGroups; ++g) {
        Group<Isa> group;
        unpack<Isa, Type>(panel, lane, grid, g, group);
        sum.add(group, inputs[0][block * kBlockGroups + g]);
        if (g % 2) asm volatile("" ::"m"(sum.products));  // or the compiler puts all the prefetches first
      }
      sum.add_to(out + lane);
    }
}

template <class Isa>
void multiply_panel(const BlockMatrices& matrices, const uint32_t* panel, const InputGroup* const* inputs,
                    int input_count, float* out) {
  __builtin_memset(out, 0, input_count * kPanelRows * sizeof(float));
  switch (matrices.type) {
    using enum BlockType;
    case iq1_m:
      return multiply_blocks<Isa, iq1_m>(matrices, panel, inputs, input_count, out);
    case q2_k:
      return multiply_blocks<Isa, q2_k>(matrices, panel, inputs, input_count, out);
    case q4_k:
      return multiply_blocks<Isa, q4_k>(matrices, panel, inputs, input_count, out);
    case q5_k:
      return multiply_blocks<Isa, q5_k>(matrices, panel, inputs, input_count, out);
    case q6_k:
      return multiply_blocks<Isa, q6_k>(matrices, panel, inputs, input_count, out);
    case q8_0:
      return multiply_blocks<Isa, q8_0>(matrices, panel, inputs, input_count, out);
  }
}

}  // namespace
}  // namespace rapidmoe
