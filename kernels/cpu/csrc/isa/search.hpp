// Runs the converter's codebook search, with error feedback inside a tile. Lanes are rows.
//
// Here a code is an integer: its entry is in the low four bits, and bit 4 + d is set if weight d is negated.
// It is stored so too, unless its only flip goes into the nibble.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

template <class Isa>
RAPIDMOE_INLINE typename Isa::F32 magnitude_of(typename Isa::F32 values) {
  return typename Isa::F32(typename Isa::I32(values) & 0x7FFFFFFF);
}

// Holds a codebook's entries, and what the search needs to know of each.
template <int Entries, int Dims>
struct SearchBook {
  float weights[Entries][Dims];
  float magnitudes[Entries][Dims];
  float half_squares[Entries] = {};
  int32_t odd_masks[Entries] = {};  // This is all ones if an odd number of the entry's weights are negative.

  explicit SearchBook(const Codebook& codebook) {
    for (int entry = 0; entry < Entries; ++entry) {
      for (int d = 0; d < Dims; ++d) {
        const float weight = float(2 * codebook.levels[d][entry] - kTopLevel);
        weights[entry][d] = weight;
        magnitudes[entry][d] = weight < 0 ? -weight : weight;
        half_squares[entry] += weight * weight / 2;
        odd_masks[entry] ^= weight < 0 ? -1 : 0;
      }
    }
  }
};

// Returns the entry that comes nearest to x, once it has its best flips.
//
// The best flips make every product with x positive. If that takes an odd number of them, which the format cannot
// store, the smallest product stays negative.
template <class Isa, int Entries, int Dims>
RAPIDMOE_INLINE typename Isa::I32 nearest_entry(const SearchBook<Entries, Dims>& book,
                                                const typename Isa::F32 (&x)[Dims]) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  F32 magnitudes[Dims];
  I32 odd_mask{};
  RAPIDMOE_UNROLL
  for (int d = 0; d < Dims; ++d) {
    magnitudes[d] = magnitude_of<Isa>(x[d]);
    odd_mask ^= I32(x[d]) >> 31;
  }
  F32 best_score = broadcast<F32>(-__builtin_inff());
  I32 best_entry{};
  RAPIDMOE_UNROLL
  for (int entry = 0; entry < Entries; ++entry) {
    F32 smallest_product = magnitudes[0] * book.magnitudes[entry][0];
    F32 score = smallest_product - book.half_squares[entry];  // This becomes (|x|^2 - the squared distance) / 2.
    RAPIDMOE_UNROLL
    for (int d = 1; d < Dims; ++d) {
      const F32 product = magnitudes[d] * book.magnitudes[entry][d];
      score += product;
      smallest_product = smaller(smallest_product, product);
    }
    score -= F32(I32(smallest_product + smallest_product) & (odd_mask ^ book.odd_masks[entry]));
    best_entry = score > best_score ? entry + I32{} : best_entry;
    best_score = larger(best_score, score);
  }
  return best_entry;
}

