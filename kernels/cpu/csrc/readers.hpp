// Finds the vectors that read a stage, given their neurons' depths. With short vectors, looking at each depth in turn
// would take a good part of the time that the products take, so this looks at four neurons at once.
#pragma once

#include <cstring>

#include "kernels.hpp"
#include "set_bits.hpp"

namespace rapidmoe {

enum class Projection { gate_up, down };

// Lists, in order, the vectors of one projection that read a stage. An item is 2 x its neuron's place among the depths,
// plus 1 for an up vector.
class Readers {
 public:
  // `count` is at most kSpan.
  Readers(const uint8_t* depths, int count, int stage, Projection projection) {
    uint8_t padded[kSpan + kNeuronsAtOnce];
    std::memcpy(padded, depths, count);
    std::memset(padded + count, 0, kNeuronsAtOnce);
    const int shift = projection == Projection::down ? kDown * kDepthBits : 0;
    const uint32_t lowest_bits = projection == Projection::down ? 0x01010101 : 0x05050505;
    int listed = 0;
    for (int first = 0; first < count; first += kNeuronsAtOnce) {
      uint32_t word;
      std::memcpy(&word, padded + first, sizeof word);
      // A depth is 0, 1 or 2. So its high bit says that it reads the second stage, and either bit the first.
      const uint32_t reads = (word >> 1 | (stage == 0 ? word : 0)) >> shift & lowest_bits;
      const uint32_t pairs = (reads | reads >> 1) & 0x03030303;
      const SetBits& bits = kSetBits.of[pairs * 0x01041040 >> 24];  // The product has the four pairs in its top byte.
      const uint64_t items = bits.positions + uint64_t(2 * first) * 0x0101010101010101;
      std::memcpy(items_ + listed, &items, sizeof items);
      listed += bits.count;
    }
    count_ = listed;
  }

  const uint8_t* begin() const { return items_; }
  const uint8_t* end() const { return items_ + count_; }

 private:
  static constexpr int kNeuronsAtOnce = 4;
  static_assert(kMostStages == 2 && kDepthBits == 2);

  uint8_t items_[2 * kSpan];
  int count_;
};

}  // namespace rapidmoe
