// Products with coded vectors: gate and up as dot products, down as a weighted sum.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// Turns codes into levels: one byte shuffle per weight of the code, then a sign flip.
//
// With Zip = 4 it reads a tile in which four vectors are interleaved byte by byte. That is the same format with every
// part four times as long, and the levels come out in the groups of four that the multiply instructions add up.
template <class Isa, int Dims, int Zip = 1>
class Decoder {
  using U8 = typename Isa::U8;
  static constexpr int kNibbleBytes = kTileCodes / 2 * Zip, kPlaneBytes = kTileCodes / 8 * Zip;

 public:
  static constexpr int kCodes = kTileCodes * Zip;

  RAPIDMOE_INLINE explicit Decoder(const Codebook& book) {
    RAPIDMOE_UNROLL
    for (int d = 0; d < Dims; ++d) tables_[d] = Isa::template repeat<kEntries>(book.levels[d]);
  }

  // levels[d] = weight d of codes [first, first + Isa::kBytes)
  RAPIDMOE_INLINE void operator()(const uint8_t* tile, unsigned first, U8 (&levels)[Dims]) const {
    const U8 entries = Isa::template nibbles<kNibbleBytes>(tile, first);
    const U8 bit = load<U8>(kSignBits.of_code + first);
    const uint8_t* planes = tile + kNibbleBytes + first % kPlaneBytes;
    typename Isa::Flips parity{};
    RAPIDMOE_UNROLL
    for (int d = 0; d < Dims - 1; ++d) {
      const auto flips = Isa::flips(Isa::template repeat<kPlaneBytes>(planes + d * kPlaneBytes), bit);
      levels[d] = Isa::flip(Isa::lookup(tables_[d], entries), flips);
      parity ^= flips;
    }
    levels[Dims - 1] = Isa::flip(Isa::lookup(tables_[Dims - 1], entries), parity);
  }

 private:
  struct alignas(64) SignBits {
    uint8_t of_code[kCodes];
  };
  static constexpr SignBits kSignBits = [] {
    SignBits bits{};
    for (int code = 0; code < kCodes; ++code) bits.of_code[code] = uint8_t(1 << code / kPlaneBytes);
    return bits;
  }();

  U8 tables_[Dims];
};

// Stores a neuron's gate levels, and then its up levels.
template <class Isa, int Dims>
RAPIDMOE_INLINE void unpack_neuron(const Decoder<Isa, Dims>& decode, const uint8_t* tile, const uint8_t* ahead,
                                   int hidden, uint8_t* out) {
  for (int column = 0; column < 2 * hidden; column += tile_weights(Dims)) {
    prefetch(ahead);
    RAPIDMOE_UNROLL
    for (int first = 0; first < kTileCodes; first += Isa::kBytes) {
      typename Isa::U8 levels[Dims];
      decode(tile, first, levels);
      RAPIDMOE_UNROLL
      for (int d = 0; d < Dims; ++d) store(out + column + first + d * kTileCodes, levels[d]);
    }
    tile += tile_bytes(Dims), ahead += tile_bytes(Dims);
  }
}

// One neuron against one input, straight from the registers. Gate and up go side by side and share the input's loads.
template <class Isa, int Dims>
RAPIDMOE_INLINE void project_codes(const Decoder<Isa, Dims>& decode, const uint8_t* tile, const uint8_t* ahead,
                                   int hidden, const int8_t* input, int32_t* out) {
  using U8 = typename Isa::U8;
  const int vector_bytes = hidden / tile_weights(Dims) * tile_bytes(Dims);
  typename Isa::Sum sums[2];
  for (const int8_t* end = input + hidden; input < end; input += tile_weights(Dims)) {
    prefetch(ahead), prefetch(ahead + tile_bytes(Dims));
    RAPIDMOE_UNROLL
    for (int first = 0; first < kTileCodes; first += Isa::kBytes) {
      RAPIDMOE_UNROLL
      for (int v = 0; v < 2; ++v) {
        U8 levels[Dims];
        decode(tile + v * vector_bytes, first, levels);
        RAPIDMOE_UNROLL
        for (int d = 0; d < Dims; ++d) sums[v].add(levels[d], load<U8>(input + first + d * kTileCodes));
        if ((first / Isa::kBytes + 1) * Dims % 4 == 0) sums[v].fold();
      }
    }
    tile += tile_bytes(Dims), ahead += 2 * tile_bytes(Dims);
  }
  Isa::totals(sums[0].lanes, sums[1].lanes, out);
}

