// Kernels over one row of floats. Most are plain loops, which the compiler vectorises for each instruction set.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// Sums keep 16 partial sums on every instruction set, so the order of additions is the same on all.
constexpr int kPartials = 16;
template <class Element>
RAPIDMOE_INLINE float sum_of(int count, const Element& element) {
  float partials[kPartials] = {};
  int first = 0;
  for (; first + kPartials <= count; first += kPartials) {
    RAPIDMOE_LOOP
    for (int i = 0; i < kPartials; ++i) partials[i] += element(first + i);
  }
  for (int i = 0; first + i < count; ++i) partials[i] += element(first + i);
  RAPIDMOE_UNROLL
  for (int half = kPartials / 2; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) partials[i] += partials[i + half];
  return partials[0];
}

// Adding this leaves the nearest integer in the low bits of a float's mantissa.
constexpr float kRounder = 0x1.8p23f;
RAPIDMOE_INLINE int32_t integer_in(float rounded) {
  return int32_t(__builtin_bit_cast(uint32_t, rounded) - 0x4B400000u);
}

// e^x to about 2e-7. It saturates at |x| = 60, so that no product with it is subnormal, which is slow. The limit is
// applied to the bits: on floats, the compiler turns it into three branches and computes them all.
RAPIDMOE_INLINE float exponential(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x), limit = __builtin_bit_cast(uint32_t, 60.0f);
  x = __builtin_bit_cast(float, smaller(bits & 0x7FFFFFFF, limit) | (bits & 0x80000000));
  const float rounded = x * 1.44269504f + kRounder, twos = rounded - kRounder;
  const float r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
  const float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  const uint32_t power = uint32_t(integer_in(rounded) + 127) << 23;
  return series * __builtin_bit_cast(float, power);
}

// The largest magnitude is found on the bit patterns, where NaN is largest of all: it must reach the scale.
RAPIDMOE_INLINE Rounded round_inline(const float* __restrict x, int count, int8_t* __restrict out) {
  int32_t top = 0;
  RAPIDMOE_LOOP
  for (int i = 0; i < count; ++i) top = larger(top, __builtin_bit_cast(int32_t, x[i]) & 0x7FFFFFFF);
  const float largest = __builtin_bit_cast(float, top), inverse = largest > 1e-30f ? 127 / largest : 0;
  int32_t sum = 0, magnitude = 0;
  RAPIDMOE_LOOP
  for (int i = 0; i < count; ++i) {
    const int32_t value = smaller(larger(integer_in(x[i] * inverse + kRounder), -127), 127);
    out[i] = int8_t(value);
    sum += value;
    magnitude += larger(value, -value);
  }
  return {largest / 127, sum, magnitude};
}

Rounded round_to_int8(const float* x, int count, int8_t* out) { return round_inline(x, count, out); }

void round_blocks(const float* x, int blocks, InputBlock* out) {
  for (int block = 0; block < blocks; ++block) {
    const Rounded rounded = round_inline(x + block * kBlock, kBlock, out[block].values);
    out[block].scale = rounded.scale;
    out[block].sum = rounded.sum;
  }
}

void round_groups(const float* x, int groups, InputGroup* out) {
  for (int group = 0; group < groups; ++group) {
    const Rounded rounded = round_inline(x + group * kGroup, kGroup, out[group].values);
    out[group].scale = rounded.scale;
    out[group].scaled_sum = rounded.scale * float(rounded.sum);
  }
}

// Two halves side by side. No other number of streams measured clearly faster.
template <class Isa>
uint32_t sum_words(const uint32_t* words, int count) {
  using U32 = typename Isa::U32;
  const int half = count / (2 * Isa::kLanes) * Isa::kLanes;
  U32 sums{};
  for (const uint32_t* at = words; at < words + half; at += Isa::kLanes) {
    prefetch(at + kStreamAhead / 4), prefetch(at + half + kStreamAhead / 4);
    sums += load<U32>(at) + load<U32>(at + half);
  }
  uint32_t sum = 0;
  for (int lane = 0; lane < Isa::kLanes; ++lane) sum += sums[lane];
  for (int i = 2 * half; i < count; ++i) sum += words[i];
  return sum;
}

