// Computes the gated delta rule and the convolution before it. Lanes are channels or columns, so no sum crosses lanes.
#pragma once

#include "rows.hpp"

namespace rapidmoe {
namespace {

// Computes out = silu(the sum over taps of inputs[tap] x weight[tap]), for `count` channels. The taps' weights are
// `weight_stride` apart.
void convolve(const float* const* inputs, const float* weight, int64_t weight_stride, int taps, int count,
              float* __restrict out) {
  for (int i = 0; i < count; ++i) out[i] = inputs[0][i] * weight[i];
  for (int tap = 1; tap < taps; ++tap) {
    const float* input = inputs[tap];
    const float* factors = weight + tap * weight_stride;
    for (int i = 0; i < count; ++i) out[i] += input[i] * factors[i];
  }
  for (int i = 0; i < count; ++i) out[i] = out[i] / (1 + exponential(-out[i]));
}

void l2_norm(const float* x, float eps, float gain, int count, float* __restrict out) {
  const float factor = gain / __builtin_sqrtf(sum_of(count, [=](int i) { return x[i] * x[i]; }) + eps);
  for (int i = 0; i < count; ++i) out[i] = x[i] * factor;
}

// Runs the delta rule on as many columns of a tile as the registers can serve at once.
template <class Isa>
struct StateColumns {
  using F32 = typename Isa::F32;
  static constexpr int kVectors = Isa::kLanes > 4 ? kStateColumns / Isa::kLanes : 4;
  static constexpr int kCount = kVectors * Isa::kLanes;

  float* state;
  int key_dim;
  int column;                   // This is where they begin in a token's value and output.
  F32 recalled[kVectors] = {};  // This holds the next token's key times the state.

  // Adds key x state to `recalled`, which gives what the state now holds for that key.
  RAPIDMOE_INLINE void recall(const float* key) {
    for (int row = 0; row < key_dim; ++row) {
      RAPIDMOE_UNROLL
      for (int part = 0; part < kVectors; ++part) {
        const float* cell = state + row * kStateColumns + part * Isa::kLanes;
        if (part * Isa::kBytes % 64 == 0) prefetch(reinterpret_cast<const char*>(cell) + kStreamAhead);
        recalled[part] = Isa::fma(broadcast<F32>(key[row]), load<F32>(cell), recalled[part]);
      }
    }
  }

  // Applies one token. The same pass does `recall` for `next_key`, with the same operations in the same order. So a
  // prompt reads the state once a token, and its bits do not depend on where it is cut.
  RAPIDMOE_INLINE void update(const DeltaToken& token, const float* next_key) {
    const F32 decay = broadcast<F32>(token.decay);
    const float *query = token.query, *key = token.key;
    F32 corrections[kVectors], outputs[kVectors] = {};
    RAPIDMOE_UNROLL
    for (int part = 0; part < kVectors; ++part) {
      const F32 value = load<F32>(token.value + column + part * Isa::kLanes);
      corrections[part] = (value - decay * recalled[part]) * token.beta;
      recalled[part] = F32{};
    }
    for (int row = 0; row < key_dim; ++row) {
      F32 cells[kVectors];
      const F32 key_element = broadcast<F32>(key[row]);
      RAPIDMOE_UNROLL
      for (int part = 0; part < kVectors; ++part) {
        float* cell = state + row * kStateColumns + part * Isa::kLanes;
        cells[part] = Isa::fma(key_element, corrections[part], decay * load<F32>(cell));
        store(cell, cells[part]);
      }
      RAPIDMOE_UNROLL
      for (int part = 0; part < kVectors; ++part)
        outputs[part] = Isa::fma(broadcast<F32>(query[row]), cells[part], outputs[part]);
      RAPIDMOE_UNROLL
      for (int part = 0; part < kVectors; ++part)
        recalled[part] = Isa::fma(broadcast<F32>(next_key[row]), cells[part], recalled[part]);
    }
    RAPIDMOE_UNROLL
    for (int part = 0; part < kVectors; ++part) store(token.out + column + part * Isa::kLanes, outputs[part]);
  }
};

// Takes one tile [key_dim, kStateColumns] of a head's state through `count` tokens, and writes their outputs. The
// tile's first column is `column` of the head.
template <class Isa>
RAPIDMOE_KERNEL void delta_rule(const DeltaToken* tokens, int count, int key_dim, int column, float* tile) {
  for (int first = 0; first < kStateColumns; first += StateColumns<Isa>::kCount) {
    StateColumns<Isa> columns{.state = tile + first, .key_dim = key_dim, .column = column + first};
    columns.recall(tokens[0].key);
    // The last token has no successor, so it recalls its own key, and the result is not used.
    for (int i = 0; i < count; ++i) columns.update(tokens[i], tokens[smaller(i + 1, count - 1)].key);
  }
}

}  // namespace
}  // namespace rapidmoe
