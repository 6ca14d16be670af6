// Builds the kernels for any little-endian CPU. They use 16-byte vectors, and loops where the other instruction sets
// have an instruction. vectors.hpp describes the primitives.
#include "table.hpp"

namespace rapidmoe {
namespace {

struct Portable : Vectors<16> {
  template <int N>
  static RAPIDMOE_INLINE U8 repeat(const uint8_t* from) {
    typedef uint64_t U64 __attribute__((vector_size(kBytes)));
    if constexpr (N == 8) return U8(load<uint64_t>(from) + U64{});
    return load<U8>(from);
  }

  // Of the low nibbles of 32 bytes followed by their high nibbles, returns the 16 from `first` on.
  static RAPIDMOE_INLINE U8 nibbles(const uint8_t* from, int first) {
    return U8(load<U32>(from + first % 32) >> (first / 32 * 4)) & 15;
  }

  static U8 lookup(U8 table, U8 index) {
    U8 found;
    for (int lane = 0; lane < kBytes; ++lane) found[lane] = table[index[lane]];
    return found;
  }

  using Flips = U8;
  static RAPIDMOE_INLINE Flips flips(U8 bytes, U8 bit) { return U8((bytes & bit) != 0) & kTopLevel; }
  static RAPIDMOE_INLINE U8 flip(U8 levels, Flips flips) { return levels ^ flips; }

  static RAPIDMOE_INLINE U8 negate(U8 values, U8 bytes, U8 bit) { return (bytes & bit) != 0 ? -values : values; }

  static RAPIDMOE_INLINE bool prefetches_floats() { return false; }

  static constexpr bool kUnrolls = false;
  static constexpr int kSums = 8;
  static constexpr int kAddsPerFold = 1;
  static constexpr int kLevelsPerFold = 129;  // An add() puts two products into 16 bits, and 2 x 129 x 127 < 2^15.

  // The shifts take out the low or the high half of each element, with its sign if it has one.
  struct Sum {
    I32 lanes{};
    I16 unfolded{};

    RAPIDMOE_INLINE void add(U8 levels, U8 x) {
      const I16 even_products = (I16(levels) & 255) * (I16(x) << 8 >> 8);
      const I16 odd_products = (I16(levels) >> 8 & 255) * (I16(x) >> 8);
      unfolded += even_products + odd_products;
    }
    template <int Factor = 1>
    RAPIDMOE_INLINE void fold() {
      lanes += Factor * ((I32(unfolded) << 16 >> 16) + (I32(unfolded) >> 16));
      unfolded = I16{};
    }
  };

  static RAPIDMOE_INLINE U8 load_once(const void* from) { return load<U8>(from); }
  static RAPIDMOE_INLINE U8 splat(const int8_t* four) { return U8(load<int32_t>(four) + I32{}); }
  static RAPIDMOE_INLINE U32 gather(const uint32_t* table, const uint32_t* index) {
    return U32{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
  }

  static RAPIDMOE_INLINE I32 bytes(const uint8_t* from) { return I32{from[0], from[1], from[2], from[3]}; }
  static RAPIDMOE_INLINE F32 halves(const uint16_t* from) { return half(U32{from[0], from[1], from[2], from[3]}, 0); }

  // Scales are often subnormal, and arithmetic on subnormal floats is slow, so those are converted as integers.
  static RAPIDMOE_INLINE F32 half(U32 pairs, int which) {
    const U32 bits = pairs >> (16 * which);
    const I32 magnitude = I32(bits & 0x7FFF);
    const I32 if_subnormal = I32(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
    const I32 if_normal = (magnitude << 13) + 0x38000000;
    const I32 exponent_if_not_finite = (magnitude >= 0x7C00) & 0x7F800000;
    return F32(U32((magnitude < 0x400 ? if_subnormal : if_normal) | exponent_if_not_finite) | (bits & 0x8000) << 16);
  }

  static RAPIDMOE_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

  static RAPIDMOE_INLINE I32 nearest(F32 x) {
    const F32 signed_half = F32((U32(x) & 0x80000000) | U32(broadcast<F32>(0.5f)));
    return __builtin_convertvector(x + signed_half, I32);
  }

  static RAPIDMOE_INLINE unsigned marks(I32 holds) {
    return (holds[0] & 1) | (holds[1] & 2) | (holds[2] & 4) | (holds[3] & 8);
  }
  static RAPIDMOE_INLINE I32 compress(I32 v, unsigned marks) {
    I32 packed{};
    int count = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      packed[count] = v[lane];
      count += marks >> lane & 1;
    }
    return packed;
  }
  static RAPIDMOE_INLINE void narrow(I32 v, uint8_t* out) {
    for (int lane = 0; lane < kLanes; ++lane) out[lane] = v[lane];
  }

  static RAPIDMOE_INLINE void totals(I32 a, I32 b, int32_t* out) {
    out[0] = a[0] + a[1] + a[2] + a[3];
    out[1] = b[0] + b[1] + b[2] + b[3];
  }
};

}  // namespace

extern constexpr Kernels portable_kernels = kernel_table<Portable>("portable");

}  // namespace rapidmoe