// A few rows at a time, so that neither an addition nor a read waits for the one before.
template <class Isa>
RAPIDMOE_KERNEL void dots(const float* x, const float* matrix, int rows, int count, float* out) {
  using F32 = typename Isa::F32;
  constexpr int kLoads = kPartials / Isa::kLanes;
  in_groups<4>(rows, [&](int first, auto size) {
    F32 sums[size.value][kLoads] = {};
    for (int64_t column = 0; column + kPartials <= count; column += kPartials) {
      RAPIDMOE_UNROLL
      for (int i = 0; i < size.value * kLoads; ++i) {
        const int64_t at = column + i % kLoads * Isa::kLanes;
        const float* row = matrix + int64_t(first + i / kLoads) * count;
        if (i == 0) prefetch(row + size.value * count + at);  // the row that follows
        sums[i / kLoads][i % kLoads] += load<F32>(x + at) * load<F32>(row + at);
      }
    }
    float partials[size.value][kPartials];
    RAPIDMOE_UNROLL
    for (int i = 0; i < size.value * kLoads; ++i)
      store(partials[i / kLoads] + i % kLoads * Isa::kLanes, sums[i / kLoads][i % kLoads]);
    for (int row = first; row < first + size.value; ++row) {
      out[row] = sum_of(kPartials, [&](int i) { return partials[row - first][i]; });
      for (int i = count / kPartials * kPartials; i < count; ++i) out[row] += x[i] * matrix[int64_t(row) * count + i];
    }
  });
}

void add_scaled(const float* x, const float* y, float scale, int count, float* out) {
  for (int i = 0; i < count; ++i) out[i] = x[i] + scale * y[i];
}

void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
  const float inverse = 1 / __builtin_sqrtf(sum_of(count, [=](int i) { return x[i] * x[i]; }) / float(count) + eps);
  for (int i = 0; i < count; ++i) out[i] = x[i] * inverse * weight[i];
}

// Signs, then Hadamard blocks; the inverse does the same in the other order.
void rotate(const float* x, const float* signs, bool inverse, int count, float* out) {
  constexpr int kHalf = kRotationBlock / 2;
  for (int first = 0; first < count; first += kRotationBlock) {
    // Eight passes of one butterfly, each of which also rotates the index's bits by one place.
    alignas(64) float passes[2][kRotationBlock];
    for (int i = 0; i < kRotationBlock; ++i) passes[0][i] = x[first + i] * (inverse ? 1 : signs[first + i]);
    RAPIDMOE_UNROLL
    for (int pass = 0; pass < 8; ++pass) {
      const float* from = passes[pass % 2];
      float* to = passes[1 - pass % 2];
      for (int i = 0; i < kHalf; ++i) to[2 * i] = from[i] + from[i + kHalf], to[2 * i + 1] = from[i] - from[i + kHalf];
    }
    for (int i = 0; i < kRotationBlock; ++i) out[first + i] = passes[0][i] * (inverse ? signs[first + i] : 1) / 16;
  }
}

void activate(const float* gate, const float* up, int count, float* out) {
  for (int i = 0; i < count; ++i) out[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
}

void sigmoid_gate(const float* y, const float* gate, int count, float* out) {
  for (int i = 0; i < count; ++i) out[i] = y[i] / (1 + exponential(-gate[i]));
}

void score(const float* gate, const float* up, const Roughness& of, int count, float* __restrict activations,
           float* __restrict scores) {
  for (int i = 0; i < count; ++i) {
    const float open = 1 / (1 + exponential(-gate[i])), product = gate[i] * up[i];
    const float by_gate = of.gate_up_scales[2 * i] * up[i], by_up = of.gate_up_scales[2 * i + 1] * gate[i];
    const float doubt = of.noise * (by_gate * by_gate + by_up * by_up);
    activations[i] = of.gain * open * product;
    scores[i] = of.weight * of.down_scales[i] * open * __builtin_sqrtf(product * product + doubt);
  }
}

}  // namespace
}  // namespace rapidmoe
