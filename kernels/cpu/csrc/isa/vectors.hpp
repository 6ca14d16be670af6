// Says what the kernel templates need from an instruction set. They use the compiler's vector types for plain
// arithmetic. For the rest they use a struct `Isa`, which derives from `Vectors` and adds these members:
//
//   repeat<N>(p)           Fills a vector with copies of N bytes. A shorter vector takes as many as it has room for.
//   nibbles(p, i)          Of the low nibbles of 32 bytes followed by their high nibbles, returns [i, i + kBytes).
//   lookup(table, i)       Returns table[i] in each byte. Every 16 bytes have a table of their own.
//   Flips, flips(v, b)     Marks the bytes in which v has the single bit that b has. Marks combine with ^.
//   flip(levels, f)        Replaces each marked level by 31 - level.
//   join(p, q)             Loads half a vector from each address. Only vectors of 64 bytes need it.
//   negate(v, bytes, b)    Negates the bytes of v in which `bytes` has the single bit that b has.
//   Sum                    Has 32-bit `lanes` that each add up four products of a level and an int8. Call fold()
//                          before reading the lanes, and as often as kLevelsPerFold asks. If that limit is below
//                          255, fold<N>() also multiplies the products since the last fold by N.
//   kLevelsPerFold         Limits the add()s between folds: their largest levels may add up to this. It is over 4 x 31.
//   kSums, kAddsPerFold    Say how many Sums a loop can keep in registers, and how far to unroll it.
//   kUnrolls               Says whether the matrix kernels are worth the time that unrolling takes to compile.
//   prefetches_floats()    Says whether prefetches speed up reading floats in order. On Zen 3 they slow it down.
//   load_once(p)           Loads a vector that stays in a register for all its uses.
//   splat(p)               Puts the same four bytes in every lane.
//   gather(table, p)       Returns table[p[i]] in lane i.
//   bytes(p), halves(p)    Load one byte or one fp16 value for each lane, and widen it.
//   half(v, i)             Widens the fp16 value in each lane's low half if i is 0, and in its high half if i is 1.
//   fma(a, b, c)           Returns a x b + c.
//   nearest(v)             Rounds floats to integers.
//   marks(c)               Returns a bit for each lane, which is set where the comparison c holds.
//   compress(v, marks)     Moves the marked lanes to the front, in order. The other lanes are undefined.
//   narrow(v, out)         Writes each lane, which is below 256, as one byte.
//   totals(a, b, out)      Writes the sum of a's lanes and the sum of b's.
//
// Each instruction set's file is compiled with its own flags. Its `Isa` is in an unnamed namespace and these headers
// call no out-of-line library templates, so the linker can never hand its code to a CPU that lacks the instructions.
#pragma once

#include <cstdint>
#include <utility>

#include "../kernels.hpp"

#define RAPIDMOE_INLINE inline __attribute__((always_inline))
// This also inlines a kernel's lambdas, so that their sums stay in registers.
#define RAPIDMOE_KERNEL __attribute__((flatten))
// This marks a kernel that needs every register for itself.
#define RAPIDMOE_APART __attribute__((flatten, noinline))
#define RAPIDMOE_UNROLL _Pragma("GCC unroll 16")
// This keeps a short loop a loop. Once unrolled, it would no longer be vectorised.
#define RAPIDMOE_LOOP _Pragma("GCC unroll 1")

namespace rapidmoe {
namespace {

// Names the vector types of N bytes. A lane is 32 bits.
template <int N>
struct Vectors {
  static constexpr int kBytes = N;
  static constexpr int kLanes = N / 4;
  typedef uint8_t U8 __attribute__((vector_size(N)));
  typedef int16_t I16 __attribute__((vector_size(N)));
  typedef uint16_t U16 __attribute__((vector_size(N)));
  typedef int32_t I32 __attribute__((vector_size(N)));
  typedef uint32_t U32 __attribute__((vector_size(N)));
  typedef float F32 __attribute__((vector_size(N)));

