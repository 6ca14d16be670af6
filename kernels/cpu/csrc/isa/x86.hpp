// Defines the primitives that AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// Implements `Isa::zip`.
template <int N>
RAPIDMOE_INLINE void zip_bytes(const uint8_t* const* rows, int at, uint8_t* out) {
  if constexpr (N == 8) {
    const auto row = [&](int r) { return _mm_cvtsi64_si128(load<int64_t>(rows[r] + at)); };
    const __m128i rows_01 = _mm_unpacklo_epi8(row(0), row(1));
    const __m128i rows_23 = _mm_unpacklo_epi8(row(2), row(3));
    store(out, _mm_unpacklo_epi16(rows_01, rows_23));
    store(out + 16, _mm_unpackhi_epi16(rows_01, rows_23));
  } else {
    static_assert(N == 32);
    const auto row = [&](int r) { return load<__m256i>(rows[r] + at); };
    const __m256i a = row(0), b = row(1), c = row(2), d = row(3);
    const __m256i low_ab = _mm256_unpacklo_epi8(a, b), low_cd = _mm256_unpacklo_epi8(c, d);
    store(out, _mm256_unpacklo_epi16(low_ab, low_cd));
    store(out + 32, _mm256_unpackhi_epi16(low_ab, low_cd));
    const __m256i high_ab = _mm256_unpackhi_epi8(a, b), high_cd = _mm256_unpackhi_epi8(c, d);
    store(out + 64, _mm256_unpacklo_epi16(high_ab, high_cd));
    store(out + 96, _mm256_unpackhi_epi16(high_ab, high_cd));
  }
}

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
