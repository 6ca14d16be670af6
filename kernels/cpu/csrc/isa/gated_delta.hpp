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

void decay_channels(const float* a, const float* dt_bias, float decay_rate, float lower_bound, const float* key,
                    int count, float* __restrict decays, float* __restrict decayed_key) {
  for (int i = 0; i < count; ++i) {
    decays[i] = exponential(lower_bound / (1 + exponential(decay_rate * (a[i] + dt_bias[i]))));
    decayed_key[i] = decays[i] * key[i];
  }
}

// Runs the delta rule on as many columns of a tile as the registers can serve at once. With `ByChannel`, each row of
// the state has its own decay.
template <class Isa, bool ByChannel>
struct StateColumns {
  using F32 = typename Isa::F32;
  static constexpr int kVectors = Isa::kLanes > 4 ? kStateColumns / Isa::kLanes : 4;
  static constexpr int kCount = kVectors * Isa::kLanes;

  float* state;
  int key_dim;
  int column;                   // This is where they begin in a token's value and output.
  F32 recalled[kVectors] = {};  // This holds the next token's key times the state.

  // Returns what a token reads the state with, before that has decayed. A head's one decay is applied to the result.
  static RAPIDMOE_INLINE const float* recalling_key(const DeltaToken& token) {
    return ByChannel ? token.decayed_key : token.key;
  }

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
    const float *query = token.query, *key = token.key, *channel_decays = token.channel_decays;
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
      const F32 row_decay = ByChannel ? broadcast<F32>(channel_decays[row]) : decay;
      RAPIDMOE_UNROLL
      for (int part = 0; part < kVectors; ++part) {
        float* cell = state + row * kStateColumns + part * Isa::kLanes;
        cells[part] = Isa::fma(key_element, corrections[part], row_decay * load<F32>(cell));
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

template <class Columns>
RAPIDMOE_APART void recur_on_tile(const DeltaToken* tokens, int count, int key_dim, int column, float* tile) {
  for (int first = 0; first < kStateColumns; first += Columns::kCount) {
    Columns columns{.state = tile + first, .key_dim = key_dim, .column = column + first};
    columns.recall(Columns::recalling_key(tokens[0]));
    // The last token has no successor, so it recalls its own key, and the result is not used.
    for (int i = 0; i < count; ++i)
      columns.update(tokens[i], Columns::recalling_key(tokens[smaller(i + 1, count - 1)]));
  }
}

// Takes one tile [key_dim, kStateColumns] of a head's state through `count` tokens, and writes their outputs. The
// tile's first column is `column` of the head.
template <class Isa>
void delta_rule(const DeltaToken* tokens, int count, int key_dim, int column, float* tile) {
  if (tokens[0].channel_decays)
    recur_on_tile<StateColumns<Isa, true>>(tokens, count, key_dim, column, tile);
  else
    recur_on_tile<StateColumns<Isa, false>>(tokens, count, key_dim, column, tile);
}

}  // namespace
}  // namespace rapidmoe
