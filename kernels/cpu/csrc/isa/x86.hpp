// The primitives that AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

#include "vectors.hpp"

namespace rapidmoe {
namespace {

template <int N>
RAPIDMOE_INLINE void zip_bytes(const uint8_t* const* rows, int at, uint8_t* out) {
  if constexpr (N == 8) {
    const auto row = [&](int r) { return _mm_cvtsi64_si128(load<int64_t>(rows[r] + at)); };
    const __m128i first = _mm_unpacklo_epi8(row(0), row(1)), second = _mm_unpacklo_epi8(row(2), row(3));
    store(out, _mm_unpacklo_epi16(first, second));
    store(out + 16, _mm_unpackhi_epi16(first, second));
  } else {
    static_assert(N == 32);
    const __m256i a = load<__m256i>(rows[0] + at), b = load<__m256i>(rows[1] + at);
    const __m256i c = load<__m256i>(rows[2] + at), d = load<__m256i>(rows[3] + at);
    store(out, _mm256_unpacklo_epi16(_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d)));
    store(out + 32, _mm256_unpackhi_epi16(_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d)));
    store(out + 64, _mm256_unpacklo_epi16(_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d)));
    store(out + 96, _mm256_unpackhi_epi16(_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d)));
  }
}

// out[0] = the sum of a's lanes, out[1] = the sum of b's
RAPIDMOE_INLINE void add_lanes(__m256i a, __m256i b, int32_t* out) {
  const __m256i mixed = _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
  const __m128i half = _mm_add_epi32(_mm256_castsi256_si128(mixed), _mm256_extracti128_si256(mixed, 1));
  store(out, _mm_cvtsi128_si64(_mm_add_epi32(half, _mm_unpackhi_epi64(half, half))));
}

}  // namespace
}  // namespace rapidmoe
