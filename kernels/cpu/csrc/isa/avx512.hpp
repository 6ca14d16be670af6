// Defines the primitives for AVX-512 F, BW and VNNI, which Cascade Lake, Zen 4 and later CPUs have.
// vectors.hpp describes them.
// This is a header so that the tests can also build it on emulated instructions.
#pragma once

#include "table.hpp"
#include "x86.hpp"

namespace rapidmoe {
namespace {

// The intrinsics take this type.
using Raw = __m512i;

struct Avx512 : Vectors<64> {
  template <int N>
  static RAPIDMOE_INLINE U8 repeat(const uint8_t* from) {
    if constexpr (N == 8) return U8(_mm512_set1_epi64(load<int64_t>(from)));
    if constexpr (N == 16) return U8(_mm512_broadcast_i32x4(load<__m128i>(from)));
    return U8(_mm512_broadcast_i64x4(load<__m256i>(from)));
  }

  // Returns the low nibbles of 32 bytes, followed by their high nibbles.
  static RAPIDMOE_INLINE U8 nibbles(const uint8_t* from, int /*first*/) {
    return U8(U32(repeat<32>(from)) >> U32{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4}) & 15;
  }

  static RAPIDMOE_INLINE U8 lookup(U8 table, U8 index) { return U8(_mm512_shuffle_epi8(Raw(table), Raw(index))); }

  using Flips = __mmask64;
  static RAPIDMOE_INLINE Flips flips(U8 bytes, U8 bit) { return _mm512_test_epi8_mask(Raw(bytes), Raw(bit)); }
  static RAPIDMOE_INLINE U8 flip(U8 levels, Flips flips) {
    return U8(_mm512_mask_sub_epi8(Raw(levels), flips, _mm512_set1_epi8(kTopLevel), Raw(levels)));
  }

  static RAPIDMOE_INLINE U8 join(const uint8_t* low, const uint8_t* high) {
    return U8(_mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(low)), load<__m256i>(high), 1));
  }

  static RAPIDMOE_INLINE U8 negate(U8 values, U8 bytes, U8 bit) {
    return U8(_mm512_mask_sub_epi8(Raw(values), flips(bytes, bit), _mm512_setzero_si512(), Raw(values)));
  }

  static RAPIDMOE_INLINE bool prefetches_floats() { return __builtin_cpu_is("intel"); }

  static constexpr bool kUnrolls = true;
  static constexpr int kSums = 16;
  static constexpr int kAddsPerFold = 1;
  static constexpr int kLevelsPerFold = INT32_MAX;

  // VNNI adds straight into 32 bits, so there is nothing to fold.
  struct Sum {
    I32 lanes{};

    RAPIDMOE_INLINE void add(U8 levels, U8 x) { lanes = I32(_mm512_dpbusd_epi32(Raw(lanes), Raw(levels), Raw(x))); }
    RAPIDMOE_INLINE void fold() {}
  };

  static RAPIDMOE_INLINE U8 load_once(const void* from) {
    U8 value = load<U8>(from);
#ifdef __AVX512F__  // The emulation has no such register.
    asm("" : "+v"(value));
#endif
    return value;
  }
  static RAPIDMOE_INLINE U8 splat(const int8_t* four) { return U8(_mm512_set1_epi32(load<int32_t>(four))); }
  static RAPIDMOE_INLINE U32 gather(const uint32_t* table, const uint32_t* index) {
    // The gather instruction is fast from Sapphire Rapids on. Those CPUs are recognised by their AVX512-FP16.
    if (__builtin_cpu_supports("avx512fp16")) return U32(_mm512_i32gather_epi32(load<Raw>(index), table, 4));
    const Raw low = _mm512_castsi256_si512(gather_words(table, index));
    return U32(_mm512_inserti64x4(low, gather_words(table, index + 8), 1));
  }
  static RAPIDMOE_INLINE I32 bytes(const uint8_t* from) { return I32(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
  static RAPIDMOE_INLINE F32 half(U32 pairs, int which) {
    return F32(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(Raw(pairs >> (16 * which)))));
  }
  static RAPIDMOE_INLINE F32 halves(const uint16_t* from) { return F32(_mm512_cvtph_ps(load<__m256i>(from))); }
  static RAPIDMOE_INLINE F32 fma(F32 a, F32 b, F32 c) { return F32(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c))); }
  static RAPIDMOE_INLINE I32 nearest(F32 x) { return I32(_mm512_cvtps_epi32(__m512(x))); }

  static RAPIDMOE_INLINE unsigned marks(I32 holds) { return _mm512_test_epi32_mask(Raw(holds), Raw(holds)); }
  // The form that zeroes the other lanes would wait for its destination on Zen 4 and 5.
  static RAPIDMOE_INLINE I32 compress(I32 v, unsigned marks) {
    return I32(_mm512_mask_compress_epi32(Raw(v), marks, Raw(v)));
  }
  static RAPIDMOE_INLINE void narrow(I32 v, uint8_t* out) { store(out, _mm512_cvtepi32_epi8(Raw(v))); }

#ifdef __AVX512F__  // The emulation lacks masked loads and stores.
  static RAPIDMOE_INLINE unsigned first_lanes(int count) { return (1u << smaller(count, kLanes)) - 1; }
  static RAPIDMOE_INLINE I32 first_words(const void* from, int count) {
    return I32(_mm512_maskz_loadu_epi32(first_lanes(count), from));
  }
  static RAPIDMOE_INLINE I32 first_bytes(const uint8_t* from, int count) {
    return I32(_mm512_cvtepu8_epi32(_mm512_castsi512_si128(_mm512_maskz_loadu_epi8(first_lanes(count), from))));
  }
  static RAPIDMOE_INLINE void store_first(void* to, I32 words, int count) {
    _mm512_mask_storeu_epi32(to, first_lanes(count), Raw(words));
  }
#endif

  static RAPIDMOE_INLINE void totals(I32 a, I32 b, int32_t* out) {
    const auto add_halves = [](I32 v) {
      return _mm256_add_epi32(_mm512_castsi512_si256(Raw(v)), _mm512_extracti64x4_epi64(Raw(v), 1));
    };
    add_lanes(add_halves(a), add_halves(b), out);
  }
};

}  // namespace
}  // namespace rapidmoe
