// Holds the kernels that work along one row of floats. Most are plain loops, which the compiler vectorizes for each
// instruction set.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// Sums keep 16 partial sums on every instruction set, so the order of additions is the same on all.
constexpr int kPartials = 16;

// Returns element(0) + ... + element(count - 1).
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

// Returns the integer that adding kRounder left in a float.
RAPIDMOE_INLINE int32_t integer_in(float rounded) {
  return int32_t(__builtin_bit_cast(uint32_t, rounded) - __builtin_bit_cast(uint32_t, kRounder));
}

// Returns e^x, to within about 2e-7 of its size. It saturates at |x| = 60, so that no product with it is subnormal,
// which is slow. The limit is applied to the bits: on floats, the compiler makes three branches and computes them all.
RAPIDMOE_INLINE float exponential(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  const uint32_t limit = __builtin_bit_cast(uint32_t, 60.0f);
  x = __builtin_bit_cast(float, smaller(bits & 0x7FFFFFFF, limit) | (bits & 0x80000000));
  // With n the integer nearest to x / ln 2, e^x is 2^n e^r. ln 2 comes in two parts, so that r stays precise.
  const float rounded = x * 1.44269504f + kRounder;
  const float n = rounded - kRounder;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  const uint32_t power_of_two = uint32_t(integer_in(rounded) + 127) << 23;
  return series * __builtin_bit_cast(float, power_of_two);
}

// Rounds to int8 with one scale. The largest magnitude is found on the bit patterns, where NaN is the largest of all,
// because a NaN must reach the scale. It is taken to be `at_least` if that is more.
RAPIDMOE_INLINE Rounded round_inline(const float* __restrict x, int count, int8_t* __restrict out, float at_least = 0) {
  int32_t largest_bits = __builtin_bit_cast(int32_t, at_least);
  RAPIDMOE_LOOP
  for (int i = 0; i < count; ++i) largest_bits = larger(largest_bits, __builtin_bit_cast(int32_t, x[i]) & 0x7FFFFFFF);
  const float largest = __builtin_bit_cast(float, largest_bits);
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  int32_t sum = 0;
  int32_t magnitude = 0;
  RAPIDMOE_LOOP
  for (int i = 0; i < count; ++i) {
    const int32_t value = smaller(larger(integer_in(x[i] * inverse + kRounder), -127), 127);
    out[i] = int8_t(value);
    sum += value;
    magnitude += larger(value, -value);
  }
  return {.scale = largest / 127, .sum = sum, .magnitude = magnitude};
}

Rounded round_to_int8(const float* x, int count, int8_t* out) { return round_inline(x, count, out); }

// Returns the magnitude that must round to 127 if no pair of a sub-block's values is to exceed kLargestPair. Rounding
// can add 1 to a pair.
RAPIDMOE_INLINE float magnitude_for_pairs(const float* x) {
  int32_t largest_bits = 0;
  RAPIDMOE_LOOP
  for (int pair = 0; pair < kSubBlock / 2; ++pair)
    largest_bits = larger(largest_bits, __builtin_bit_cast(int32_t, x[2 * pair] + x[2 * pair + 1]) & 0x7FFFFFFF);
  return __builtin_bit_cast(float, largest_bits) * (127.f / (kLargestPair - 1));
}

// Rounds floats to int8, as a matrix of integer levels takes its inputs.
RAPIDMOE_KERNEL void round_inputs(InputFormat format, const float* x, int sub_blocks, RoundedInputs* out) {
  for (int s = 0; s < sub_blocks; ++s, x += kSubBlock) {
    const auto round_group = [&](int group, auto size, float at_least) {
      const Rounded rounded = round_inline(x + group * size, size, out[s].values + group * size, at_least);
      out[s].scales[group] = rounded.scale;
      out[s].sums[group] = rounded.sum;
    };
    if (format == InputFormat::rounded_by_halves) {
      for (int half = 0; half < 2; ++half) round_group(half, Constant<kSubBlock / 2>{}, 0);
    } else {
      round_group(0, Constant<kSubBlock>{}, format == InputFormat::rounded_by_pairs ? magnitude_for_pairs(x) : 0);
    }
  }
}