// Returns the code that is nearest to x, and writes its weights.
template <class Isa, int Entries, int Dims>
RAPIDMOE_INLINE typename Isa::I32 nearest_code(const SearchBook<Entries, Dims>& book,
                                               const typename Isa::F32 (&x)[Dims], typename Isa::F32 (&weights)[Dims]) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  const I32 entry = nearest_entry<Isa>(book, x);

  F32 smallest_product = broadcast<F32>(__builtin_inff());
  I32 flips{}, sign_parity{}, cheapest_flip{};
  RAPIDMOE_UNROLL
  for (int d = 0; d < Dims; ++d) {
    float gathered[Isa::kLanes];
    for (int lane = 0; lane < Isa::kLanes; ++lane) gathered[lane] = book.weights[entry[lane]][d];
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

// Gathers the bytes of a tile for each lane, as its codes are chosen. docs/internals/bundle.md describes the layout.
template <class Isa, Code C>
struct TileWords {
  using U32 = typename Isa::U32;
  U32 words[C.tile_bytes() / 4] = {};

  RAPIDMOE_INLINE void add(int position, U32 code) {
    const U32 nibble = C.sign_planes > 0 ? code & 15 : (code & 7) | (code >> 1 & 8);
    words[position % 32 / 4] |= nibble << (position % 4 * 8 + position / 32 * 4);
    for (int d = 0; d < C.sign_planes; ++d)
      words[8 + 2 * d + position % 8 / 4] |= (code >> (4 + d) & 1) << (position % 4 * 8 + position / 8);
  }

  RAPIDMOE_INLINE void write(int lane, uint8_t* tile) const {
    for (int word = 0; word < C.tile_bytes() / 4; ++word) store(tile + 4 * word, uint32_t(words[word][lane]));
  }
};

// Codes one tile of kSearchRows rows. It replaces their `targets` by the chosen weights, and writes the `errors`.
//
// Both are [row][the tile's weights], with rows `stride` apart. `codes` is [row][the tile's bytes].
//
// `feedback` is null, or [to][from] in search order: the weights of code 0, then those of code 1, and so on. Before a
// target is coded, it loses feedback[to][from] x the error of every earlier weight.
template <class Isa, Code C>
void search_tile(const Codebook& codebook, float* targets, int64_t stride, const float* feedback, uint8_t* codes,
                 float* errors) {
  using F32 = typename Isa::F32;
  constexpr int kWeights = C.tile_weights();
  constexpr int kVectors = kSearchRows / Isa::kLanes;
  const SearchBook<C.sign_planes == 0 ? kEntries / 2 : kEntries, C.dims> book(codebook);
  const auto column_of = [](int weight) { return weight % C.dims * kTileCodes + weight / C.dims; };

  alignas(64) float values[kWeights][kSearchRows];
  alignas(64) float tile_errors[kWeights][kSearchRows];
  for (int row = 0; row < kSearchRows; ++row)
    for (int weight = 0; weight < kWeights; ++weight) values[weight][row] = targets[row * stride + column_of(weight)];

  TileWords<Isa, C> tiles[kVectors];
  for (int position = 0; position < kTileCodes; ++position) {
    const int first_weight = position * C.dims;
    // A code of two weights gets two sums for each, so that the multiply-adds need not wait for each other.
    constexpr int kChains = 4 / C.dims;
    F32 corrections[kChains][kVectors][C.dims] = {};
    const int earlier_weights = feedback ? first_weight : 0;
    for (int first = 0; first < earlier_weights; first += kChains) {
      RAPIDMOE_UNROLL
      for (int i = 0; i < kChains * C.dims; ++i) {
        const int chain = i / C.dims;
        const int d = i % C.dims;
        const F32 factor = broadcast<F32>(feedback[(first_weight + d) * kWeights + first + chain]);
        RAPIDMOE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          const F32 error = load<F32>(tile_errors[first + chain] + vector * Isa::kLanes);
          corrections[chain][vector][d] = Isa::fma(error, factor, corrections[chain][vector][d]);
        }
      }
    }

    RAPIDMOE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const int first_row = vector * Isa::kLanes;
      F32 x[C.dims];
      F32 weights[C.dims];
      RAPIDMOE_UNROLL
      for (int d = 0; d < C.dims; ++d) {
        x[d] = load<F32>(values[first_weight + d] + first_row);
        for (int chain = 0; chain < kChains; ++chain) x[d] -= corrections[chain][vector][d];
      }
      tiles[vector].add(position, typename Isa::U32(nearest_code<Isa>(book, x, weights)));
      RAPIDMOE_UNROLL
      for (int d = 0; d < C.dims; ++d) {
        store(values[first_weight + d] + first_row, weights[d]);
        store(tile_errors[first_weight + d] + first_row, x[d] - weights[d]);
      }
    }
  }

  for (int row = 0; row < kSearchRows; ++row) {
    tiles[row / Isa::kLanes].write(row % Isa::kLanes, codes + row * C.tile_bytes());
    for (int weight = 0; weight < kWeights; ++weight) {
      targets[row * stride + column_of(weight)] = values[weight][row];
      errors[row * stride + column_of(weight)] = tile_errors[weight][row];
    }
  }
}

}  // namespace
}  // namespace rapidmoe