// The unpacked levels of `Vectors` vectors against `Inputs` inputs.
template <class Isa, int Vectors, int Inputs>
RAPIDMOE_INLINE void project_levels(const uint8_t* unpacked, int64_t hidden, const int8_t* const* inputs, int32_t* out,
                                    int64_t stride) {
  using U8 = typename Isa::U8;
  typename Isa::Sum sums[Inputs][Vectors];
  for (int64_t column = 0; column < hidden; column += Isa::kAddsPerFold * Isa::kBytes) {
    RAPIDMOE_UNROLL
    for (int at = 0; at < Isa::kAddsPerFold * Isa::kBytes; at += Isa::kBytes) {
      U8 levels[Vectors];
      RAPIDMOE_UNROLL
      for (int v = 0; v < Vectors; ++v) levels[v] = load<U8>(unpacked + v * hidden + column + at);
      RAPIDMOE_UNROLL
      for (int i = 0; i < Inputs; ++i) {
        const U8 x = Isa::load_once(inputs[i] + column + at);
        RAPIDMOE_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[i][v].add(levels[v], x);
      }
    }
    RAPIDMOE_UNROLL
    for (int i = 0; i < Inputs * Vectors; ++i) sums[i / Vectors][i % Vectors].fold();
  }
  RAPIDMOE_UNROLL
  for (int i = 0; i < Inputs; ++i) {
    RAPIDMOE_UNROLL
    for (int v = 0; v < Vectors; v += 2) Isa::totals(sums[i][v].lanes, sums[i][v + 1].lanes, out + i * stride + v);
  }
}

template <class Isa>
RAPIDMOE_APART void project_unpacked(const uint8_t* unpacked, int neurons, int hidden, const int8_t* const* inputs,
                                     int input_count, int32_t* out, int stride) {
  in_groups<4>(input_count, [&](int input, auto inputs_at_once) {
    in_groups<Isa::kSums / 8>(neurons, [&](int n, auto at_once) {
      project_levels<Isa, 2 * at_once, inputs_at_once>(unpacked + n * 2 * hidden, hidden, inputs + input,
                                                       out + input * stride + 2 * n, stride);
    });
  });
}

template <class Isa, int Dims>
RAPIDMOE_KERNEL void project(const Codebook& book, VectorList neurons, int hidden, const int8_t* const* inputs,
                             int input_count, int32_t* out, uint8_t* scratch) {
  const Decoder<Isa, Dims> decode(book);
  if (input_count == 1) {
    for (int n = 0; n < neurons.count; ++n)
      project_codes(decode, neurons.at[n], neurons.ahead[n], hidden, inputs[0], out + 2 * n);
    return;
  }

  // Unpack as many neurons as stay in L1, and run every input past them.
  const int most = larger(1, kUnpackedBytes / (4 * hidden)) * 2;
  for (int first = 0; first < neurons.count; first += most) {
    const int count = smaller(most, neurons.count - first);
    for (int n = 0; n < count; ++n)
      unpack_neuron(decode, neurons.at[first + n], neurons.ahead[first + n], hidden, scratch + n * 2 * hidden);
    project_unpacked<Isa>(scratch, count, hidden, inputs, input_count, out + 2 * first, 2 * neurons.count);
  }
}

