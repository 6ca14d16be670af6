// Decodes coded vectors. kernels.hpp describes the codes, and what a weight's *level* is.
#pragma once

#include <type_traits>

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// Turns codes into levels, with one byte shuffle and any sign flip for each of a code's weights.
template <class Isa, Code C>
class Decoder {
  using U8 = typename Isa::U8;
  static constexpr int kNibbleBytes = kTileCodes / 2;
  static constexpr int kPlaneBytes = kTileCodes / 8;  // A sign plane has one bit for each code.
  static constexpr int kLastBytesStart = C.tile_bytes() - kNibbleBytes;

 public:
  // A zipped tile has four quarters. Each has its part of the nibbles, and then of the tile's last 32 bytes.
  static constexpr int kQuarterBytes = C.sign_planes > 0 ? 2 * kNibbleBytes : kNibbleBytes;
  static constexpr int kZippedBytes = 4 * kQuarterBytes;

  RAPIDMOE_INLINE explicit Decoder(const Codebook& book) {
    RAPIDMOE_UNROLL
    for (int d = 0; d < C.dims; ++d) tables_[d] = Isa::template repeat<kEntries>(book.levels[d]);
  }

  // Sets levels[d] to weight d of the tile's codes [first, first + Isa::kBytes).
  RAPIDMOE_INLINE void operator()(const uint8_t* tile, int first, U8* levels) const {
    const auto plane = [&](int d) { return tile + kNibbleBytes + d * kPlaneBytes; };
    decode<kPlaneBytes>(tile, plane, first, kSignBits.stored, levels);
  }

  // Interleaves one tile of four vectors byte by byte, because the multiply instructions add up groups of four adjacent
  // bytes. Zipping the codes costs less than zipping their levels.
  static RAPIDMOE_INLINE void zip(const uint8_t* const* vectors, int64_t offset, uint8_t* out) {
    using Run = std::conditional_t<(kQuarterBytes > Isa::kBytes), U8, typename Vectors<kQuarterBytes>::U8>;
    RAPIDMOE_UNROLL
    for (int at = 0; at < kQuarterBytes; at += sizeof(Run)) {
      const auto run = [&](int v) -> Run {
        const uint8_t* tile = vectors[v] + offset;
        if constexpr (sizeof(Run) > kNibbleBytes) {
          return Isa::join(tile, tile + kLastBytesStart);
        } else {
          return load<Run>(tile + (at < kNibbleBytes ? at : at - kNibbleBytes + kLastBytesStart));
        }
      };
      Run quarters[4];
      interleave_four(run(0), run(1), run(2), run(3), quarters);
      RAPIDMOE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) store(out + quarter * kQuarterBytes + at, quarters[quarter]);
    }
  }

  // Decodes a quarter of what `zip` made. In the l-th 16 bytes of levels[d], word i holds weight d of code
  // first + 16 l + 4 quarter + i, from each of the four vectors.
  RAPIDMOE_INLINE void operator()(const uint8_t* zipped, int first, int quarter, U8* levels) const {
    const auto plane = [&](int d) {
      const int byte = kNibbleBytes + d * kPlaneBytes + quarter % 2 * 4 - kLastBytesStart;
      return zipped + byte % 16 / 4 * kQuarterBytes + kNibbleBytes + byte / 16 * 16;
    };
    decode<16>(zipped + quarter * kQuarterBytes, plane, first, kSignBits.zipped[quarter / 2], levels);
  }

 private:
  // Gives the mask of each code's bit within its byte of a sign plane.
  struct alignas(64) SignBits {
    uint8_t stored[kTileCodes];
    uint8_t zipped[2][kTileCodes];  // Each half of a zipped tile has its own.
  };
  static constexpr SignBits kSignBits = [] {
    SignBits bits{};
    for (int code = 0; code < kTileCodes; ++code) {
      bits.stored[code] = uint8_t(1 << code / kPlaneBytes);
      for (int half = 0; half < 2; ++half) bits.zipped[half][code] = uint8_t(1 << (code / 16 * 2 + half));
    }
    return bits;
  }();

  // Looks up the entries in `nibbles`, and negates the weights whose bit is set in their sign plane. `sign_bits` says
  // which bit belongs to each code. The last weight's sign is not stored. It is the parity of the others.
  template <int SignBytes, class Plane>
  RAPIDMOE_INLINE void decode(const uint8_t* nibbles, const Plane& plane, int first, const uint8_t* sign_bits,
                              U8* levels) const {
    const U8 entries = Isa::nibbles(nibbles, first);
    if constexpr (C.sign_planes == 0) {
      RAPIDMOE_UNROLL
      for (int d = 0; d < C.dims; ++d) levels[d] = Isa::lookup(tables_[d], entries);
      return;
    }
    const U8 bit = load<U8>(sign_bits + first);
    typename Isa::Flips parity{};
    RAPIDMOE_UNROLL
    for (int d = 0; d < C.dims - 1; ++d) {
      const auto flips = Isa::flips(Isa::template repeat<SignBytes>(plane(d)), bit);
      levels[d] = Isa::flip(Isa::lookup(tables_[d], entries), flips);
      parity ^= flips;
    }
    levels[C.dims - 1] = Isa::flip(Isa::lookup(tables_[C.dims - 1], entries), parity);
  }

  U8 tables_[C.dims];
};

// Holds a vector's tail in the form of a tile. The codes that the tail lacks are zeros.
template <Code C>
struct WidenedTail {
  static constexpr int kEntryWords = kTileCodes / kOctetCodes;
  uint32_t words[C.tile_bytes() / 4];

  RAPIDMOE_INLINE void read(const uint8_t* tail, int octets) {
    __builtin_memset(words, 0, sizeof(words));
    for (int octet = 0; octet < octets; ++octet, tail += C.octet_bytes()) {
      words[octet] = load<uint32_t>(tail);
      // A sign plane is two words. Each nibble of one has a bit for the same nibble of every other word of entries.
      RAPIDMOE_UNROLL
      for (int d = 0; d < C.sign_planes; ++d)
        words[kEntryWords + 2 * d + octet % 2] |= (load<uint32_t>(tail + 4) >> d & 0x11111111) << octet / 2;
    }
  }

  RAPIDMOE_INLINE const uint8_t* tile() const { return reinterpret_cast<const uint8_t*>(words); }
};

// Stores the levels of one tile.
template <class Isa, Code C>
RAPIDMOE_INLINE void unpack_tile(const Decoder<Isa, C>& decode, const uint8_t* tile, uint8_t* out) {
  RAPIDMOE_UNROLL
  for (int first = 0; first < kTileCodes; first += Isa::kBytes) {
    typename Isa::U8 levels[C.dims];
    decode(tile, first, levels);
    RAPIDMOE_UNROLL
    for (int d = 0; d < C.dims; ++d) store(out + first + d * kTileCodes, levels[d]);
  }
}

}  // namespace
}  // namespace rapidmoe
