// Multiplies unpacked sub-blocks by their inputs. A *tile* is a few vectors of rows by a few inputs, whose sums stay in
// registers. The arithmetic for one row and one input is the same in a tile of any size.
//
// There is one class for levels and one for floats. Each holds an unpacked sub-block of one vector of rows, and has:
//
//   Inputs                              Holds the inputs that a sub-block multiplies.
//   kTileSums                           Says how many pairs of a vector and an input a tile has room for.
//   unpack<Type>(block, s)              Sets it to sub-block s of a block.
//   add(weights, inputs, zero, totals)  Adds the product of weights[v] and inputs[i] to totals[i][v].
#pragma once

#include "types/block.hpp"

namespace rapidmoe {
namespace {

// Holds a sub-block of integer levels. With two `Digits`, a level is held as two nibbles, whose sums are apart.
template <class Isa, int Groups, bool HasMinimum, int Digits, int QuadsPerFold>
struct LevelWeights {
  using U8 = typename Isa::U8;
  using F32 = typename Isa::F32;
  using Inputs = RoundedInputs;

  static constexpr int kGroupQuads = kQuads / Groups;
  // A pair takes a register for each digit's sum, and another if it is folded partway through a group. These sizes
  // measured fastest with AVX2's 16 registers. AVX-512 has twice as many, but keeps the totals in them too.
  static constexpr bool kFoldsPartway = QuadsPerFold > 1 && QuadsPerFold < kGroupQuads;
  static constexpr int kTileSums = Digits == 2 ? 4 : kFoldsPartway ? 6 : 8;

  U8 quads[kQuads][Digits];
  F32 steps[Groups], minimums[Groups];

  template <class Type>
  RAPIDMOE_INLINE void unpack(Block<Isa> block, int s) {
    SubBlock<Isa> unpacked;
    Type::unpack(block, s, unpacked);
    RAPIDMOE_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      RAPIDMOE_UNROLL
      for (int digit = 0; digit < Digits; ++digit)
        quads[q][digit] = U8(bits_of_bytes(unpacked.quads[q], 4 * digit, 8 / Digits));
    }
    RAPIDMOE_UNROLL
    for (int group = 0; group < Groups; ++group) {
      steps[group] = unpacked.steps[group];
      if constexpr (HasMinimum) minimums[group] = unpacked.minimums[group];
    }
  }

  template <int Count, int Vectors>
  static RAPIDMOE_INLINE void add(const LevelWeights* weights, const Inputs* const (&inputs)[Count], float zero,
                                  F32 (&totals)[Count][Vectors]) {
    RAPIDMOE_UNROLL
    for (int group = 0; group < Groups; ++group) {
      Dot dots[Count][Vectors];
      RAPIDMOE_UNROLL
      for (int q = group * kGroupQuads; q < (group + 1) * kGroupQuads; ++q) {
        U8 levels[Vectors][Digits];
        RAPIDMOE_UNROLL
        for (int n = 0; n < Vectors * Digits; ++n)
          levels[n / Digits][n % Digits] = Isa::load_once(&weights[n / Digits].quads[q][n % Digits]);
        RAPIDMOE_UNROLL
        for (int i = 0; i < Count; ++i) {
          const U8 x = Isa::splat(inputs[i]->values + 4 * q);
          RAPIDMOE_UNROLL
          for (int v = 0; v < Vectors; ++v) dots[i][v].add(levels[v], x, q);
        }
      }
      RAPIDMOE_UNROLL
      for (int i = 0; i < Count; ++i) {
        RAPIDMOE_UNROLL
        for (int v = 0; v < Vectors; ++v)
          totals[i][v] = weights[v].add_group(group, dots[i][v].result(), *inputs[i], zero, totals[i][v]);
      }
    }
  }

 private:
  // Sums the products of one group's levels with the inputs' values, exactly.
  struct Dot {
    typename Isa::Sum sums[Digits];

    RAPIDMOE_INLINE void add(const U8 (&levels)[Digits], U8 x, int q) {
      RAPIDMOE_UNROLL
      for (int digit = 0; digit < Digits; ++digit) sums[digit].add(levels[digit], x);
      if ((q + 1) % QuadsPerFold != 0) return;
      sums[0].fold();
      if constexpr (Digits == 2) sums[1].template fold<16>();
    }

