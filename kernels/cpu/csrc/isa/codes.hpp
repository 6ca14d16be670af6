// Multiplies by coded vectors. `project` and `project_uses` compute gate and up as dot products, and `combine`
// and `combine_picks` compute down as a weighted sum. kernels.hpp describes the codes, and what a weight's *level* is.
#pragma once

#include "vectors.hpp"

namespace rapidmoe {
namespace {

// Turns codes into levels, with one byte shuffle and any sign flip for each of a code's weights.
template <class Isa, Code C>
class Decoder {
  using U8 = typename Isa::U8;
  static constexpr int kNibbleBytes = kTileCodes / 2;
  static constexpr int kPlaneBytes = kTileCodes / 8;  // A sign plane has one bit for each code.

 public:
  static constexpr int kZippedBytes = 4 * C.tile_bytes();

  RAPIDMOE_INLINE explicit Decoder(const Codebook& book) {
    RAPIDMOE_UNROLL
    for (int d = 0; d < C.dims; ++d) tables_[d] = Isa::template repeat<kEntries>(book.levels[d]);
  }

  // Sets levels[d] to weight d of the tile's codes [first, first + Isa::kBytes).
  RAPIDMOE_INLINE void operator()(const uint8_t* tile, int first, U8* levels) const {
    decode<kPlaneBytes>(tile, tile + kNibbleBytes, kPlaneBytes, first, kSignBits.stored, levels);
  }

  // Interleaves one tile of four vectors byte by byte, because the multiply instructions add up groups of four adjacent
  // bytes. Zipping the codes costs less than zipping their levels.
  static RAPIDMOE_INLINE void zip(const uint8_t* const* vectors, int64_t offset, uint8_t* out) {
    const uint8_t* const tiles[] = {vectors[0] + offset, vectors[1] + offset, vectors[2] + offset, vectors[3] + offset};
    Isa::template zip<kNibbleBytes>(tiles, 0, out);
    RAPIDMOE_UNROLL
    for (int at = kNibbleBytes; at < kZippedBytes / 4; at += kPlaneBytes)
      Isa::template zip<kPlaneBytes>(tiles, at, out + 4 * at);
  }

