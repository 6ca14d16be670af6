// Defines the types whose weights are floats. GGUF has no blocks of them, but a panel holds them 32 at a time.
#pragma once

#include "block.hpp"

namespace rapidmoe {
namespace {

constexpr QuantType float_type(int id, int weight_bytes) {
  return {.id = id, .block_weights = kSubBlock, .block_bytes = kSubBlock * weight_bytes};
}

struct F32 {
  static constexpr QuantType kType = float_type(/*id=*/0, /*weight_bytes=*/4);

  template <class Isa>
  static RAPIDMOE_INLINE typename Isa::F32 weight(Block<Isa> block, int index) {
    return typename Isa::F32(block.word(index));
  }
};

struct F16 {
  static constexpr QuantType kType = float_type(/*id=*/1, /*weight_bytes=*/2);

  template <class Isa>
  static RAPIDMOE_INLINE typename Isa::F32 weight(Block<Isa> block, int index) {
    return Isa::half(block.word(index / 2), index % 2);
  }
};

// A weight is the upper half of a float32.
struct BF16 {
  static constexpr QuantType kType = float_type(/*id=*/30, /*weight_bytes=*/2);

  template <class Isa>
  static RAPIDMOE_INLINE typename Isa::F32 weight(Block<Isa> block, int index) {
    const auto pair = block.word(index / 2);
    return typename Isa::F32(index % 2 ? pair & 0xFFFF0000 : pair << 16);
  }
};

}  // namespace
}  // namespace rapidmoe
