// The converter's codebook search, with error feedback inside a tile. Lanes are rows.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// Replaces x by the nearest code's weights. Returns the code: its entry, and a flip bit per weight from bit 4 up.
//
// The best flips for an entry make every product with x positive. If that takes an odd number of them, which the
// format cannot say, the smallest product stays negative.
template <class Isa, int Dims>
RAPIDMOE_INLINE typename Isa::I32 nearest_code(const float (&book)[kEntries][Dims], typename Isa::F32 (&x)[Dims]) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  const auto magnitude = [](F32 v) { return F32(I32(v) & 0x7FFFFFFF); };
  F32 best = broadcast<F32>(-__builtin_inff());
  I32 code{};
  for (int entry = 0; entry < kEntries; ++entry) {
    F32 score{}, least = broadcast<F32>(__builtin_inff());
    I32 odd{};
    RAPIDMOE_UNROLL
    for (int d = 0; d < Dims; ++d) {
      const F32 product = x[d] * book[entry][d];
      score += magnitude(product) - book[entry][d] * book[entry][d] / 2;
      least = smaller(least, magnitude(product));
      odd ^= I32(product);
    }
    score -= F32(I32(least + least) & (odd >> 31));
    code = score > best ? entry + I32{} : code;
    best = larger(best, score);
  }

  F32 weights[Dims], least = broadcast<F32>(__builtin_inff());
  I32 flips{}, odd{}, weakest{};
  RAPIDMOE_UNROLL
  for (int d = 0; d < Dims; ++d) {
    float gathered[Isa::kLanes];
    for (int lane = 0; lane < Isa::kLanes; ++lane) gathered[lane] = book[code[lane]][d];
    weights[d] = load<F32>(gathered);
    const F32 product = x[d] * weights[d];
    flips |= (I32(product) >> 31) & (16 << d);
    odd ^= I32(product);
    weakest = magnitude(product) < least ? (16 << d) + I32{} : weakest;
    least = smaller(least, magnitude(product));
  }
  flips ^= weakest & (odd >> 31);
  RAPIDMOE_UNROLL
  for (int d = 0; d < Dims; ++d) x[d] = (flips & (16 << d)) != 0 ? -weights[d] : weights[d];
  return code | flips;
}

// Codes one tile of kSearchRows rows. `targets`, `chosen` and `errors` are [weight][row], `stride` apart, with the
// weights in search order: those of code 0, then those of code 1. `codes` is [row][tile bytes].
//
// `feedback` is [from][to] in the same order, or null: each target first loses feedback[from][to] x the error of
// every earlier weight.
template <class Isa, int Dims>
void search_tile(const Codebook& codebook, const float* targets, int64_t stride, const float* feedback, uint8_t* codes,
                 float* chosen, float* errors) {
  using F32 = typename Isa::F32;
  constexpr int kWeights = tile_weights(Dims), kParts = kSearchRows / Isa::kLanes;
  float book[kEntries][Dims];
  for (int i = 0; i < kEntries * Dims; ++i)
    book[i / Dims][i % Dims] = float(2 * codebook.levels[i % Dims][i / Dims] - kTopLevel);
  __builtin_memset(codes, 0, kSearchRows * tile_bytes(Dims));

  F32 missed[kWeights][kParts];
  for (int at = 0; at < kTileCodes; ++at) {
    F32 x[kParts][Dims];
    RAPIDMOE_UNROLL
    for (int i = 0; i < kParts * Dims; ++i)
      x[i / Dims][i % Dims] = load<F32>(targets + (at * Dims + i % Dims) * stride + i / Dims * Isa::kLanes);
    for (int from = 0; feedback && from < at * Dims; ++from) {
      RAPIDMOE_UNROLL
      for (int i = 0; i < kParts * Dims; ++i) {
        const F32 factor = broadcast<F32>(feedback[from * kWeights + at * Dims + i % Dims]);
        x[i / Dims][i % Dims] = Isa::fma(-missed[from][i / Dims], factor, x[i / Dims][i % Dims]);
      }
    }
    RAPIDMOE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      F32 weights[Dims];
      for (int d = 0; d < Dims; ++d) weights[d] = x[part][d];
      const auto code = nearest_code<Isa, Dims>(book, weights);
      for (int d = 0; d < Dims; ++d) {
        const int64_t offset = (at * Dims + d) * stride + part * Isa::kLanes;
        missed[at * Dims + d][part] = x[part][d] - weights[d];
        store(chosen + offset, weights[d]);
        store(errors + offset, missed[at * Dims + d][part]);
      }
      for (int lane = 0; lane < Isa::kLanes; ++lane) {
        uint8_t* tile = codes + (part * Isa::kLanes + lane) * tile_bytes(Dims);
        tile[at % 32] |= (code[lane] & 15) << at / 32 * 4;
        for (int d = 0; d < Dims - 1; ++d) tile[32 + 8 * d + at % 8] |= (code[lane] >> (4 + d) & 1) << at / 8;
      }
    }
  }
}

}  // namespace
}  // namespace rapidmoe