    RAPIDMOE_INLINE F32 result() const {
      return __builtin_convertvector(Digits == 1 ? sums[0].lanes : sums[0].lanes + sums[Digits - 1].lanes, F32);
    }
  };

  // Returns `total` plus one group's product. `dot` is the sum of its levels times the inputs' values.
  RAPIDMOE_INLINE F32 add_group(int group, F32 dot, const Inputs& inputs, float zero, F32 total) const {
    const F32 sum = broadcast<F32>(inputs.sums[group]);
    if constexpr (HasMinimum) {
      return Isa::fma(Isa::fma(dot, steps[group], minimums[group] * sum), broadcast<F32>(inputs.scales[group]), total);
    } else {
      // Both terms are small enough for a float to hold exactly, so nothing is lost when they cancel.
      const F32 centered = Isa::fma(sum, broadcast<F32>(-zero), dot);
      return Isa::fma(centered, steps[group] * inputs.scales[group], total);
    }
  }
};

// Holds a sub-block of floats.
template <class Isa>
struct FloatWeights {
  using F32 = typename Isa::F32;
  using Inputs = FloatInputs;

  static constexpr int kTileSums = 8;
  static constexpr int kSumColumns = 8;

  F32 columns[kSubBlock];

  template <class Type>
  RAPIDMOE_INLINE void unpack(Block<Isa> block, int) {
    RAPIDMOE_UNROLL
    for (int pair = 0; pair < kSubBlock; pair += 2) {
      columns[pair] = Type::weight(block, pair);
      columns[pair + 1] = Type::weight(block, pair + 1);
    }
  }

  // Every few columns have a sum of their own, so that their multiplications need not wait for those before them.
  template <int Count, int Vectors>
  static RAPIDMOE_INLINE void add(const FloatWeights* weights, const Inputs* const (&inputs)[Count], float /*zero*/,
                                  F32 (&totals)[Count][Vectors]) {
    for (int first = 0; first < kSubBlock; first += kSumColumns) {
      F32 sums[Count][Vectors] = {};
      RAPIDMOE_UNROLL
      for (int column = 0; column < kSumColumns; ++column) {
        RAPIDMOE_UNROLL
        for (int i = 0; i < Count; ++i) {
          const F32 x = broadcast<F32>(inputs[i]->values[first + column]);
          RAPIDMOE_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[i][v] = Isa::fma(weights[v].columns[first + column], x, sums[i][v]);
        }
      }
      RAPIDMOE_UNROLL
      for (int n = 0; n < Count * Vectors; ++n) totals[n / Vectors][n % Vectors] += sums[n / Vectors][n % Vectors];
    }
  }
};

// Returns the most quads, up to `quads`, that a `Sum` can take between folds if no level is above `top`.
template <class Isa>
constexpr int quads_per_fold(int top, int quads) {
  while (quads * top > Isa::kLevelsPerFold) quads /= 2;
  return quads;
}

// Chooses the class that holds a type's unpacked weights. Many types share one, and so share its tiles' code.
template <class Isa, class Type>
struct Unpacked {
  using Weights = FloatWeights<Isa>;
  static constexpr float kZero = 0;
};

template <class Isa, class Type>
  requires(input_format_of<Type>() != InputFormat::floats)
struct Unpacked<Isa, Type> {
  static constexpr Levels kLevels = Type::kLevels;
  // Smaller pairs of inputs fill a sum only as much as smaller levels would.
  static constexpr int kUnlimitedPair = 2 * 127;
  static constexpr int kPair = kLevels.limits_pairs ? kLargestPair : kUnlimitedPair;
  static constexpr int kTop = (kLevels.top * kPair + kUnlimitedPair - 1) / kUnlimitedPair;
  static constexpr int kDigits = kTop > Isa::kLevelsPerFold ? 2 : 1;
  static constexpr int kQuadsPerFold = quads_per_fold<Isa>(kDigits == 2 ? 15 : kTop, kQuads / kLevels.groups);

  using Weights = LevelWeights<Isa, kLevels.groups, kLevels.has_minimum, kDigits, kQuadsPerFold>;
  static constexpr float kZero = kLevels.zero;
};

}  // namespace
}  // namespace rapidmoe
