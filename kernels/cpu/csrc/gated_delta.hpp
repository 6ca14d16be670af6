// Defines the operands of the kernels in isa/gated_delta.hpp.
#pragma once

#include <cstdint>

namespace rapidmoe {

// A value head's state is a [key dim, value dim] matrix whose columns evolve independently. It is stored in tiles of
// this many columns, as [tile][key dim][column], so that a tile is read in order and stays in L1 from token to token.
constexpr int kStateColumns = 32;

// Describes one token as one value head sees it.
struct DeltaToken {
  const float *query, *key;  // Both are normalized, and the query is scaled.
  const float* value;
  float* out;
  float decay, beta;
  // If each key channel has its own decay, these are those decays and the key times them, and `decay` is 1.
  const float *channel_decays = nullptr, *decayed_key = nullptr;
};

}  // namespace rapidmoe