// Adds up an array, to measure the memory's bandwidth. It reads the two halves side by side, since no other number of
// streams measured clearly faster.
template <class Isa>
uint32_t sum_words(const uint32_t* words, int count) {
  using U32 = typename Isa::U32;
  const int half = count / (2 * Isa::kLanes) * Isa::kLanes;
  U32 sums{};
  for (const uint32_t* at = words; at < words + half; at += Isa::kLanes) {
    prefetch(at + kStreamAhead / 4);
    prefetch(at + half + kStreamAhead / 4);
    sums += load<U32>(at) + load<U32>(at + half);
  }
  uint32_t sum = 0;
  for (int lane = 0; lane < Isa::kLanes; ++lane) sum += sums[lane];
  for (int i = 2 * half; i < count; ++i) sum += words[i];
  return sum;
}

// Multiplies a matrix by x. It takes a few rows at a time, so that no addition or read waits for the one before.
template <class Isa>
RAPIDMOE_KERNEL void dots(const float* x, const float* matrix, int rows, int count, float* out) {
  using F32 = typename Isa::F32;
  constexpr int kLoads = kPartials / Isa::kLanes;
  in_groups<4>(rows, [&](int first, auto size) {
    F32 sums[size.value][kLoads] = {};
    for (int64_t column = 0; column + kPartials <= count; column += kPartials) {
      RAPIDMOE_UNROLL
      for (int i = 0; i < size.value * kLoads; ++i) {
        const int row = i / kLoads;
        const int part = i % kLoads;
        const int64_t element = column + part * Isa::kLanes;
        const float* weights = matrix + int64_t(first + row) * count + element;
        if (i == 0) prefetch(weights + size.value * count);  // That is the row after this group.
        sums[row][part] += load<F32>(x + element) * load<F32>(weights);
      }
    }
    float partials[size.value][kPartials];
    RAPIDMOE_UNROLL
    for (int i = 0; i < size.value * kLoads; ++i) {
      const int row = i / kLoads;
      const int part = i % kLoads;
      store(partials[row] + part * Isa::kLanes, sums[row][part]);
    }
    for (int row = first; row < first + size.value; ++row) {
      out[row] = sum_of(kPartials, [&](int i) { return partials[row - first][i]; });
      for (int i = count / kPartials * kPartials; i < count; ++i) out[row] += x[i] * matrix[int64_t(row) * count + i];
    }
  });
}

void add_scaled(const float* x, const float* y, float scale, int count, float* out) {
  for (int i = 0; i < count; ++i) out[i] = x[i] + scale * y[i];
}

// Adds up a few rows, each times its factor, in one pass. The sums of some columns stay in registers for all the rows.
template <class Isa>
RAPIDMOE_KERNEL void weighted_sum(const float* const* terms, const float* factors, int term_count, int count,
                                  float* out) {
  using F32 = typename Isa::F32;
  const int vectors = count / Isa::kLanes;
  in_groups<4>(vectors, [&](int first, auto size) {
    F32 sums[size.value] = {};
    for (int term = 0; term < term_count; ++term) {
      RAPIDMOE_UNROLL
      for (int i = 0; i < size.value; ++i)
        sums[i] += factors[term] * load<F32>(terms[term] + (first + i) * Isa::kLanes);
    }
    RAPIDMOE_UNROLL
    for (int i = 0; i < size.value; ++i) store(out + (first + i) * Isa::kLanes, sums[i]);
  });
  for (int i = vectors * Isa::kLanes; i < count; ++i) {
    float sum = 0;
    for (int term = 0; term < term_count; ++term) sum += factors[term] * terms[term][i];
    out[i] = sum;
  }
}

void rms_norm(const float* x, const float* weight, float eps, int count, float* out) {
  const float mean_square = sum_of(count, [=](int i) { return x[i] * x[i]; }) / float(count);
  const float inverse = 1 / __builtin_sqrtf(mean_square + eps);
  for (int i = 0; i < count; ++i) out[i] = x[i] * inverse * weight[i];
}

void layer_norm(const float* x, const float* weight, const float* bias, float eps, int count, float* out) {
  const float mean = sum_of(count, [=](int i) { return x[i]; }) / float(count);
  const float variance = sum_of(count, [=](int i) { return (x[i] - mean) * (x[i] - mean); }) / float(count);
  const float inverse = 1 / __builtin_sqrtf(variance + eps);
  for (int i = 0; i < count; ++i) out[i] = (x[i] - mean) * inverse * weight[i] + bias[i];
}