// Adds one register of columns, in each of a code's Dims places, to `Terms` terms.
// `levels_of(quad, levels)` supplies the zipped levels of vectors [4 quad, 4 quad + 4).
template <class Isa, int Dims, int Terms, class Levels>
RAPIDMOE_INLINE void combine_columns(const Levels& levels_of, int quads, const Term* terms, int column) {
  using I32 = typename Isa::I32;
  typename Isa::Sum sums[Terms][Dims];
  const auto add = [&](int first, auto size) {
    RAPIDMOE_UNROLL
    for (int step = 0; step < size.value; ++step) {
      const int64_t quad = int64_t(first) + step;
      typename Isa::U8 levels[Dims];
      levels_of(quad, levels);
      RAPIDMOE_UNROLL
      for (int t = 0; t < Terms; ++t) {
        const auto coefficients = Isa::splat(terms[t].coefficients + 4 * quad);
        RAPIDMOE_UNROLL
        for (int d = 0; d < Dims; ++d) sums[t][d].add(levels[d], coefficients);
      }
    }
    RAPIDMOE_UNROLL
    for (int i = 0; i < Terms * Dims; ++i) sums[i / Dims][i % Dims].fold();
  };
  in_groups<4>(quads, add);
  RAPIDMOE_UNROLL
  for (int i = 0; i < Terms * Dims; ++i) {
    const Term term = terms[i / Dims];
    const I32 exact = 2 * sums[i / Dims][i % Dims].lanes - kTopLevel * term.coefficient_sum;
    int32_t* out = term.out + column + i % Dims * kTileCodes;
    store(out, load<I32>(out) + Isa::nearest(__builtin_convertvector(exact, typename Isa::F32) * term.scale));
  }
}

template <class Isa, int Dims>
RAPIDMOE_APART void combine_unpacked(const typename Isa::U8 (*unpacked)[Dims], int quads, const Term* terms,
                                     int term_count, int column) {
  const auto stored = [&](int64_t quad, typename Isa::U8(&levels)[Dims]) {
    RAPIDMOE_UNROLL
    for (int d = 0; d < Dims; ++d) levels[d] = Isa::load_once(&unpacked[quad][d]);
  };
  in_groups<Isa::kSums / Dims>(
      term_count, [&](int term, auto size) { combine_columns<Isa, Dims, size>(stored, quads, terms + term, column); });
}

template <class Isa, int Dims>
RAPIDMOE_KERNEL void combine(const Codebook& book, VectorList vectors, int first_tile, int last_tile, const Term* terms,
                             int term_count, uint8_t* scratch) {
  using U8 = typename Isa::U8;
  constexpr int kZippedBytes = 4 * tile_bytes(Dims), kNibbleBytes = kTileCodes / 2, kPlaneBytes = kTileCodes / 8;
  const Decoder<Isa, Dims, 4> decode(book);
  const int quads = vectors.count / 4;
  uint8_t* const zipped = scratch;
  auto* const unpacked = reinterpret_cast<U8(*)[Dims]>(scratch + kSpan * tile_bytes(4));

  for (int tile = first_tile; tile < last_tile; ++tile) {
    const int offset = tile * tile_bytes(Dims);
    for (int quad = 0; quad < quads; ++quad) {
      uint8_t* out = zipped + quad * kZippedBytes;
      Isa::template zip<kNibbleBytes>(vectors.at + 4 * quad, offset, out);
      RAPIDMOE_UNROLL
      for (int at = kNibbleBytes; at < kZippedBytes / 4; at += kPlaneBytes)
        Isa::template zip<kPlaneBytes>(vectors.at + 4 * quad, offset + at, out + 4 * at);
    }
    for (int first = 0; first < decode.kCodes; first += Isa::kBytes) {
      const int column = tile * tile_weights(Dims) + first / 4, pass = first / Isa::kBytes;
      const auto decoded = [&](int64_t quad, U8(&levels)[Dims]) {
        // One at a time: a burst of prefetches would stall on the core's miss buffers.
        prefetch(vectors.ahead[4 * quad + pass % 4] + offset);
        decode(zipped + quad * kZippedBytes, first, levels);
      };
      for (int v = vectors.count + pass; v < vectors.ahead_count; v += decode.kCodes / Isa::kBytes)
        prefetch(vectors.ahead[v] + offset);
      if (term_count == 1) {
        combine_columns<Isa, Dims, 1>(decoded, quads, terms, column);
        continue;
      }
      for (int quad = 0; quad < quads; ++quad) decoded(quad, unpacked[quad]);
      combine_unpacked<Isa, Dims>(unpacked, quads, terms, term_count, column);
    }
  }
}

}  // namespace
}  // namespace rapidmoe
