// Holds the kernels of attention over scattered tokens.
//
// The tokens are first gathered into strips of floats: keys along tokens, and values along dimensions. Scores and
// outputs are then both sums of scaled strips, which one kernel computes with nothing but loads and multiply-adds.
#pragma once

#include <utility>

#include "attention.hpp"

namespace rapidmoe {
namespace {

RAPIDMOE_INLINE float from_bf16(uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); }

// Writes elements [first, first + count) of a stored vector as floats. Both numbers are multiples of 32.
RAPIDMOE_INLINE void widen_stored(const void* vector, Storage storage, int first, int count, float* __restrict out) {
  for (int done = 0; done < count; done += kStrip) {
    if (storage == Storage::bf16) {
      const uint16_t* elements = static_cast<const uint16_t*>(vector) + first + done;
      RAPIDMOE_LOOP
      for (int i = 0; i < kStrip; ++i) out[done + i] = from_bf16(elements[i]);
    } else if (storage == Storage::int8) {
      const ByteBlock& block = static_cast<const ByteBlock*>(vector)[(first + done) / kStrip];
      const float scale = from_bf16(block.scale);
      RAPIDMOE_LOOP
      for (int i = 0; i < kStrip; ++i) out[done + i] = float(block.values[i]) * scale;
    } else {
      __builtin_memcpy(out + done, static_cast<const float*>(vector) + first + done, sizeof(FloatStrip));
    }
  }
}

// Prefetches elements [first, first + count) of a stored vector.
RAPIDMOE_INLINE void prefetch_stored(const void* vector, Storage storage, int first, int count) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(vector) + stored_bytes(storage, first);
  const uintptr_t end = start + stored_bytes(storage, count);
  for (uintptr_t line = start - start % kLineBytes; line < end; line += kLineBytes)
    prefetch(reinterpret_cast<void*>(line));
}

// Swaps the lanes of `a` whose number has the bit `Bit` with the lanes of `b` whose number lacks it. The compiler turns
// each of the two lists into a shuffle.
template <int Bit, class V, int... Lane>
RAPIDMOE_INLINE void swap_lanes(V& a, V& b, std::integer_sequence<int, Lane...>) {
  const V old_a = a;
  const V old_b = b;
  a = V{(Lane & Bit ? old_b[Lane ^ Bit] : old_a[Lane])...};
  b = V{(Lane & Bit ? old_b[Lane] : old_a[Lane ^ Bit])...};
}

// Transposes a square of vectors. Each pass exchanges one bit of a vector's number with that bit of a lane's.
template <class Isa, int Bit = 1>
RAPIDMOE_INLINE void transpose_lanes(typename Isa::F32* square) {
  RAPIDMOE_UNROLL
  for (int i = 0; i < Isa::kLanes; ++i)
    if (!(i & Bit)) swap_lanes<Bit>(square[i], square[i | Bit], std::make_integer_sequence<int, Isa::kLanes>{});
  if constexpr (2 * Bit < Isa::kLanes) transpose_lanes<Isa, 2 * Bit>(square);
}

// Implements `Kernels::gather_keys`. If there are fewer than 32 tokens, the last one fills the rest of each strip.
template <class Isa>
RAPIDMOE_KERNEL void gather_keys(TokenList tokens, int first, int count, FloatStrip* out) {
  using F32 = typename Isa::F32;
  for (int done = 0; done < count; done += kGatheredStrips) {
    const int elements = smaller(kGatheredStrips, count - done);
    for (int first_token = 0; first_token < kStrip; first_token += Isa::kLanes) {
      alignas(F32) float keys[Isa::kLanes][kGatheredStrips];
      for (int i = 0; i < Isa::kLanes; ++i) {
        const StoredToken& token = tokens.at[smaller(first_token + i, tokens.count - 1)];
        const StoredToken& ahead = tokens.at[smaller(first_token + i + kStrip, tokens.listed - 1)];
        prefetch_stored(ahead.key, ahead.storage, first + done, elements);
        widen_stored(token.key, token.storage, first + done, elements, keys[i]);
      }
      for (int element = 0; element < elements; element += Isa::kLanes) {
        F32 square[Isa::kLanes];
        RAPIDMOE_UNROLL
        for (int i = 0; i < Isa::kLanes; ++i) square[i] = load<F32>(keys[i] + element);
        transpose_lanes<Isa>(square);
        RAPIDMOE_UNROLL
        for (int i = 0; i < Isa::kLanes; ++i) store(out[done + element + i].values + first_token, square[i]);
      }
    }
  }
}

RAPIDMOE_KERNEL void gather_values(TokenList tokens, int first, FloatStrip* out) {
  for (int i = 0; i < tokens.count; ++i) {
    const StoredToken& ahead = tokens.at[smaller(i + tokens.count, tokens.listed - 1)];
    prefetch_stored(ahead.value, ahead.storage, first, kStrip);
    widen_stored(tokens.at[i].value, tokens.at[i].storage, first, kStrip, out[i].values);
  }
}

// Implements `Kernels::add_strips`. It keeps two vectors of sums in registers for each of a few heads.
template <class Isa>
RAPIDMOE_KERNEL void add_strips(const FloatStrip* strips, int count, const StripProduct& product) {
  using F32 = typename Isa::F32;
  in_groups<Isa::kSums / 2>(product.heads, [&](int first, auto size) {
    const float* factors = product.factors + first * product.factor_stride;
    for (int column = 0; column < kStrip; column += 2 * Isa::kLanes) {
      float* sums = product.sums + first * product.sum_stride + column;
      F32 left[size.value], right[size.value];
      RAPIDMOE_UNROLL
      for (int head = 0; head < size.value; ++head) {
        left[head] = load<F32>(sums + head * product.sum_stride);
        right[head] = load<F32>(sums + head * product.sum_stride + Isa::kLanes);
      }
      for (int i = 0; i < count; ++i) {
        const F32 strip_left = load<F32>(strips[i].values + column);
        const F32 strip_right = load<F32>(strips[i].values + column + Isa::kLanes);
        RAPIDMOE_UNROLL
        for (int head = 0; head < size.value; ++head) {
          const F32 factor = broadcast<F32>(factors[head * product.factor_stride + i]);
          left[head] = Isa::fma(factor, strip_left, left[head]);
          right[head] = Isa::fma(factor, strip_right, right[head]);
        }
      }
      RAPIDMOE_UNROLL
      for (int head = 0; head < size.value; ++head) {
        store(sums + head * product.sum_stride, left[head]);
        store(sums + head * product.sum_stride + Isa::kLanes, right[head]);
      }
    }
  });
}

template <class Isa>
RAPIDMOE_KERNEL void softmax(float* scores, int count, float scale, float sink) {
  for (int i = 0; i < count; ++i) scores[i] *= scale;
  const int padded = (count + kStrip - 1) / kStrip * kStrip;
  const float inverse = 1 / exponentiate<Isa>(scores, count, padded, sink).sum;
  for (int i = 0; i < padded; ++i) scores[i] *= inverse;
}

}  // namespace
}  // namespace rapidmoe
