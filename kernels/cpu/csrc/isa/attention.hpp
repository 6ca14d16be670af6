// Causal attention over one head's pages. Scores and outputs are both sums of scaled strips, so neither needs a
// horizontal addition. Only latent scores do, and there it is paid once for hundreds of products.
#pragma once

#include "rows.hpp"

namespace rapidmoe {
namespace {

template <class Isa, int Queries>
struct StripSums {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  static constexpr int kLoads = kStrip / 2 / Isa::kLanes;
  F32 low[Queries][kLoads] = {}, high[Queries][kLoads] = {};

  // For each query: += the sum over i of factors[query][first + i] x strips[i]
  RAPIDMOE_INLINE void add(const float* const* factors, int first, const Strip* strips, const Strip* ahead, int count) {
    for (int i = 0; i < count; ++i) {
      prefetch(ahead + i);
      RAPIDMOE_UNROLL
      for (int part = 0; part < kLoads; ++part) {
        const U32 words = load<U32>(strips[i].words + part * Isa::kLanes);
        RAPIDMOE_UNROLL
        for (int q = 0; q < Queries; ++q) {
          const F32 factor = broadcast<F32>(factors[q][first + i]);
          low[q][part] = Isa::fma(factor, F32(words << 16), low[q][part]);
          high[q][part] = Isa::fma(factor, F32(words & 0xFFFF0000), high[q][part]);
        }
      }
    }
  }

