// Holds the kernels that pool tokens into entries, score the entries, and select the best.
#pragma once

#include "rows.hpp"

namespace rapidmoe {
namespace {

// Pools columns [first, first + columns), which are at most one strip, by a softmax over the tokens in each column.
RAPIDMOE_INLINE void pool_gated(const PooledToken* tokens, int count, int first, int columns, float* out) {
  const auto logit = [&](int token, int i) { return tokens[token].gates[first + i] + tokens[token].bias[first + i]; };
  float largest[kStrip];
  for (int i = 0; i < columns; ++i) largest[i] = logit(0, i);
  for (int token = 1; token < count; ++token)
    for (int i = 0; i < columns; ++i) largest[i] = larger(largest[i], logit(token, i));

  float denominators[kStrip] = {};
  float sums[kStrip] = {};
  for (int token = 0; token < count; ++token) {
    RAPIDMOE_LOOP
    for (int i = 0; i < columns; ++i) {
      const float weight = exponential(logit(token, i) - largest[i]);
      denominators[i] += weight;
      sums[i] += weight * tokens[token].values[first + i];
    }
  }
  for (int i = 0; i < columns; ++i) out[first + i] = sums[i] / denominators[i];
}

RAPIDMOE_KERNEL void pool_tokens(const PooledToken* tokens, int count, int columns, float* __restrict out) {
  if (tokens[0].gates) {
    for (int first = 0; first < columns; first += kStrip)
      pool_gated(tokens, count, first, smaller(kStrip, columns - first), out);
    return;
  }
  for (int i = 0; i < columns; ++i) out[i] = 0;
  for (int token = 0; token < count; ++token)
    for (int i = 0; i < columns; ++i) out[i] += tokens[token].values[i];
  for (int i = 0; i < columns; ++i) out[i] /= float(count);
}

// Implements `Kernels::score_entries`. The integer is a float's magnitude with its sign, so the two zeros are equal.
template <class Isa>
RAPIDMOE_KERNEL void score_entries(const FloatStrip* products, const float* weights, int heads, int32_t* scores) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  for (int first = 0; first < kStrip; first += Isa::kLanes) {
    F32 sums{};
    for (int head = 0; head < heads; ++head) {
      const F32 rectified = larger(load<F32>(products[head].values + first), F32{});
      sums = Isa::fma(broadcast<F32>(weights ? weights[head] : 1), rectified, sums);
    }
    const I32 magnitudes = I32(sums) & INT32_MAX;
    store(scores + first, sums < 0 ? -magnitudes : magnitudes);
  }
}

template <class Isa>
RAPIDMOE_INLINE int count_above(const int32_t* scores, int length, int32_t threshold) {
  using I32 = typename Isa::I32;
  I32 counts{};
  int first = 0;
  for (; first + Isa::kLanes <= length; first += Isa::kLanes) counts -= load<I32>(scores + first) > threshold;
  int count = 0;
  for (int lane = 0; lane < Isa::kLanes; ++lane) count += counts[lane];
  for (int i = first; i < length; ++i) count += scores[i] > threshold;
  return count;
}

// Implements `Kernels::select_largest`. It bisects for the lowest threshold that at most `count` scores exceed. That
// takes at most 32 passes, whatever the scores are, and a pass is one comparison for a whole vector, with no branch.
template <class Isa>
RAPIDMOE_KERNEL void select_largest(const int32_t* scores, int length, int count, int32_t* indices) {
  int64_t low = INT32_MIN;
  int64_t threshold = INT32_MAX;
  int above = 0;
  while (low < threshold && above < count) {
    const int64_t middle = (low + threshold) >> 1;
    const int above_middle = count_above<Isa>(scores, length, int32_t(middle));
    if (above_middle > count) {
      low = middle + 1;
    } else {
      threshold = middle;
      above = above_middle;
    }
  }

  // The earliest scores that equal the threshold make up the number.
  int ties_wanted = count - above;
  int taken = 0;
  for (int i = 0; taken < count; ++i) {
    const bool is_tie = scores[i] == threshold;
    indices[taken] = i;
    taken += (scores[i] > threshold) | (is_tie & (ties_wanted > 0));
    ties_wanted -= is_tie;
  }
}

}  // namespace
}  // namespace rapidmoe
