// Computes causal attention over one head's pages.
//
// Scores and outputs are both sums of scaled strips, so neither needs a horizontal addition. Only latent scores do, and
// there one addition serves hundreds of products.
#pragma once

#include "rows.hpp"

namespace rapidmoe {
namespace {

constexpr int kStripWords = kStrip / 2;

// Accumulates a weighted sum of strips for each of a few queries, in registers.
template <class Isa, int Queries>
struct StripSums {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  static constexpr int kLoads = kStripWords / Isa::kLanes;
  // These hold a strip's first and last 16 elements, which are the low and high halves of its words.
  F32 low[Queries][kLoads] = {};
  F32 high[Queries][kLoads] = {};

  // Adds factors[query][first + i] x strips[i] to each query's sum, for i below `count`. It also prefetches `ahead`.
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

  // Writes the 32 sums of query q, times `scale`.
  RAPIDMOE_INLINE void write(int q, float scale, float* out) const {
    RAPIDMOE_UNROLL
    for (int part = 0; part < kLoads; ++part) {
      store(out + part * Isa::kLanes, low[q][part] * scale);
      store(out + kStripWords + part * Isa::kLanes, high[q][part] * scale);
    }
  }
};

// Writes the dot products of a few queries with one token of a latent page. The token has one strip in each square.
template <class Isa, int Queries>
RAPIDMOE_INLINE void latent_products(const float* const* queries, const Strip* token, const Strip* ahead, int dim,
                                     float* products) {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  constexpr int kLoads = kStripWords / Isa::kLanes;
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
        sums[q][part] = Isa::fma(load<F32>(query + kStripWords), F32(words & 0xFFFF0000), sums[q][part]);
      }
    }
  }
  float partials[Queries][kStripWords];
  RAPIDMOE_UNROLL
  for (int i = 0; i < Queries * kLoads; ++i) {
    const int q = i / kLoads;
    const int part = i % kLoads;
    store(partials[q] + part * Isa::kLanes, sums[q][part]);
  }
  for (int q = 0; q < Queries; ++q) products[q] = sum_of(kStripWords, [&](int i) { return partials[q][i]; });
}

// Returns the squares that hold `dim` dimensions as bf16 strips. Those of an 8-bit cache are first widened into
// `buffer`. Each token has its own scale, so it matters whether the strips run along tokens.
template <bool AlongTokens>
RAPIDMOE_INLINE const Strip* bf16_strips(const HeadCache& cache, const uint8_t* squares, int dim,
                                         Strip* __restrict buffer) {
  if (cache.square_bytes != sizeof(ByteSquare)) return reinterpret_cast<const Strip*>(squares);
  for (int square = 0; square < dim / kStrip; ++square) {
    const ByteSquare& bytes = reinterpret_cast<const ByteSquare*>(squares)[square];
    float scales[kStrip];
    for (int i = 0; i < kStripWords; ++i) {
      scales[i] = __builtin_bit_cast(float, bytes.scales.words[i] << 16);
      scales[kStripWords + i] = __builtin_bit_cast(float, bytes.scales.words[i] & 0xFFFF0000);
    }
    for (int strip = 0; strip < kStrip; ++strip) {
      // The high half of the result is element i, rounded to bf16.
      const auto rounded = [&](int i) {
        const float value = float(bytes.strips[strip][i]) * scales[AlongTokens ? i : strip];
        return __builtin_bit_cast(uint32_t, value) + 0x8000;
      };
      RAPIDMOE_LOOP
      for (int i = 0; i < kStripWords; ++i)
        buffer[square * kStrip + strip].words[i] = rounded(i) >> 16 | (rounded(kStripWords + i) & 0xFFFF0000);
    }
  }
  return buffer;
}

// Replaces `length` scores by exp(score - the largest score), and the rest of `padded` by zeros.
// The sink counts as a score, both for the largest and in the sum.
template <class Isa>
RAPIDMOE_INLINE SoftmaxTotal exponentiate(float* scores, int length, int padded, float sink) {
  using F32 = typename Isa::F32;
  for (int i = length; i < padded; ++i) scores[i] = scores[0];  // The padding must not change the maximum.
  F32 maxima = load<F32>(scores);
  for (int i = 0; i < padded; i += Isa::kLanes) maxima = larger(maxima, load<F32>(scores + i));
  float maximum = sink;
  for (int lane = 0; lane < Isa::kLanes; ++lane) maximum = larger(maximum, maxima[lane]);
  for (int i = 0; i < padded; ++i) scores[i] = exponential(scores[i] - maximum);
  for (int i = length; i < padded; ++i) scores[i] = 0;
  return {.maximum = maximum, .sum = sum_of(padded, [=](int i) { return scores[i]; }) + exponential(sink - maximum)};
}

