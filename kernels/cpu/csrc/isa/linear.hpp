// Q8_0 matrix products. Lanes are output rows, so a block's scales cost one multiply for a whole register.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

template <class Isa, int Rows>
RAPIDMOE_INLINE void linear_rows(const Panel* panels, const InputBlock* inputs, int blocks, float* out,
                                 int64_t stride) {
  using F32 = typename Isa::F32;
  for (int lane = 0; lane < kPanelRows; lane += Isa::kLanes) {
    F32 totals[Rows] = {};
    for (int block = 0; block < blocks; ++block) {
      const Panel& panel = panels[block];
      typename Isa::SignedSum sums[Rows];
      RAPIDMOE_UNROLL
      for (int quad = 0; quad < kBlock / 4; ++quad) {
        const typename Isa::Signed weights(load<typename Isa::U8>(panel.weights[quad][lane]));
        RAPIDMOE_UNROLL
        for (int row = 0; row < Rows; ++row)
          sums[row].add(weights, Isa::splat(inputs[row * blocks + block].values + 4 * quad));
      }
      // Each pass over the panels fetches its share of the next ones, which follow in memory.
      RAPIDMOE_UNROLL
      for (int at = 0; at < int(sizeof(Panel)) * Isa::kLanes / kPanelRows; at += 64)
        prefetch(reinterpret_cast<const char*>(panels + blocks) +
                 (lane * blocks + block * Isa::kLanes) * (sizeof(Panel) / kPanelRows) + at);
      const F32 scales = Isa::halves(panel.scales + lane);
      RAPIDMOE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const InputBlock& input = inputs[row * blocks + block];
        const F32 exact = __builtin_convertvector(sums[row].result(input.sum), F32);
        totals[row] = Isa::fma(exact, scales * input.scale, totals[row]);
      }
    }
    RAPIDMOE_UNROLL
    for (int row = 0; row < Rows; ++row) store(out + row * stride + lane, totals[row]);
  }
}

template <class Isa>
RAPIDMOE_KERNEL void linear(const Panel* panels, const InputBlock* inputs, int blocks, int rows, float* out,
                            int64_t stride) {
  in_groups<Isa::kBytes == 64 ? 8 : 4>(rows, [&](int row, auto size) {
    linear_rows<Isa, size>(panels, inputs + int64_t(row) * blocks, blocks, out + row * stride, stride);
  });
}

}  // namespace
}  // namespace rapidmoe
