// Defines what a quant type's traits read and what they return.
//
// A vector's lanes are rows of the matrix, so a block's bit fields come apart with plain shifts, and no sum crosses
// lanes. A *quad* is the levels of four consecutive weights, one to a byte of the lane.
//
// A type's traits are a struct with these members:
//
//   kType                  Gives its number in GGUF, and the size of its block there.
//   kLevels                Says how an integer level becomes a weight.
//   unpack(block, s, out)  Unpacks sub-block s. The compiler finds what the sub-blocks of a block share.
//
// In place of the last two, a type of floats has weight(block, index). A type with a grid also has:
//
//   kPoints                Says how many points a block has.
//   index(block, n)        Returns where in the grid point n lies.
#pragma once

#include "../vectors.hpp"

namespace rapidmoe {
namespace {

constexpr int kQuads = kSubBlock / 4;
constexpr int kMostPoints = kLargestBlock / 4;  // A point of a grid has at least four weights.

// Describes a type's levels, which are unsigned. A weight is step x (level - zero), or else step x level + minimum.
struct Levels {
  int top;                    // No level is larger.
  int groups = 1;             // A sub-block has this many groups, 1 or 2, each with its own step and minimum.
  float zero = 0;             // It is a multiple of 1/2, so that subtracting it rounds nothing.
  bool has_minimum = false;   // Such a type has no zero.
  bool limits_pairs = false;  // Its inputs are rounded by pairs, which spares AVX2 from splitting its levels.
};

template <class Type>
constexpr InputFormat input_format_of() {
  if constexpr (requires { Type::kLevels; }) {
    if (Type::kLevels.groups == 2) return InputFormat::rounded_by_halves;
    return Type::kLevels.limits_pairs ? InputFormat::rounded_by_pairs : InputFormat::rounded;
  } else {
    return InputFormat::floats;
  }
}

// Holds an unpacked sub-block of each row.
template <class Isa>
struct SubBlock {
  typename Isa::U32 quads[kQuads];
  typename Isa::F32 steps[2], minimums[2];  // by group
};

// Moves each lane's bit `from` to bit `to`, with one shift.
template <class U32>
RAPIDMOE_INLINE U32 moved(U32 word, int from, int to) {
  return from >= to ? word >> (from - to) : word << (to - from);
}

// Returns `count` bits of each lane, from bit `first` on. In the result they start at bit `to`.
template <class U32>
RAPIDMOE_INLINE U32 bits(U32 word, int first, int count, int to = 0) {
  return moved(word, first, to) & (((1u << count) - 1) << to);
}

// Does the same within each byte.
template <class U32>
RAPIDMOE_INLINE U32 bits_of_bytes(U32 word, int first, int count, int to = 0) {
  return moved(word, first, to) & (((1u << count) - 1) * 0x01010101 << to);
}

template <class Isa>
RAPIDMOE_INLINE typename Isa::F32 as_float(typename Isa::U32 integers) {
  return __builtin_convertvector(typename Isa::I32(integers), typename Isa::F32);
}

// Replaces each byte of a quad, which is below 16, by that entry of a table.
template <class Isa>
RAPIDMOE_INLINE typename Isa::U32 translate(const uint8_t (&table)[16], typename Isa::U32 quad) {
  return typename Isa::U32(Isa::lookup(Isa::template repeat<16>(table), typename Isa::U8(quad)));
}

// Reads one block of `Isa::kLanes` consecutive rows of a panel. Words and bytes are counted as in GGUF's block, but
// without the scale if that is held apart.
template <class Isa>
struct Block {
  using U32 = typename Isa::U32;

  const uint8_t* words;
  const uint8_t* scales = nullptr;
  const uint32_t* table = nullptr;
  const uint32_t* indices = nullptr;  // [point of the block][row]

  RAPIDMOE_INLINE U32 word(int index) const { return load<U32>(words + index * 4 * kPanelRows); }
  RAPIDMOE_INLINE U32 byte(int index) const { return bits(word(index / 4), index % 4 * 8, 8); }

  // Returns the fp16 scale of a type that holds it apart from the words.
  RAPIDMOE_INLINE typename Isa::F32 d() const { return Isa::halves(reinterpret_cast<const uint16_t*>(scales)); }

  // Returns the block's point number n. `lookup_table` in weights/quant_types.py says how it is packed.
  RAPIDMOE_INLINE U32 point(int n) const { return Isa::gather(table, indices + n * Isa::kLanes); }
};

}  // namespace
}  // namespace rapidmoe