// Implements `Kernels::attend`, in three passes: the scores of every page, their softmax, and the sum of the values.
template <class Isa>
RAPIDMOE_KERNEL void attend(const HeadCache& cache, const Query* queries, int count, float scale, SoftmaxTotal* totals,
                            float* scratch) {
  constexpr int kQueriesAtOnce = Isa::kLanes / 4;  // Their sums take eight registers.
  int length = 0;
  for (int q = 0; q < count; ++q) length = larger(length, queries[q].length);
  const int pages = (length + kPageTokens - 1) / kPageTokens;
  const int padded_length = pages * kPageTokens;
  // The page after the last is only prefetched, so the last stands in for it.
  const auto page_offset = [&](int page) { return cache.pages[smaller(page, pages - 1)] * cache.page_bytes; };

  // The scratch memory holds one page's widened strips, and then each query's scores.
  Strip* const buffer = reinterpret_cast<Strip*>(scratch);
  float* const all_scores = scratch + attend_scratch(0, 0, cache.key_dim);
  const float* inputs[kMaxQueries];
  float* scores[kMaxQueries];
  for (int q = 0; q < count; ++q) {
    inputs[q] = queries[q].in;
    scores[q] = all_scores + q * padded_length;
  }

  const auto score_key_page = [&](int page, const Strip* ahead) {
    const Strip* keys = bf16_strips<true>(cache, cache.keys + page_offset(page), cache.key_dim, buffer);
    in_groups<kQueriesAtOnce>(count, [&](int first, auto size) {
      StripSums<Isa, size> products;
      products.add(inputs + first, 0, keys, ahead, cache.key_dim);
      RAPIDMOE_UNROLL
      for (int q = 0; q < size.value; ++q) products.write(q, scale, scores[first + q] + page * kPageTokens);
    });
  };
  const auto score_latent_page = [&](int page, const Strip* ahead) {
    const Strip* keys = bf16_strips<false>(cache, cache.keys + page_offset(page), cache.key_dim, buffer);
    in_groups<2 * kQueriesAtOnce>(count, [&](int first, auto size) {
      for (int token = 0; token < smaller(kPageTokens, length - page * kPageTokens); ++token) {
        float products[size.value];
        latent_products<Isa, size>(inputs + first, keys + token, ahead + token, cache.key_dim, products);
        for (int q = 0; q < size.value; ++q) scores[first + q][page * kPageTokens + token] = products[q] * scale;
      }
    });
  };
  for (int page = 0; page < pages; ++page) {
    const auto* ahead = reinterpret_cast<const Strip*>(cache.keys + page_offset(page + 1));
    const bool is_latent = cache.keys == cache.values;
    if (is_latent)
      score_latent_page(page, ahead);
    else
      score_key_page(page, ahead);
  }

  for (int q = 0; q < count; ++q)
    totals[q] = exponentiate<Isa>(scores[q], queries[q].length, padded_length, queries[q].sink);

  // The values are summed 32 dimensions at a time, over all the pages.
  for (int dim = 0; dim < cache.value_dim; dim += kStrip)
    in_groups<kQueriesAtOnce>(count, [&](int first, auto size) {
      StripSums<Isa, size> outputs;
      const uint8_t* square = cache.values + dim / kStrip * cache.square_bytes;
      for (int page = 0; page < pages; ++page) {
        const int first_token = page * kPageTokens;
        // The sum stops at the last token, because an earlier owner may have left NaN in the rest of its page.
        const int tokens = smaller(kPageTokens, length - first_token);
        const auto* ahead = reinterpret_cast<const Strip*>(square + page_offset(page + 1));
        const Strip* values = bf16_strips<false>(cache, square + page_offset(page), kStrip, buffer);
        outputs.add(scores + first, first_token, values, ahead, tokens);
      }
      RAPIDMOE_UNROLL
      for (int q = 0; q < size.value; ++q) outputs.write(q, 1 / totals[first + q].sum, queries[first + q].out + dim);
    });
}

}  // namespace
}  // namespace rapidmoe