  RAPIDMOE_INLINE void write(int q, float scale, float* out) const {
    RAPIDMOE_UNROLL
    for (int part = 0; part < kLoads; ++part) {
      store(out + part * Isa::kLanes, low[q][part] * scale);
      store(out + kStrip / 2 + part * Isa::kLanes, high[q][part] * scale);
    }
  }
};

// The products of some queries with one token of a latent page.
template <class Isa, int Queries>
RAPIDMOE_INLINE void latent_products(const float* const* queries, const Strip* token, const Strip* ahead, int dim,
                                     float* products) {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  constexpr int kHalf = kStrip / 2, kLoads = kHalf / Isa::kLanes;
  F32 sums[Queries][kLoads] = {};
  for (int first = 0; first < dim; first += kStrip) {
    prefetch(ahead + first);
    RAPIDMOE_UNROLL
    for (int part = 0; part < kLoads; ++part) {
      const U32 words = load<U32>(token[first].words + part * Isa::kLanes);
      RAPIDMOE_UNROLL
      for (int q = 0; q < Queries; ++q) {
        const float* query = queries[q] + first + part * Isa::kLanes;
        sums[q][part] = Isa::fma(load<F32>(query), F32(words << 16), sums[q][part]);
        sums[q][part] = Isa::fma(load<F32>(query + kHalf), F32(words & 0xFFFF0000), sums[q][part]);
      }
    }
  }
  float partials[Queries][kHalf];
  RAPIDMOE_UNROLL
  for (int at = 0; at < Queries * kLoads; ++at)
    store(partials[at / kLoads] + at % kLoads * Isa::kLanes, sums[at / kLoads][at % kLoads]);
  for (int q = 0; q < Queries; ++q) products[q] = sum_of(kHalf, [&](int i) { return partials[q][i]; });
}

// Some squares as bf16 strips: where they lie or, from an 8-bit cache, widened into `room`.
template <bool Keys>
RAPIDMOE_INLINE const Strip* strips_of(const HeadCache& cache, const uint8_t* first, int dim, Strip* __restrict room) {
  if (cache.square_bytes != sizeof(ByteSquare)) return reinterpret_cast<const Strip*>(first);
  constexpr int kHalf = kStrip / 2;
  for (int square = 0; square < dim / kStrip; ++square) {
    const ByteSquare& from = reinterpret_cast<const ByteSquare*>(first)[square];
    float scales[kStrip];
    for (int i = 0; i < kHalf; ++i) {
      scales[i] = __builtin_bit_cast(float, from.scales.words[i] << 16);
      scales[kHalf + i] = __builtin_bit_cast(float, from.scales.words[i] & 0xFFFF0000);
    }
    for (int strip = 0; strip < kStrip; ++strip) {
      const auto rounded = [&](int i) {
        return __builtin_bit_cast(uint32_t, float(from.strips[strip][i]) * scales[Keys ? i : strip]) + 0x8000;
      };
      RAPIDMOE_LOOP
      for (int i = 0; i < kHalf; ++i)
        room[square * kStrip + strip].words[i] = rounded(i) >> 16 | (rounded(kHalf + i) & 0xFFFF0000);
    }
  }
  return room;
}

// Replaces `length` scores by exp(score - the largest) and the rest of `padded` by zeros. Returns their sum.
template <class Isa>
RAPIDMOE_INLINE float exponentiate(float* scores, int length, int padded) {
  using F32 = typename Isa::F32;
  for (int i = length; i < padded; ++i) scores[i] = scores[0];
  F32 tops = load<F32>(scores);
  for (int i = 0; i < padded; i += Isa::kLanes) tops = larger(tops, load<F32>(scores + i));
  float top = tops[0];
  for (int lane = 1; lane < Isa::kLanes; ++lane) top = larger(top, tops[lane]);
  for (int i = 0; i < padded; ++i) scores[i] = exponential(scores[i] - top);
  for (int i = length; i < padded; ++i) scores[i] = 0;
  return sum_of(padded, [=](int i) { return scores[i]; });
}

template <class Isa>
RAPIDMOE_KERNEL void attend(const HeadCache& cache, const Query* queries, int count, float scale, float* scratch) {
  constexpr int kAtOnce = Isa::kLanes / 4;  // eight registers of sums
  int length = 0;
  for (int q = 0; q < count; ++q) length = larger(length, queries[q].length);
  const int pages = (length + kPageTokens - 1) / kPageTokens;
  const auto page_at = [&](int page) { return cache.pages[smaller(page, pages - 1)] * cache.page_bytes; };
  Strip* const room = reinterpret_cast<Strip*>(scratch);
  scratch += attend_scratch(0, 0, cache.key_dim);
  const float* inputs[kMaxQueries];
  float *scores[kMaxQueries], sums[kMaxQueries];
  for (int q = 0; q < count; ++q) inputs[q] = queries[q].in, scores[q] = scratch + q * pages * kPageTokens;

  for (int page = 0; page < pages; ++page) {
    const auto* ahead = reinterpret_cast<const Strip*>(cache.keys + page_at(page + 1));
    if (cache.keys != cache.values) {
      const Strip* keys = strips_of<true>(cache, cache.keys + page_at(page), cache.key_dim, room);
      in_groups<kAtOnce>(count, [&](int first, auto size) {
        StripSums<Isa, size> products;
        products.add(inputs + first, 0, keys, ahead, cache.key_dim);
        RAPIDMOE_UNROLL
        for (int q = 0; q < size.value; ++q) products.write(q, scale, scores[first + q] + page * kPageTokens);
      });
      continue;
    }
    const Strip* keys = strips_of<false>(cache, cache.keys + page_at(page), cache.key_dim, room);
    in_groups<2 * kAtOnce>(count, [&](int first, auto size) {
      for (int token = 0; token < smaller(kPageTokens, length - page * kPageTokens); ++token) {
        float products[size.value];
        latent_products<Isa, size>(inputs + first, keys + token, ahead + token, cache.key_dim, products);
        for (int q = 0; q < size.value; ++q) scores[first + q][page * kPageTokens + token] = products[q] * scale;
      }
    });
  }
  for (int q = 0; q < count; ++q) sums[q] = exponentiate<Isa>(scores[q], queries[q].length, pages * kPageTokens);
  for (int dim = 0; dim < cache.value_dim; dim += kStrip)
    in_groups<kAtOnce>(count, [&](int first, auto size) {
      StripSums<Isa, size> mixed;
      const uint8_t* values = cache.values + dim / kStrip * cache.square_bytes;
      for (int page = 0; page < pages; ++page) {
        // Not to the page's end: an earlier owner may have left NaN there.
        const int token = page * kPageTokens, tokens = smaller(kPageTokens, length - token);
        mixed.add(scores + first, token, strips_of<false>(cache, values + page_at(page), kStrip, room),
                  reinterpret_cast<const Strip*>(values + page_at(page + 1)), tokens);
      }
      RAPIDMOE_UNROLL
      for (int q = 0; q < size.value; ++q) mixed.write(q, 1 / sums[first + q], queries[first + q].out + dim);
    });
}

}  // namespace
}  // namespace rapidmoe