// Flips signs, and then applies the orthonormal Hadamard matrix of 4^Power values. The inverse flips the signs last.
template <int Power>
RAPIDMOE_INLINE void rotate_block(const float* x, const float* signs, bool inverse, float* out) {
  constexpr int kRoot = 1 << Power;
  constexpr int kSize = kRoot * kRoot;
  constexpr int kHalf = kSize / 2;
  // All passes use the same butterfly, because each also rotates the index's bits by one position.
  alignas(64) float passes[2][kSize];
  for (int i = 0; i < kSize; ++i) passes[0][i] = x[i] * (inverse ? 1 : signs[i]);
  RAPIDMOE_UNROLL
  for (int pass = 0; pass < 2 * Power; ++pass) {
    const float* from = passes[pass % 2];
    float* to = passes[1 - pass % 2];
    for (int i = 0; i < kHalf; ++i) {
      to[2 * i] = from[i] + from[i + kHalf];
      to[2 * i + 1] = from[i] - from[i + kHalf];
    }
  }
  for (int i = 0; i < kSize; ++i) out[i] = passes[0][i] * (inverse ? signs[i] : 1) / kRoot;
}

// Rotates each block of 256, and what is left in blocks of 64.
void rotate(const float* x, const float* signs, bool inverse, int count, float* out) {
  static_assert(kRotationBlock == 1 << 2 * 4 && kTailBlock == 1 << 2 * 3);
  int first = 0;
  for (; first + kRotationBlock <= count; first += kRotationBlock)
    rotate_block<4>(x + first, signs + first, inverse, out + first);
  for (; first < count; first += kTailBlock) rotate_block<3>(x + first, signs + first, inverse, out + first);
}

// Calls body(i, gate, logit, up) for each element, whose activation is gate x sigmoid(logit) x up. A NaN stays a NaN.
// For plain SwiGLU, it runs a loop that has no clamps.
template <class Body>
RAPIDMOE_INLINE void for_factors(const float* gates, const float* ups, Activation activation, int count,
                                 const Body& body) {
  const auto [limit, alpha, up_offset] = activation;
  if (limit == Activation::kNoLimit && alpha == 1 && up_offset == 0) {
    for (int i = 0; i < count; ++i) body(i, gates[i], gates[i], ups[i]);
  } else {
    for (int i = 0; i < count; ++i) {
      const float gate = smaller(gates[i], limit);
      body(i, gate, alpha * gate, larger(smaller(ups[i], limit), -limit) + up_offset);
    }
  }
}

RAPIDMOE_KERNEL void activate(const float* gates, const float* ups, Activation activation, int count, float* out) {
  for_factors(gates, ups, activation, count,
              [=](int i, float gate, float logit, float up) { out[i] = gate / (1 + exponential(-logit)) * up; });
}

void sigmoid_gate(const float* y, const float* gate, int count, float* out) {
  for (int i = 0; i < count; ++i) out[i] = y[i] / (1 + exponential(-gate[i]));
}

// Computes the rough activations of one expert, and the scores that `ExpertOps.score_vectors` defines.
RAPIDMOE_KERNEL void score(const float* gates, const float* ups, const Roughness& roughness, int count,
                           float* __restrict activations, float* __restrict gate_scores, float* __restrict up_scores,
                           float* __restrict down_scores) {
  const Roughness expert = roughness;  // The compiler can see that no store changes a copy.
  for_factors(gates, ups, expert.activation, count, [&](int i, float gate, float logit, float up) {
    const float sigmoid = 1 / (1 + exponential(-logit));
    const float slope = 1 + larger(logit * (1 - sigmoid), 0.f);
    const float product = gate * up;
    const float gate_noise = expert.noise * expert.gate_up_scales[2 * i] * expert.gate_up_scales[2 * i];
    const float up_noise = expert.noise * expert.gate_up_scales[2 * i + 1] * expert.gate_up_scales[2 * i + 1];
    const float from_gate = gate_noise * up * up;
    const float from_up = up_noise * gate * gate;
    const float common = expert.weight * expert.down_scales[i] * sigmoid;
    activations[i] = expert.gain * sigmoid * product;
    gate_scores[i] = common * slope * __builtin_sqrtf(from_gate);
    up_scores[i] = common * __builtin_sqrtf(from_up + kBaseError * gate_noise * up_noise);
    down_scores[i] = common * __builtin_sqrtf(product * product + kBaseError * (from_gate + from_up));
  });
}

}  // namespace
}  // namespace rapidmoe
