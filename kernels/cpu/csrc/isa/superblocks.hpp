// Products with the types whose superblocks hold 256 weights. Lanes are output rows.
#pragma once

#include "quant_types.hpp"

namespace rapidmoe {
namespace {

// Unpacks group g of a superblock, for the vector of rows that starts at `first_row`.
//
// It also prefetches a few lines of a later superblock, because the core would drop most of a burst of prefetches.
template <class Isa, class Type>
RAPIDMOE_INLINE void unpack_group(const uint8_t* block, int first_row, const uint32_t* table, int g,
                                  Group<Isa>& group) {
  constexpr int kAheadBytes = 8192;  // This is over two of the largest blocks, whose words are not read in order.
  constexpr int kBlockLines = (kPanelRows * Type::kBlockBytes + 63) / 64;
  constexpr int kPasses = kPanelRows / Isa::kLanes;
  constexpr int kPassLines = (kBlockLines + kPasses - 1) / kPasses;
  const int pass = first_row / Isa::kLanes;
  RAPIDMOE_UNROLL
  for (int line = g * kPassLines / kSuperblockGroups; line < (g + 1) * kPassLines / kSuperblockGroups; ++line)
    prefetch(block + kAheadBytes + (pass * kPassLines + line) * 64);
  Type::unpack(read_block<Isa, Type>(block, first_row, table), g, group);
}

// Returns how many quads a `Sum` can take between folds, or fails to compile if the levels are too wide for it.
template <class Type>
constexpr int quads_per_fold() {
  static_assert(Type::kLevelBits <= 6, "two quads of these levels could overflow a Sum's 16 bits");
  return Type::kLevelBits <= 5 ? 4 : 2;
}

// Accumulates one superblock's product with one input.
template <class Isa, int QuadsPerFold>
struct SuperblockSum {
  using F32 = typename Isa::F32;
  F32 products{}, offsets{};

  RAPIDMOE_INLINE void add(const Group<Isa>& group, const InputGroup& input) {
    typename Isa::Sum dot;
    RAPIDMOE_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      dot.add(typename Isa::U8(group.quads[quad]), Isa::splat(input.values + 4 * quad));
      if ((quad + 1) % QuadsPerFold == 0) dot.fold();
    }
    products = Isa::fma(__builtin_convertvector(dot.lanes, F32), group.step * input.scale, products);
    offsets = Isa::fma(group.offset, broadcast<F32>(input.scaled_sum), offsets);
  }

  RAPIDMOE_INLINE void add_to(float* out) const { store(out, load<F32>(out) + (products - offsets)); }
};

// Returns the part of a rounded input that superblock number `block` multiplies.
RAPIDMOE_INLINE const InputGroup* groups_of(const void* input, int block) {
  return static_cast<const InputGroup*>(input) + block * kSuperblockGroups;
}

// Adds an unpacked superblock's product with each input to `out`. Many types share one copy of this.
template <class Isa, int QuadsPerFold>
RAPIDMOE_APART void multiply_unpacked(const Group<Isa>* groups, int block, const void* const* inputs, int input_count,
                                      float* out, int64_t out_stride) {
  in_groups<Isa::kSums / 4>(input_count, [&](int first, auto count) {
    SuperblockSum<Isa, QuadsPerFold> sums[count.value];
    for (int g = 0; g < kSuperblockGroups; ++g) {
      RAPIDMOE_UNROLL
      for (int i = 0; i < count.value; ++i) sums[i].add(groups[g], groups_of(inputs[first + i], block)[g]);
    }
    RAPIDMOE_UNROLL
    for (int i = 0; i < count.value; ++i) sums[i].add_to(out + (first + i) * out_stride);
  });
}

// Adds a superblock's product with a single input to `out`. The unpacked weights never leave the registers.
template <class Isa, class Type>
RAPIDMOE_INLINE void multiply_packed(const uint8_t* block, int first_row, const uint32_t* table,
                                     const InputGroup* input, float* out) {
  SuperblockSum<Isa, quads_per_fold<Type>()> sum;
  RAPIDMOE_UNROLL
  for (int g = 0; g < kSuperblockGroups; ++g) {
    Group<Isa> group;
    unpack_group<Isa, Type>(block, first_row, table, g, group);
    sum.add(group, input[g]);
    if (g % 2) asm volatile("" ::"m"(sum.products));  // Without this, the compiler puts all the prefetches first.
  }
  sum.add_to(out);
}

// This is the `MultiplyPanel` of a `SuperblockType`.
template <class Isa, class Type>
RAPIDMOE_APART void multiply_superblocks(const BlockMatrices& matrices, const uint8_t* panel, const void* const* inputs,
                                         int input_count, float* out, int64_t out_stride) {
  for (int i = 0; i < input_count; ++i) __builtin_memset(out + i * out_stride, 0, kPanelRows * sizeof(float));

  const uint32_t* const table = matrices.table;
  const uint8_t* bytes = panel;
  for (int block = 0; block < matrices.blocks; ++block, bytes += kPanelRows * Type::kBlockBytes) {
    for (int first_row = 0; first_row < kPanelRows; first_row += Isa::kLanes) {
      if (input_count == 1) {
        multiply_packed<Isa, Type>(bytes, first_row, table, groups_of(inputs[0], block), out + first_row);
      } else {
        Group<Isa> groups[kSuperblockGroups];
        RAPIDMOE_UNROLL
        for (int g = 0; g < kSuperblockGroups; ++g) unpack_group<Isa, Type>(bytes, first_row, table, g, groups[g]);
        multiply_unpacked<Isa, quads_per_fold<Type>()>(groups, block, inputs, input_count, out + first_row, out_stride);
      }
    }
  }
}

}  // namespace
}  // namespace rapidmoe
