// What the kernel templates ask of an instruction set. They use the compiler's vector types for plain arithmetic, and
// a struct `Isa` for the rest:
//
//   U8, I16, I32, U32, F32, kBytes, kLanes   from Vectors<N>
//   repeat<N>(p)         N bytes, repeated to fill a vector (or just the first vector's worth of them)
//   nibbles(p, i)        lanes [i, i + kBytes) of: the low nibbles of 32 bytes, then their high nibbles
//   lookup(table, i)     table[i] in each byte; the table repeats every 16 bytes
//   Flips, flips(v, b)   the lanes where v has the single bit that b has; they combine with ^
//   flip(levels, f)      31 - level in those lanes
//   zip<N>(rows, at, out)  out[4 i + r] = rows[r][at + i], for N bytes of four rows; but of 32, as x86 does it:
//                        the 16-byte parts of `out` in the order 0, 4, 1, 5, 2, 6, 3, 7
//   Sum                  32-bit lanes that each add up four level x int8 products; fold() after at most 4 add()s
//   kSums, kAddsPerFold  how many Sums a loop can keep in registers, and how far to unroll it
//   SignedSum, Signed    the same for int8 x int8 products over one Q8_0 block
//   load_once(p)         a load that stays in a register for all its uses
//   splat(p)             four bytes in every lane
//   gather(table, i)     table[i] in each 32-bit lane
//   halves(p)            fp16 values, widened
//   fma(a, b, c), nearest(v), totals(a, b, out)
//
// Each instruction set's file is compiled with its own flags. Its `Isa` is in an unnamed namespace and these headers
// call no out-of-line library templates, so the linker can never hand its code to a CPU that lacks the instructions.
#pragma once

#include <cstdint>

#include "../kernels.hpp"

#define RAPIDMOE_INLINE inline __attribute__((always_inline))
#define RAPIDMOE_KERNEL __attribute__((flatten))           // inlines lambdas too, so their sums stay in registers
#define RAPIDMOE_APART __attribute__((flatten, noinline))  // a kernel that needs every register for itself
#define RAPIDMOE_UNROLL _Pragma("GCC unroll 16")
#define RAPIDMOE_LOOP _Pragma("GCC unroll 1")  // a short loop, once unrolled, is no longer vectorised

namespace rapidmoe {
namespace {

template <int N>
struct Vectors {
  static constexpr int kBytes = N, kLanes = N / 4;
  typedef uint8_t U8 __attribute__((vector_size(N)));
  typedef int16_t I16 __attribute__((vector_size(N)));
  typedef int32_t I32 __attribute__((vector_size(N)));
  typedef uint32_t U32 __attribute__((vector_size(N)));
  typedef float F32 __attribute__((vector_size(N)));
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

// x - 0 is exactly x, so this costs no more than the broadcast.
template <class V>
RAPIDMOE_INLINE V broadcast(float x) {
  return x - V{};
}

template <class T>
RAPIDMOE_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
RAPIDMOE_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

RAPIDMOE_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

template <int N>
struct Constant {
  static constexpr int value = N;
  constexpr operator int() const { return N; }
};

// Covers [first, count) with calls of body(start, Constant<size>): sizes of Most, then halves of it for the rest.
template <int Most, class Body>
RAPIDMOE_INLINE void in_groups(int count, const Body& body, int first = 0) {
  for (; first + Most <= count; first += Most) body(first, Constant<Most>{});
  if constexpr (Most > 1) in_groups<Most / 2>(count, body, first);
}

}  // namespace
}  // namespace rapidmoe
