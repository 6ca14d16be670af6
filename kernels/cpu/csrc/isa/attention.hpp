// Causal attention over one head's pages. Scores and outputs are both sums of scaled strips, so neither needs a
// horizontal addition.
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
  const auto page_at = [&](int page) { return cache.pages[smaller(page, pages - 1)] * cache.page_stride; };
  const float* inputs[kMaxQueries];
  float *scores[kMaxQueries], sums[kMaxQueries];
  for (int q = 0; q < count; ++q) inputs[q] = queries[q].in, scores[q] = scratch + q * pages * kPageTokens;

  for (int page = 0; page < pages; ++page)
    in_groups<kAtOnce>(count, [&](int first, auto size) {
      StripSums<Isa, size> products;
      products.add(inputs + first, 0, cache.keys + page_at(page), cache.keys + page_at(page + 1), cache.dim);
      RAPIDMOE_UNROLL
      for (int q = 0; q < size.value; ++q) products.write(q, scale, scores[first + q] + page * kPageTokens);
    });
  for (int q = 0; q < count; ++q) sums[q] = exponentiate<Isa>(scores[q], queries[q].length, pages * kPageTokens);
  for (int dim = 0; dim < cache.dim; dim += kStrip)
    in_groups<kAtOnce>(count, [&](int first, auto size) {
      StripSums<Isa, size> mixed;
      const Strip* values = cache.values + dim;
      for (int page = 0; page < pages; ++page) {
        // Not to the page's end: an earlier owner may have left NaN there.
        const int token = page * kPageTokens, tokens = smaller(kPageTokens, length - token);
        mixed.add(scores + first, token, values + page_at(page), values + page_at(page + 1), tokens);
      }
      RAPIDMOE_UNROLL
      for (int q = 0; q < size.value; ++q) mixed.write(q, 1 / sums[first + q], queries[first + q].out + dim);
    });
}

}  // namespace
}  // namespace rapidmoe
