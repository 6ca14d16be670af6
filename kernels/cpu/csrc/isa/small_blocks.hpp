// Products with the types whose blocks hold 32 weights. Lanes are output rows, so a block's scales cost one multiply
// for a whole register.
//
// These types have a kernel of their own because it is faster. It needs one float multiply for every 32 weights, where
// superblocks.hpp needs three for every 16. On two Zen 3 cores, 64 rows through Q8_0 experts took 0.73 times as long as
// with that kernel. One row took the same time, which is that of reading the weights.
#pragma once

#include "quant_types.hpp"

namespace rapidmoe {
namespace {

// Multiplies a panel by a fixed number of inputs, whose sums stay in registers. With one input it takes the panel's
// vectors side by side, so that reading never pauses. With more it makes one pass for each vector.
template <class Isa, class Type, int Inputs>
RAPIDMOE_INLINE void multiply_small_blocks_by(const BlockMatrices& matrices, const uint8_t* panel,
                                              const void* const* inputs, float* out, int64_t out_stride) {
  using F32 = typename Isa::F32;
  constexpr int kPanelBlockBytes = kPanelRows * Type::kBlockBytes;
  constexpr int kVectors = Inputs == 1 ? kPanelRows / Isa::kLanes : 1;
  const int blocks = matrices.blocks;
  const auto input_block = [&](int input, int block) -> const InputBlock& {
    return static_cast<const InputBlock*>(inputs[input])[block];
  };

  for (int first_row = 0; first_row < kPanelRows; first_row += kVectors * Isa::kLanes) {
    F32 totals[kVectors][Inputs] = {};
    const uint8_t* bytes = panel;
    for (int block = 0; block < blocks; ++block, bytes += kPanelBlockBytes) {
      RAPIDMOE_UNROLL
      for (int line = 0; line < kPanelBlockBytes; line += 64)
        if (first_row == 0) prefetch(bytes + kStreamAhead + line);

      RAPIDMOE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const auto weights = read_block<Isa, Type>(bytes, first_row + vector * Isa::kLanes, matrices.table);
        typename Isa::SignedSum sums[Inputs];
        RAPIDMOE_UNROLL
        for (int quad = 0; quad < kBlock / 4; ++quad) {
          const typename Isa::Signed levels(Type::quad(weights, quad));
          RAPIDMOE_UNROLL
          for (int i = 0; i < Inputs; ++i) sums[i].add(levels, Isa::splat(input_block(i, block).values + 4 * quad));
        }

        const F32 scales = Type::scale(weights);
        RAPIDMOE_UNROLL
        for (int i = 0; i < Inputs; ++i) {
          const InputBlock& input = input_block(i, block);
          const F32 dot = __builtin_convertvector(sums[i].result(input.sum), F32);
          totals[vector][i] = Isa::fma(dot, scales * input.scale, totals[vector][i]);
        }
      }
    }

    RAPIDMOE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      RAPIDMOE_UNROLL
      for (int i = 0; i < Inputs; ++i)
        store(out + i * out_stride + first_row + vector * Isa::kLanes, totals[vector][i]);
    }
  }
}

// This is the `MultiplyPanel` of a `SmallBlockType`.
template <class Isa, class Type>
RAPIDMOE_KERNEL void multiply_small_blocks(const BlockMatrices& matrices, const uint8_t* panel,
                                           const void* const* inputs, int input_count, float* out, int64_t out_stride) {
  constexpr int kInputsAtOnce = Isa::kSums / 2;  // Each takes a register for its sum and one for its total.
  in_groups<kInputsAtOnce>(input_count, [&](int first, auto count) {
    multiply_small_blocks_by<Isa, Type, count>(matrices, panel, inputs + first, out + first * out_stride, out_stride);
  });
}

}  // namespace
}  // namespace rapidmoe