  // These three take only the first `count` lanes' worth of memory, if that is less than all. Loads fill up with zeros.
  // An instruction set with masks has its own.
  static RAPIDMOE_INLINE I32 first_words(const void* from, int count) {
    I32 words{};
    __builtin_memcpy(&words, from, 4 * (count < kLanes ? count : kLanes));
    return words;
  }
  static RAPIDMOE_INLINE I32 first_bytes(const uint8_t* from, int count) {
    int32_t widened[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) widened[lane] = lane < count ? from[lane] : 0;
    return first_words(widened, kLanes);
  }
  static RAPIDMOE_INLINE void store_first(void* to, I32 words, int count) {
    __builtin_memcpy(to, &words, 4 * (count < kLanes ? count : kLanes));
  }
};

template <class V>
RAPIDMOE_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
RAPIDMOE_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Returns a vector with x in every lane. x - 0 is exactly x, so this costs no more than the broadcast.
template <class V>
RAPIDMOE_INLINE V broadcast(float x) {
  return x - V{};
}

// Unlike std::min and std::max, these two also take vectors, and are never compiled out of line.
template <class T>
RAPIDMOE_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
RAPIDMOE_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class V>
struct Interleaved {
  V low, high;
};

// Returns the index, among the elements of two vectors in a row, of element i of their `Interleaved::low`.
consteval int interleaved_source(int i, int elements, int per_16_bytes) {
  return i / per_16_bytes * per_16_bytes + i % per_16_bytes / 2 + i % 2 * elements;
}

// Alternates the elements of a and b within every 16 bytes. `low` has those of the first 8 bytes, and `high` the rest.
template <class V, int... I>
RAPIDMOE_INLINE Interleaved<V> interleave(V a, V b, std::integer_sequence<int, I...>) {
  constexpr int kGroup = 16 / sizeof(a[0]);
  return {.low = __builtin_shufflevector(a, b, interleaved_source(I, sizeof...(I), kGroup)...),
          .high = __builtin_shufflevector(a, b, (interleaved_source(I, sizeof...(I), kGroup) + kGroup / 2)...)};
}

template <class V>
RAPIDMOE_INLINE Interleaved<V> interleave(V a, V b) {
  return interleave(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// Alternates the bytes of four vectors. Within every 16 bytes, quarter i has their bytes 4 i to 4 i + 3.
template <class U8>
RAPIDMOE_INLINE void interleave_four(U8 a, U8 b, U8 c, U8 d, U8* quarters) {
  using U16 = typename Vectors<sizeof(U8)>::U16;
  const auto ab = interleave(a, b);
  const auto cd = interleave(c, d);
  const auto low = interleave(U16(ab.low), U16(cd.low));
  const auto high = interleave(U16(ab.high), U16(cd.high));
  quarters[0] = U8(low.low);
  quarters[1] = U8(low.high);
  quarters[2] = U8(high.low);
  quarters[3] = U8(high.high);
}

constexpr int kLineBytes = 64;

// Starts reading a cache line into L2. It cannot fault, so the address may lie past an array's end.
// Call it only from code that is always inlined or does more, because GCC drops calls to a lambda that only prefetches.
RAPIDMOE_INLINE void prefetch(const void* address) { __builtin_prefetch(address, /*write=*/0, /*locality=*/2); }

// Passes a compile-time number to a lambda.
template <int N>
struct Constant {
  static constexpr int value = N;
  constexpr operator int() const { return N; }
};

// Calls body(Constant<n>) with the smaller of `count`, which is positive, and Most.
template <int Most, int N = 1, class Body>
RAPIDMOE_INLINE void with_constant(int count, const Body& body) {
  if constexpr (N < Most)
    if (count > N) return with_constant<Most, N + 1>(count, body);
  body(Constant<N>{});
}

// Covers [first, count) with calls of body(start, Constant<size>). The size is Most for as long as that fits, and is
// then halved until nothing is left.
template <int Most, class Body>
RAPIDMOE_INLINE void in_groups(int count, const Body& body, int first = 0) {
  for (; first + Most <= count; first += Most) body(first, Constant<Most>{});
  if constexpr (Most > 1) in_groups<Most / 2>(count, body, first);
}

}  // namespace
}  // namespace rapidmoe
