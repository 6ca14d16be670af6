// Rounds floats to the forms in which the caches hold them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels.hpp"

namespace rapidmoe {

// Returns the bits of the nearest bf16, with ties to even.
inline uint16_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Rounds 32 elements to int8. They share one scale, which maps the largest magnitude to 127.
inline ByteBlock to_byte_block(const float* elements) {
  float largest = 0;
  // A maximum drops a NaN, so the product with zero carries it into the scale.
  for (int i = 0; i < kStrip; ++i) largest = std::max(largest, std::abs(elements[i])) + elements[i] * 0;
  ByteBlock block;
  block.scale = to_bf16(largest / 127);
  const float scale = std::bit_cast<float>(uint32_t(block.scale) << 16);
  const float inverse = scale > 1e-30f ? 1 / scale : 0;
  for (int i = 0; i < kStrip; ++i) block.values[i] = int8_t(std::clamp(std::lrint(elements[i] * inverse), -127l, 127l));
  return block;
}

}  // namespace rapidmoe
