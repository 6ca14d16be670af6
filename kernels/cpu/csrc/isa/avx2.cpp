// Builds the kernels for AVX2 with FMA and F16C, which Haswell, Zen and later CPUs have.
// vectors.hpp describes the primitives.
#include "../set_bits.hpp"
#include "table.hpp"
#include "x86.hpp"

namespace rapidmoe {
namespace {

// The intrinsics take this type.
using Raw = __m256i;

// Hides where a value came from. Short of registers, the compiler would otherwise load it again for each use, or
// regroup a chain of sums and spill every product.
template <class V>
RAPIDMOE_INLINE V opaque(V value) {
  asm("" : "+x"(value));
  return value;
}

struct Avx2 : Vectors<32> {
  template <int N>
  static RAPIDMOE_INLINE U8 repeat(const uint8_t* from) {
    if constexpr (N == 8) return U8(_mm256_set1_epi64x(load<int64_t>(from)));
    if constexpr (N == 16) return U8(_mm256_broadcastsi128_si256(load<__m128i>(from)));
    return load<U8>(from);
  }

  // Returns the low nibbles of 32 bytes if `first` is 0, and their high nibbles if it is 32.
  static RAPIDMOE_INLINE U8 nibbles(const uint8_t* from, int first) {
    return U8(load<U32>(from + first % 32) >> (first / 32 * 4)) & 15;
  }

  static RAPIDMOE_INLINE U8 lookup(U8 table, U8 index) { return U8(_mm256_shuffle_epi8(Raw(table), Raw(index))); }

  // A marked byte is 31, and XOR with that turns a level into 31 - level. The `sign` instruction zeroes the bytes whose
  // bit is clear, but negates those whose bit is bit 7. Those start from -31, so that they too end as 31.
  using Flips = U8;
  static RAPIDMOE_INLINE Flips flips(U8 bytes, U8 bit) {
    const Raw marks = _mm256_sign_epi8(_mm256_set1_epi8(kTopLevel), Raw(bit));
    return U8(_mm256_sign_epi8(marks, Raw(bytes & bit)));
  }
  static RAPIDMOE_INLINE U8 flip(U8 levels, Flips flips) { return levels ^ flips; }

  // Adding 127 makes a byte negative if it has any bit set, and positive if it has none.
  static RAPIDMOE_INLINE U8 negate(U8 values, U8 bytes, U8 bit) {
    return U8(_mm256_sign_epi8(Raw(values), Raw((bytes & bit) + 127)));
  }

  static RAPIDMOE_INLINE bool prefetches_floats() { return __builtin_cpu_is("intel"); }

  static constexpr bool kUnrolls = true;
  static constexpr int kSums = 8;
  static constexpr int kAddsPerFold = 4;
  static constexpr int kLevelsPerFold = 129;  // An add() puts two products into 16 bits, and 2 x 129 x 127 < 2^15.

  struct Sum {
    I32 lanes{};
    I16 unfolded{};

    RAPIDMOE_INLINE void add(U8 levels, U8 x) {
      unfolded = opaque(unfolded + I16(_mm256_maddubs_epi16(Raw(levels), Raw(x))));
    }
    template <int Factor = 1>
    RAPIDMOE_INLINE void fold() {
      lanes = opaque(lanes + I32(_mm256_madd_epi16(Raw(unfolded), _mm256_set1_epi16(Factor))));
      unfolded = I16{};
    }
  };

  static RAPIDMOE_INLINE U8 load_once(const void* from) { return opaque(load<U8>(from)); }
  static RAPIDMOE_INLINE U8 splat(const int8_t* four) { return U8(_mm256_set1_ps(load<float>(four))); }
  static RAPIDMOE_INLINE U32 gather(const uint32_t* table, const uint32_t* index) {
    return U32(gather_words(table, index));
  }
  static RAPIDMOE_INLINE I32 bytes(const uint8_t* from) {
    return I32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
  }
  static RAPIDMOE_INLINE F32 halves(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

  // The shuffles put all the low halves before all the high halves, so one pair of them serves both.
  static RAPIDMOE_INLINE F32 half(U32 pairs, int which) {
    static constexpr uint8_t kLowThenHigh[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const Raw sorted = _mm256_permute4x64_epi64(Raw(lookup(U8(pairs), repeat<16>(kLowThenHigh))), 0b11'01'10'00);
    return _mm256_cvtph_ps(which == 0 ? _mm256_castsi256_si128(sorted) : _mm256_extracti128_si256(sorted, 1));
  }

  static RAPIDMOE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
  static RAPIDMOE_INLINE I32 nearest(F32 x) { return I32(_mm256_cvtps_epi32(x)); }

  static RAPIDMOE_INLINE unsigned marks(I32 holds) { return _mm256_movemask_ps(F32(holds)); }
  static RAPIDMOE_INLINE I32 compress(I32 v, unsigned marks) {
    const I32 lanes = bytes(reinterpret_cast<const uint8_t*>(&kSetBits.of[marks].positions));
    return I32(_mm256_permutevar8x32_epi32(Raw(v), Raw(lanes)));
  }
  static RAPIDMOE_INLINE void narrow(I32 v, uint8_t* out) {
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(Raw(v)), _mm256_extracti128_si256(Raw(v), 1));
    store(out, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
  }

  static RAPIDMOE_INLINE I32 first_words(const void* from, int count) {
    return I32(_mm256_maskload_epi32(static_cast<const int*>(from), Raw(I32{0, 1, 2, 3, 4, 5, 6, 7} < count)));
  }
  static RAPIDMOE_INLINE I32 first_bytes(const uint8_t* from, int count) {
    return count >= kLanes ? bytes(from) : Vectors::first_bytes(from, count);
  }
  static RAPIDMOE_INLINE void store_first(void* to, I32 words, int count) {
    if (count < kLanes) return Vectors::store_first(to, words, count);
    store(to, words);
  }

  static RAPIDMOE_INLINE void totals(I32 a, I32 b, int32_t* out) { add_lanes(Raw(a), Raw(b), out); }
};

}  // namespace

extern constexpr Kernels avx2_kernels = kernel_table<Avx2>("avx2");

}  // namespace rapidmoe
