// The AVX-512 kernels' own source on SIMDe's emulation of the instructions, so that any AVX2 machine can test them.
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// The conversions and the gather, which older SIMDe releases lack, as two AVX halves.
template <class Half, class Whole, class Convert>
static auto by_halves(Whole whole, Convert convert) {
  Half halves[2];
  __builtin_memcpy(halves, &whole, sizeof halves);
  const decltype(convert(halves[0])) converted[2] = {convert(halves[0]), convert(halves[1])};
  __m512i result;
  __builtin_memcpy(&result, converted, sizeof result);
  return result;
}
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_epi32
#undef _mm512_i32gather_epi32
#define _mm512_cvtph_ps(v) by_halves<__m128i>(v, [](__m128i half) { return _mm256_cvtph_ps(half); })
#define _mm512_cvtps_epi32(v) by_halves<__m256>(v, [](__m256 half) { return _mm256_cvtps_epi32(half); })
#define _mm512_i32gather_epi32(v, table, scale) \
  by_halves<__m256i>(v, [&](__m256i half) { return _mm256_i32gather_epi32((const int*)table, half, scale); })

// Each of these has a loop in SIMDe, and the kernels use them thousands of times. Calls are far quicker to compile.
__attribute__((noinline)) static __m512i add_byte_products(__m512i sums, __m512i a, __m512i b) {
  return simde_mm512_dpbusd_epi32(sums, a, b);
}
#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 add_byte_products

template <class To, class From>
__attribute__((noinline)) static auto convert_lanes(auto vector) {
  typedef From Source __attribute__((vector_size(16 * sizeof(From))));
  typedef To Target __attribute__((vector_size(16 * sizeof(To))));
  return __builtin_convertvector(Source(vector), Target);
}
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_epi8(v) __m128i(convert_lanes<uint8_t, uint32_t>(v))
#define _mm512_cvtepu8_epi32(v) __m512i(convert_lanes<int32_t, uint8_t>(v))
#define _mm512_cvtepi32_epi16(v) __m256i(convert_lanes<uint16_t, uint32_t>(v))

#include "kernels/cpu/csrc/isa/avx512.hpp"

namespace rapidmoe {

extern constexpr Kernels emulated_kernels = kernel_table<Avx512>("avx512-emulated");

}  // namespace rapidmoe
