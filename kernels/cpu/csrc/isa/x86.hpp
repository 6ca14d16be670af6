// Defines the primitives that AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// Returns table[index[i]] in lane i.
//
// The gather instruction is microcode on AMD's CPUs, and on Intel's that have the fix for Downfall. Plain loads are
// quicker there.
RAPIDMOE_INLINE __m256i gather_words(const uint32_t* table, const uint32_t* index) {
  const auto four = [&](int first) {
    // Loads are what limits this, so each fetches two indices.
    const uint64_t first_two = load<uint64_t>(index + first);
    const uint64_t last_two = load<uint64_t>(index + first + 2);
    __m128i words = _mm_cvtsi32_si128(table[uint32_t(first_two)]);
    words = _mm_insert_epi32(words, table[first_two >> 32], 1);
    words = _mm_insert_epi32(words, table[uint32_t(last_two)], 2);
    return _mm_insert_epi32(words, table[last_two >> 32], 3);
  };
  return _mm256_set_m128i(four(4), four(0));
}

// Writes the sum of a's lanes to out[0], and the sum of b's to out[1].
RAPIDMOE_INLINE void add_lanes(__m256i a, __m256i b, int32_t* out) {
  const __m256i interleaved = _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
  const __m128i half = _mm_add_epi32(_mm256_castsi256_si128(interleaved), _mm256_extracti128_si256(interleaved, 1));
  store(out, _mm_cvtsi128_si64(_mm_add_epi32(half, _mm_unpackhi_epi64(half, half))));
}

}  // namespace
}  // namespace rapidmoe
