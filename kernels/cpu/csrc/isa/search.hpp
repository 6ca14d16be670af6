// Runs the converter's codebook search, with error feedback inside a tile. Lanes are rows.
//
// Here a code is an integer: its entry is in the low four bits, and bit 4 + d is set if weight d is negated.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

template <class Isa>
RAPIDMOE_INLINE typename Isa::F32 magnitude_of(typename Isa::F32 values) {
  return typename Isa::F32(typename Isa::I32(values) & 0x7FFFFFFF);
}

// Returns the entry that comes nearest to x, once it has its best flips.
//
// The best flips make every product with x positive. If that takes an odd number of them, which the format cannot
// store, the smallest product stays negative.
template <class Isa, int Dims>
RAPIDMOE_INLINE typename Isa::I32 nearest_entry(const float (&book)[kEntries][Dims],
                                                const typename Isa::F32 (&x)[Dims]) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  F32 best_score = broadcast<F32>(-__builtin_inff());
  I32 best_entry{};
  for (int entry = 0; entry < kEntries; ++entry) {
    F32 score{};  // This is (|x|^2 - the squared distance) / 2.
    F32 smallest_product = broadcast<F32>(__builtin_inff());
    I32 sign_parity{};
    RAPIDMOE_UNROLL
    for (int d = 0; d < Dims; ++d) {
      const F32 product = x[d] * book[entry][d];
      score += magnitude_of<Isa>(product) - book[entry][d] * book[entry][d] / 2;
      smallest_product = smaller(smallest_product, magnitude_of<Isa>(product));
      sign_parity ^= I32(product);
    }
    const I32 odd_mask = sign_parity >> 31;
    score -= F32(I32(smallest_product + smallest_product) & odd_mask);
    best_entry = score > best_score ? entry + I32{} : best_entry;
    best_score = larger(best_score, score);
  }
  return best_entry;
}

// Returns the code that is nearest to x, and writes its weights.
template <class Isa, int Dims>
RAPIDMOE_INLINE typename Isa::I32 nearest_code(const float (&book)[kEntries][Dims], const typename Isa::F32 (&x)[Dims],
                                               typename Isa::F32 (&weights)[Dims]) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  const I32 entry = nearest_entry<Isa, Dims>(book, x);

  F32 smallest_product = broadcast<F32>(__builtin_inff());
  I32 flips{}, sign_parity{}, cheapest_flip{};
  RAPIDMOE_UNROLL
  for (int d = 0; d < Dims; ++d) {
    float gathered[Isa::kLanes];
    for (int lane = 0; lane < Isa::kLanes; ++lane) gathered[lane] = book[entry[lane]][d];
    weights[d] = load<F32>(gathered);
    const F32 product = x[d] * weights[d];
    flips |= (I32(product) >> 31) & (16 << d);
    sign_parity ^= I32(product);
    cheapest_flip = magnitude_of<Isa>(product) < smallest_product ? (16 << d) + I32{} : cheapest_flip;
    smallest_product = smaller(smallest_product, magnitude_of<Isa>(product));
  }
  const I32 odd_mask = sign_parity >> 31;
  flips ^= cheapest_flip & odd_mask;

  RAPIDMOE_UNROLL
  for (int d = 0; d < Dims; ++d) weights[d] = (flips & (16 << d)) != 0 ? -weights[d] : weights[d];
  return entry | flips;
}

// Writes a code at a position of a tile whose bytes began as zeros. docs/internals/bundle.md describes the layout.
template <int Dims>
RAPIDMOE_INLINE void store_code(uint8_t* tile, int position, int code) {
  tile[position % 32] |= (code & 15) << (position / 32 * 4);
  for (int d = 0; d < Dims - 1; ++d) tile[32 + 8 * d + position % 8] |= ((code >> (4 + d)) & 1) << (position / 8);
}

// Codes one tile of kSearchRows rows, and writes the `chosen` weights and their `errors`.
//
// `targets`, `chosen` and `errors` are [weight][row], with weights `stride` apart. The weights are in search order:
// those of code 0, then those of code 1, and so on. `codes` is [row][the tile's bytes].
//
// `feedback` is null, or [from][to] in the same order. Before a target is coded, it loses feedback[from][to] x the
// error of every earlier weight.
template <class Isa, int Dims>
void search_tile(const Codebook& codebook, const float* targets, int64_t stride, const float* feedback, uint8_t* codes,
                 float* chosen, float* errors) {
  using F32 = typename Isa::F32;
  constexpr int kWeights = tile_weights(Dims);
  constexpr int kVectors = kSearchRows / Isa::kLanes;
  float book[kEntries][Dims];
  for (int entry = 0; entry < kEntries; ++entry)
    for (int d = 0; d < Dims; ++d) book[entry][d] = float(2 * codebook.levels[d][entry] - kTopLevel);
  __builtin_memset(codes, 0, kSearchRows * tile_bytes(Dims));

  F32 tile_errors[kWeights][kVectors];
  for (int position = 0; position < kTileCodes; ++position) {
    const int first_weight = position * Dims;
    F32 x[kVectors][Dims];
    RAPIDMOE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      RAPIDMOE_UNROLL
      for (int d = 0; d < Dims; ++d)
        x[vector][d] = load<F32>(targets + (first_weight + d) * stride + vector * Isa::kLanes);
    }

    const int earlier_weights = feedback ? first_weight : 0;
    for (int from = 0; from < earlier_weights; ++from) {
      RAPIDMOE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        RAPIDMOE_UNROLL
        for (int d = 0; d < Dims; ++d) {
          const F32 factor = broadcast<F32>(feedback[from * kWeights + first_weight + d]);
          x[vector][d] = Isa::fma(-tile_errors[from][vector], factor, x[vector][d]);
        }
      }
    }

    RAPIDMOE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const int first_row = vector * Isa::kLanes;
      F32 weights[Dims];
      const auto code = nearest_code<Isa, Dims>(book, x[vector], weights);
      for (int d = 0; d < Dims; ++d) {
        const F32 error = x[vector][d] - weights[d];
        tile_errors[first_weight + d][vector] = error;
        store(chosen + (first_weight + d) * stride + first_row, weights[d]);
        store(errors + (first_weight + d) * stride + first_row, error);
      }
      for (int lane = 0; lane < Isa::kLanes; ++lane)
        store_code<Dims>(codes + (first_row + lane) * tile_bytes(Dims), position, code[lane]);
    }
  }
}

}  // namespace
}  // namespace rapidmoe
