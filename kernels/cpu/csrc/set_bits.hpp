// Lists the set bits of every byte, for packing chosen items together without a branch.
#pragma once

#include <cstdint>

namespace rapidmoe {

// Describes a byte: `positions` has a byte for each of its set bits.
struct SetBits {
  uint64_t positions;
  int count;
};

inline constexpr auto kSetBits = [] {
  struct {
    SetBits of[256];
  } table{};
  for (int byte = 0; byte < 256; ++byte)
    for (uint64_t bit = 0; bit < 8; ++bit)
      if (byte >> bit & 1) table.of[byte].positions |= bit << 8 * table.of[byte].count++;
  return table;
}();

}  // namespace rapidmoe
