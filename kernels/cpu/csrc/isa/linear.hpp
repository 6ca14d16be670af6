// Q8_0 matrix products. Lanes are output rows, so a block's scales cost one multiply for a whole register.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// One row takes a panel's registers side by side, so that reading never pauses. More rows take one at a time.
template <class Isa, int Rows>
RAPIDMOE_INLINE void linear_rows(const Panel* panels, const InputBlock* inputs, int blocks, float* out,
                                 int64_t stride) {
  using F32 = typename Isa::F32;
  constexpr int kParts = Rows == 1 ? kPanelRows / Isa::kLanes : 1;
  for (int first = 0; first < kPanelRows; first += kParts * Isa::kLanes) {
    F32 totals[kParts][Rows] = {};
    for (int block = 0; block < blocks; ++block) {
      const Panel& panel = panels[block];
      RAPIDMOE_UNROLL
      for (int at = 0; at < int(sizeof(Panel)); at += 64)
        if (first == 0) prefetch(reinterpret_cast<const char*>(&panel) + kStreamAhead + at);
      RAPIDMOE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int lane = first + part * Isa::kLanes;
        typename Isa::SignedSum sums[Rows];
        RAPIDMOE_UNROLL
        for (int quad = 0; quad < kBlock / 4; ++quad) {
          const typename Isa::Signed weights(load<typename Isa::U8>(panel.weights[quad][lane]));
          RAPIDMOE_UNROLL
          for (int row = 0; row < Rows; ++row)
            sums[row].add(weights, Isa::splat(inputs[row * blocks + block].values + 4 * quad));
        }
        const F32 scales = Isa::halves(panel.scales + lane);
        RAPIDMOE_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const InputBlock& input = inputs[row * blocks + block];
          const F32 exact = __builtin_convertvector(sums[row].result(input.sum), F32);
          totals[part][row] = Isa::fma(exact, scales * input.scale, totals[part][row]);
        }
      }
    }
    RAPIDMOE_UNROLL
    for (int i = 0; i < kParts * Rows; ++i)
      store(out + i % Rows * stride + first + i / Rows * Isa::kLanes, totals[i / Rows][i % Rows]);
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
