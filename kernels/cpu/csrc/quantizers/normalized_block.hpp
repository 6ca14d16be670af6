// Holds what the importance-weighted quantizers share. docs/internals/bundle.md describes the fields that they write.
//
// Each finds good real-valued scales and rounds them to the format's integers. It then alternates between trying the
// neighbouring integers with fresh levels, and refitting the block's fp16 scales by least squares.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace rapidmoe::quantizers {

// The K and IQ types have superblocks of 256 weights. IQ1_M has a scale for each group of 16.
constexpr int kSuperblock = 256;
constexpr int kGroup = 16;
constexpr int kSuperblockGroups = kSuperblock / kGroup;

constexpr uint32_t kExponentBiasGap = (127 - 15) << 23;  // between float32 and fp16

// Returns the bits of the nearest fp16 value that is finite and not negative.
inline uint16_t to_half(float scale) {
  const float value = std::clamp(scale, 0.f, 65504.f);
  if (value < 0x1p-14f) return uint16_t(std::lrint(value * 0x1p24f));
  return uint16_t((std::bit_cast<uint32_t>(value) - kExponentBiasGap + 0x1000) >> 13);
}

// Holds one superblock, divided by its largest magnitude so that no square underflows.
struct NormalizedBlock {
  float x[kSuperblock];  // the weights
  float w[kSuperblock];  // how much each one's squared error counts
  float magnitude = 0;   // what the weights were divided by

  // Large weights count for more than their importance alone says, which keeps the fit from shrinking them. A larger
  // `evenness` weakens that.
  NormalizedBlock(const float* weights, const float* importance, float evenness) {
    for (int i = 0; i < kSuperblock; ++i) magnitude = std::max(magnitude, std::abs(weights[i]));
    if (magnitude < 1e-20f) magnitude = 1;  // No fp16 scale can reach such weights.
    float mean_square = 0;
    for (int i = 0; i < kSuperblock; ++i) {
      x[i] = weights[i] / magnitude;
      mean_square += x[i] * x[i] / kSuperblock;
    }
    for (int i = 0; i < kSuperblock; ++i) w[i] = importance[i] * std::sqrt(evenness * mean_square + x[i] * x[i]);
  }

  // Returns the fp16 bits that store a scale of the normalized weights.
  uint16_t half_bits(float scale) const { return to_half(scale * magnitude); }

  // Returns the nearest scale that fp16 can store.
  float storable(float scale) const {
    const uint32_t bits = half_bits(scale);
    const bool subnormal = bits < 0x400;
    return (subnormal ? float(bits) * 0x1p-24f : std::bit_cast<float>((bits << 13) + kExponentBiasGap)) / magnitude;
  }
};

// Returns a / b, or 0 if b is too small to divide by.
inline float ratio(float a, float b) { return b > 1e-30f ? a / b : 0; }

// Returns the nearest integer from 0 to `top`. It is written so that loops over it vectorise without SSE4.
inline float nearest_level(float x, float top) {
  x = x > 0 ? x : 0;
  return ((x < top ? x : top) + 0x1p23f) - 0x1p23f;
}

}  // namespace rapidmoe::quantizers