  // Decodes a quarter of what `zip` made. In the l-th 16 bytes of levels[d], word i holds weight d of code
  // first + 16 l + 4 quarter + i, from each of the four vectors.
  RAPIDMOE_INLINE void operator()(const uint8_t* zipped, int first, int quarter, U8* levels) const {
    decode<16>(zipped + quarter * kNibbleBytes, zipped + 4 * kNibbleBytes + quarter % 2 * 16, 4 * kPlaneBytes, first,
               kSignBits.zipped[quarter / 2], levels);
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
  template <int SignBytes>
  RAPIDMOE_INLINE void decode(const uint8_t* nibbles, const uint8_t* planes, int plane_stride, int first,
                              const uint8_t* sign_bits, U8* levels) const {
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
      const auto flips = Isa::flips(Isa::template repeat<SignBytes>(planes + d * plane_stride), bit);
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

// Stores a neuron's gate levels and then its up levels, while it prefetches the neuron at `ahead`.
template <class Isa, Code C>
RAPIDMOE_INLINE void unpack_neuron(const Decoder<Isa, C>& decode, const uint8_t* tile, const uint8_t* ahead, int hidden,
                                   uint8_t* out) {
  const VectorLayout layout{.code = C, .hidden = hidden};
  for (int v = 0; v < 2; ++v) {
    for (const uint8_t* end = out + layout.tail_start(); out < end; out += C.tile_weights()) {
      prefetch(ahead);
      unpack_tile(decode, tile, out);
      tile += C.tile_bytes();
      ahead += C.tile_bytes();
    }
    if (layout.octets() == 0) continue;
    prefetch(ahead);
    WidenedTail<C> tail;
    tail.read(tile, layout.octets());
    unpack_tile(decode, tail.tile(), out);
    out += C.tile_weights();
    tile += layout.tail_bytes();
    ahead += layout.tail_bytes();
  }
}

// Adds the products of one tile of each of two vectors to their two `sums`. They run side by side, to share the input's
// loads.
template <class Isa, Code C>
RAPIDMOE_INLINE void project_tiles(const Decoder<Isa, C>& decode, const uint8_t* one, const uint8_t* other,
                                   const int8_t* input, typename Isa::Sum* sums) {
  using U8 = typename Isa::U8;
  RAPIDMOE_UNROLL
  for (int first = 0; first < kTileCodes; first += Isa::kBytes) {
    RAPIDMOE_UNROLL
    for (int v = 0; v < 2; ++v) {
      U8 levels[C.dims];
      decode(v == 0 ? one : other, first, levels);
      RAPIDMOE_UNROLL
      for (int d = 0; d < C.dims; ++d) sums[v].add(levels[d], load<U8>(input + first + d * kTileCodes));
      const int adds = (first / Isa::kBytes + 1) * C.dims;
      if (adds % 4 == 0) sums[v].fold();
    }
  }
}

// Multiplies two vectors by one input without storing their levels. Before it reads some `bytes` at an `offset` into
// both, it calls prefetch_as_much(offset, bytes).
template <class Isa, Code C, class Prefetch>
RAPIDMOE_INLINE void project_pair(const Decoder<Isa, C>& decode, const uint8_t* one, const uint8_t* other,
                                  VectorLayout layout, const int8_t* input, int32_t* out,
                                  const Prefetch& prefetch_as_much) {
  const int64_t tail_offset = layout.whole_tiles() * C.tile_bytes();
  // The tails are widened first. A wide load stalls if the narrow stores that it covers are recent.
  WidenedTail<C> one_tail, other_tail;
  if (layout.octets() > 0) {
    one_tail.read(one + tail_offset, layout.octets());
    other_tail.read(other + tail_offset, layout.octets());
  }
  typename Isa::Sum sums[2];
  for (int64_t offset = 0; offset < tail_offset; offset += C.tile_bytes(), input += C.tile_weights()) {
    prefetch_as_much(offset, C.tile_bytes());
    project_tiles(decode, one + offset, other + offset, input, sums);
  }
  if (layout.octets() > 0) {
    prefetch_as_much(tail_offset, layout.tail_bytes());
    project_tiles(decode, one_tail.tile(), other_tail.tile(), input, sums);
  }
  Isa::totals(sums[0].lanes, sums[1].lanes, out);
}

// Multiplies the unpacked levels of `Vectors` vectors by `Inputs` inputs, keeping every sum in a register.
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

// Multiplies unpacked neurons by any number of inputs, in groups that fill the registers.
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

// Implements `CodeKernels::project`: the integer products of each neuron's gate and up levels with each int8 input.
template <class Isa, Code C>
RAPIDMOE_KERNEL void project(const Codebook& book, VectorList neurons, int hidden, const int8_t* const* inputs,
                             int input_count, int32_t* out, uint8_t* scratch) {
  const Decoder<Isa, C> decode(book);
  const VectorLayout layout{.code = C, .hidden = hidden};
  if (input_count == 1) {
    for (int n = 0; n < neurons.count; ++n) {
      const uint8_t* gate = neurons.at[n];
      const uint8_t* ahead = neurons.ahead[n];
      project_pair(decode, gate, gate + layout.bytes(), layout, inputs[0], out + 2 * n, [&](int64_t offset, int bytes) {
        prefetch(ahead + 2 * offset);
        prefetch(ahead + 2 * offset + bytes);
      });
    }
    return;
  }

  // Unpack as many neurons as stay in L1, and run every input past them.
  const int columns = layout.columns();
  const int neurons_at_once = larger(1, kUnpackedBytes / (4 * columns)) * 2;
  for (int first = 0; first < neurons.count; first += neurons_at_once) {
    const int count = smaller(neurons_at_once, neurons.count - first);
    for (int n = 0; n < count; ++n)
      unpack_neuron(decode, neurons.at[first + n], neurons.ahead[first + n], hidden, scratch + n * 2 * columns);
    project_unpacked<Isa>(scratch, count, columns, inputs, input_count, out + 2 * first, 2 * neurons.count);
  }
}

// Adds the products of one tile with `Inputs` inputs, from their `column` on, to their sums.
template <class Isa, Code C, int Inputs>
RAPIDMOE_INLINE void project_tile(const Decoder<Isa, C>& decode, const uint8_t* tile, const int8_t* const* inputs,
                                  int64_t column, typename Isa::Sum* sums) {
  using U8 = typename Isa::U8;
  RAPIDMOE_UNROLL
  for (int first = 0; first < kTileCodes; first += Isa::kBytes) {
    U8 levels[C.dims];
    decode(tile, first, levels);
    RAPIDMOE_UNROLL
    for (int i = 0; i < Inputs; ++i) {
      RAPIDMOE_UNROLL
      for (int d = 0; d < C.dims; ++d) sums[i].add(levels[d], load<U8>(inputs[i] + column + first + d * kTileCodes));
      const int adds = (first / Isa::kBytes + 1) * C.dims;
      if (adds % 4 == 0) sums[i].fold();
    }
  }
}

// Computes `Inputs` uses of a vector, whose levels stay in registers, while it prefetches the vector at `ahead`.
template <class Isa, Code C, int Inputs>
RAPIDMOE_INLINE void project_group(const Decoder<Isa, C>& decode, const UsedVector& vector, const Use* uses,
                                   const uint8_t* ahead, VectorLayout layout, RoundedRows rows) {
  const int8_t* inputs[Inputs];
  RAPIDMOE_UNROLL
  for (int i = 0; i < Inputs; ++i) inputs[i] = rows.values + uses[i].row * rows.stride;
  WidenedTail<C> tail;
  if (layout.octets() > 0) tail.read(vector.codes + layout.whole_tiles() * C.tile_bytes(), layout.octets());

  typename Isa::Sum sums[Inputs + 1];  // They are totalled in pairs.
  int64_t offset = 0;
  for (int64_t column = 0; column < layout.tail_start(); column += C.tile_weights(), offset += C.tile_bytes()) {
    prefetch(ahead + offset);
    project_tile<Isa, C, Inputs>(decode, vector.codes + offset, inputs, column, sums);
  }
  prefetch(ahead + layout.bytes() - 1);
  if (layout.octets() > 0) project_tile<Isa, C, Inputs>(decode, tail.tile(), inputs, layout.tail_start(), sums);

  int32_t products[Inputs + 1];
  RAPIDMOE_UNROLL
  for (int i = 0; i < Inputs; i += 2) Isa::totals(sums[i].lanes, sums[i + 1].lanes, products + i);
  RAPIDMOE_UNROLL
  for (int i = 0; i < Inputs; ++i)
    vector.out[uses[i].entry] += coded_product(products[i], vector.scale, rows.rounded[uses[i].row]);
}

// Computes two consecutive `vectors` whose only uses are by the same row, while it prefetches the two at `ahead`.
template <class Isa, Code C>
RAPIDMOE_INLINE void project_single_uses(const Decoder<Isa, C>& decode, const UsedVector* vectors,
                                         const UsedVector* ahead, VectorLayout layout, RoundedRows rows) {
  const int row = vectors[0].uses->row;
  const uint8_t* const later[] = {ahead[0].codes, ahead[1].codes};
  const auto prefetch_both = [&](int64_t offset, int) {
    prefetch(later[0] + offset);
    prefetch(later[1] + offset);
  };
  int32_t products[2];
  project_pair(decode, vectors[0].codes, vectors[1].codes, layout, rows.values + row * rows.stride, products,
               prefetch_both);
  prefetch_both(layout.bytes() - 1, 1);
  RAPIDMOE_UNROLL
  for (int v = 0; v < 2; ++v)
    vectors[v].out[vectors[v].uses->entry] += coded_product(products[v], vectors[v].scale, rows.rounded[row]);
}

// Implements `CodeKernels::project_uses`. A vector has few uses, so it is decoded once for each group of them, which
// costs less than storing its levels and loading them again.
template <class Isa, Code C>
RAPIDMOE_KERNEL void project_uses(const Codebook& book, const UsedVector* vectors, int count, int ahead, int hidden,
                                  RoundedRows rows) {
  constexpr int kMostInputs = 5;  // The sums of more would not fit into AVX2's registers beside the decoder.
  const Decoder<Isa, C> decode(book);
  const VectorLayout layout{.code = C, .hidden = hidden};
  const UsedVector* const end = vectors + count;
  for (const UsedVector* vector = vectors; vector < end; ++vector) {
    const bool both_used_once = vector + 1 < end && vector[0].use_count == 1 && vector[1].use_count == 1;
    if (both_used_once && vector[0].uses->row == vector[1].uses->row) {
      project_single_uses(decode, vector, vector + ahead, layout, rows);
      ++vector;
      continue;
    }
    for (int first = 0; first < vector->use_count; first += kMostInputs) {
      with_constant<kMostInputs>(vector->use_count - first, [&](auto inputs) {
        project_group<Isa, C, inputs>(decode, *vector, vector->uses + first, vector[ahead].codes, layout, rows);
      });
    }
  }
}

// Adds `Registers` registers of columns to `Terms` terms. `levels_of(quad, levels)` supplies the levels of vectors
// [4 quad, 4 quad + 4), as `Decoder` gives them when zipped: `Dims` registers for each quarter.
template <class Isa, int Dims, int Registers, int Terms, class Levels>
RAPIDMOE_INLINE void combine_columns(const Levels& levels_of, int quads, const Term* terms, int column) {
  using I32 = typename Isa::I32;
  typename Isa::Sum sums[Terms][Registers];
  in_groups<Isa::kAddsPerFold>(quads, [&](int first, auto size) {
    RAPIDMOE_UNROLL
    for (int step = 0; step < size.value; ++step) {
      const int64_t quad = int64_t(first) + step;
      typename Isa::U8 levels[Registers];
      levels_of(quad, levels);
      RAPIDMOE_UNROLL
      for (int t = 0; t < Terms; ++t) {
        const auto coefficients = Isa::splat(terms[t].coefficients + 4 * quad);
        RAPIDMOE_UNROLL
        for (int r = 0; r < Registers; ++r) sums[t][r].add(levels[r], coefficients);
      }
    }
    RAPIDMOE_UNROLL
    for (int i = 0; i < Terms * Registers; ++i) sums[i / Registers][i % Registers].fold();
  });
  RAPIDMOE_UNROLL
  for (int t = 0; t < Terms; ++t) {
    const Term term = terms[t];
    RAPIDMOE_UNROLL
    for (int r = 0; r < Registers; ++r) {
      // A weight is 2 x its level - kTopLevel.
      const I32 exact = 2 * sums[t][r].lanes - kTopLevel * term.coefficient_sum;
      int32_t* out = term.out + column + r / Dims * Isa::kLanes + r % Dims * kTileCodes;
      store(out, load<I32>(out) + Isa::nearest(__builtin_convertvector(exact, typename Isa::F32) * term.scale));
    }
  }
}

// Adds one register of unpacked codes to any number of terms, in groups that fill the registers.
template <class Isa, Code C>
RAPIDMOE_APART void combine_unpacked(const typename Isa::U8 (*unpacked)[C.dims], int quads, const Term* terms,
                                     int term_count, int column) {
  const auto stored = [&](int64_t quad, typename Isa::U8* levels) {
    RAPIDMOE_UNROLL
    for (int d = 0; d < C.dims; ++d) levels[d] = Isa::load_once(&unpacked[quad][d]);
  };
  in_groups<Isa::kSums / C.dims>(term_count, [&](int term, auto size) {
    combine_columns<Isa, C.dims, C.dims, size>(stored, quads, terms + term, column);
  });
}

// Widens the tails of four vectors, which begin `offset` bytes into them, and zips them as any other tile.
template <class Isa, Code C>
RAPIDMOE_APART void zip_tails(const uint8_t* const* vectors, int64_t offset, int octets, uint8_t* out) {
  WidenedTail<C> tails[4];
  const uint8_t* tiles[4];
  for (int v = 0; v < 4; ++v) {
    tails[v].read(vectors[v] + offset, octets);
    tiles[v] = tails[v].tile();
  }
  Decoder<Isa, C>::zip(tiles, 0, out);
}

// Implements `CodeKernels::combine`. A *quad* is four consecutive vectors of the list, which are zipped together.
template <class Isa, Code C>
RAPIDMOE_KERNEL void combine(const Codebook& book, VectorList vectors, int hidden, int first_tile, int last_tile,
                             const Term* terms, int term_count, uint8_t* scratch) {
  using U8 = typename Isa::U8;
  const Decoder<Isa, C> decode(book);
  const VectorLayout layout{.code = C, .hidden = hidden};
  const int quads = vectors.count / 4;
  auto* const zipped = reinterpret_cast<uint8_t (*)[decode.kZippedBytes]>(scratch);
  auto* const unpacked = reinterpret_cast<U8(*)[C.dims]>(scratch + kSpan * kBaseCode.tile_bytes());

  for (int tile = first_tile; tile < last_tile; ++tile) {
    const int64_t offset = tile * C.tile_bytes();
    if (tile < layout.whole_tiles()) {
      for (int64_t quad = 0; quad < quads; ++quad) decode.zip(vectors.at + 4 * quad, offset, zipped[quad]);
    } else {
      for (int64_t quad = 0; quad < quads; ++quad)
        zip_tails<Isa, C>(vectors.at + 4 * quad, offset, layout.octets(), zipped[quad]);
    }
    for (int v = vectors.count; v < vectors.ahead_count; ++v) prefetch(vectors.ahead[v] + offset);

    // Calls body(decoded, column) for the tile's registers, `quarters` of them at a time. The prefetches are spread
    // over those calls, because the core would drop most of a burst.
    const auto in_passes = [&](auto quarters, const auto& body) {
      RAPIDMOE_UNROLL
      for (int pass = 0; pass < 4 * kTileCodes / Isa::kBytes; pass += quarters.value) {
        const auto decoded = [&](int64_t quad, U8* levels) {
          RAPIDMOE_UNROLL
          for (int q = 0; q < quarters.value; ++q) {
            constexpr int kPassesPerPrefetch = kTileCodes / Isa::kBytes;
            if ((pass + q) % kPassesPerPrefetch == 0)
              prefetch(vectors.ahead[4 * quad + (pass + q) / kPassesPerPrefetch] + offset);
            decode(zipped[quad], pass / 4 * Isa::kBytes, pass % 4 + q, levels + q * C.dims);
          }
        };
        body(decoded, tile * C.tile_weights() + pass * Isa::kLanes);
      }
    };
    constexpr int kAtOnce = Isa::kSums / 2 / C.dims;
    if (term_count == 1) {  // With one term, the levels go straight from the registers into the sums.
      in_passes(Constant<kAtOnce>{}, [&](const auto& decoded, int column) {
        combine_columns<Isa, C.dims, kAtOnce * C.dims, 1>(decoded, quads, terms, column);
      });
    } else {
      in_passes(Constant<1>{}, [&](const auto& decoded, int column) {
        for (int quad = 0; quad < quads; ++quad) decoded(quad, unpacked[quad]);
        combine_unpacked<Isa, C>(unpacked, quads, terms, term_count, column);
      });
    }
  }
}

// Adds one tile of a term, whose vectors' levels are in their slots of `unpacked`.
template <class Isa, Code C>
RAPIDMOE_APART void combine_picked(const uint8_t (*unpacked)[C.tile_weights()], const Term term, int column) {
  using U8 = typename Isa::U8;
  using U16 = typename Isa::U16;
  for (int first = 0; first < C.tile_weights(); first += Isa::kBytes) {
    const auto zipped = [&](int64_t quad, U8* quarters) {
      const auto levels = [&](int v) { return Isa::load_once(unpacked[term.picks[4 * quad + v]] + first); };
      const auto pairs_01 = interleave(levels(0), levels(1));
      const auto pairs_23 = interleave(levels(2), levels(3));
      const auto low = interleave(U16(pairs_01.low), U16(pairs_23.low));
      const auto high = interleave(U16(pairs_01.high), U16(pairs_23.high));
      quarters[0] = U8(low.low);
      quarters[1] = U8(low.high);
      quarters[2] = U8(high.low);
      quarters[3] = U8(high.high);
    };
    combine_columns<Isa, /*Dims=*/1, /*Registers=*/4, /*Terms=*/1>(zipped, term.pick_count / 4, &term, column + first);
  }
}

// Implements `CodeKernels::combine_picks`. Each vector's tile is decoded once, and each term zips the levels of its
// own.
template <class Isa, Code C>
RAPIDMOE_KERNEL void combine_picks(const Codebook& book, VectorList vectors, const uint8_t* slots, int hidden,
                                   int first_tile, int last_tile, const Term* terms, int term_count, uint8_t* scratch) {
  const Decoder<Isa, C> decode(book);
  const VectorLayout layout{.code = C, .hidden = hidden};
  auto* const unpacked = reinterpret_cast<uint8_t (*)[C.tile_weights()]>(scratch);
  // The prefetches are spread over the terms, because the core would drop most of a burst.
  const int prefetches_per_term = (vectors.ahead_count + term_count - 1) / term_count;

  for (int tile = first_tile; tile < last_tile; ++tile) {
    const int64_t offset = tile * C.tile_bytes();
    const bool is_tail = tile == layout.whole_tiles();
    for (int v = 0; v < vectors.count; ++v) {
      WidenedTail<C> tail;
      if (is_tail) tail.read(vectors.at[v] + offset, layout.octets());
      unpack_tile(decode, is_tail ? tail.tile() : vectors.at[v] + offset, unpacked[slots[v]]);
    }
    for (int term = 0, v = 0; term < term_count; ++term) {
      for (const int end = smaller(v + prefetches_per_term, vectors.ahead_count); v < end; ++v)
        prefetch(vectors.ahead[v] + offset);
      combine_picked<Isa, C>(unpacked, terms[term], tile * C.tile_weights());
    }
  }
}

// Implements `Kernels::collect_sums`. Within each run of Isa::kBytes columns, `combine` leaves the groups of four
// transposed, and this puts them back.
template <class Isa>
void collect_sums(int32_t* sums, int copies, int64_t stride, int count, float unit, float* out) {
  using I32 = typename Isa::I32;
  for (int first = 0; first < count; first += Isa::kLanes) {
    I32 total{};
    for (int copy = 0; copy < copies; ++copy) {
      int32_t* part = sums + copy * stride + first;
      total += load<I32>(part);
      store(part, I32{});
    }
    const auto values = __builtin_convertvector(total, typename Isa::F32) * unit;
    float* group = out + first / Isa::kBytes * Isa::kBytes + first / Isa::kLanes % 4 * 4;
    RAPIDMOE_UNROLL
    for (int lane = 0; lane < Isa::kBytes / 16; ++lane)
      __builtin_memcpy(group + 16 * lane, reinterpret_cast<const char*>(&values) + 16 * lane, 16);
  }
}

}  // namespace
}  // namespace rapidmoe
