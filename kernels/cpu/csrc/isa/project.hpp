// Computes gate and up, as dot products of coded vectors with inputs.
#pragma once

#include "codes.hpp"

namespace rapidmoe {
namespace {

// Stores a neuron's gate levels and then its up levels.
template <class Isa, Code C>
RAPIDMOE_INLINE void unpack_neuron(const Decoder<Isa, C>& decode, const uint8_t* tile, int hidden, uint8_t* out) {
  const VectorLayout layout{.code = C, .hidden = hidden};
  for (int v = 0; v < 2; ++v) {
    for (const uint8_t* end = out + layout.tail_start(); out < end; out += C.tile_weights()) {
      prefetch(tile + kStreamAhead);
      unpack_tile(decode, tile, out);
      tile += C.tile_bytes();
    }
    if (layout.octets() == 0) continue;
    prefetch(tile + kStreamAhead);
    WidenedTail<C> tail;
    tail.read(tile, layout.octets());
    unpack_tile(decode, tail.tile(), out);
    out += C.tile_weights();
    tile += layout.tail_bytes();
  }
}

// So many vectors go side by side. They share the input's loads, and their sums do not wait for each other.
template <class Isa>
constexpr int kSideBySide = Isa::kSums / 4;

// Adds the products of one tile of each of those vectors, `offset` bytes into them, to their sums.
template <class Isa, Code C>
RAPIDMOE_INLINE void project_tiles(const Decoder<Isa, C>& decode, const uint8_t* const* vectors, int64_t offset,
                                   const int8_t* input, typename Isa::Sum* sums) {
  using U8 = typename Isa::U8;
  RAPIDMOE_UNROLL
  for (int first = 0; first < kTileCodes; first += Isa::kBytes) {
    RAPIDMOE_UNROLL
    for (int v = 0; v < kSideBySide<Isa>; ++v) {
      U8 levels[C.dims];
      decode(vectors[v] + offset, first, levels);
      RAPIDMOE_UNROLL
      for (int d = 0; d < C.dims; ++d) sums[v].add(levels[d], load<U8>(input + first + d * kTileCodes));
      const int adds = (first / Isa::kBytes + 1) * C.dims;
      if (adds % 4 == 0) sums[v].fold();
    }
  }
}

// Multiplies `count` vectors by one input without storing their levels. `address(i)` finds a vector, and
// `ahead(first, v, offset)` what to prefetch as vector first + v is read. If the last few are too few to go side by
// side, the very last is repeated.
template <class Isa, Code C, class Address, class Ahead>
RAPIDMOE_INLINE void project_vectors(const Decoder<Isa, C>& decode, int count, const Address& address,
                                     const Ahead& ahead, VectorLayout layout, const int8_t* input, int32_t* out) {
  constexpr int kVectors = kSideBySide<Isa>;
  const int64_t tail_offset = layout.whole_tiles() * C.tile_bytes();
  // The lanes are added up afterwards, or the next vectors would wait for that.
  typename Isa::I32 lanes[2 * kSpan];
  for (int first = 0; first < count; first += kVectors) {
    const uint8_t* vectors[kVectors];
    RAPIDMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = address(smaller(first + v, count - 1));
    // The tails are widened first. A wide load stalls if the narrow stores that it covers are recent.
    WidenedTail<C> tails[kVectors];
    if (layout.octets() > 0)
      for (int v = 0; v < kVectors; ++v) tails[v].read(vectors[v] + tail_offset, layout.octets());

    typename Isa::Sum sums[kVectors];
    const int8_t* tile_input = input;
    for (int64_t offset = 0; offset < tail_offset; offset += C.tile_bytes(), tile_input += C.tile_weights()) {
      RAPIDMOE_UNROLL
      for (int v = 0; v < kVectors; ++v) prefetch(ahead(first, v, offset));
      project_tiles(decode, vectors, offset, tile_input, sums);
    }
    RAPIDMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      prefetch(ahead(first, v, layout.bytes() - 1));
      vectors[v] = tails[v].tile();
    }
    if (layout.octets() > 0) project_tiles(decode, vectors, 0, tile_input, sums);
    RAPIDMOE_UNROLL
    for (int v = 0; v < kVectors; ++v) lanes[first + v] = sums[v].lanes;
  }
  for (int v = 0; v < count; v += 2) Isa::totals(lanes[v], lanes[v + 1], out + v);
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
RAPIDMOE_KERNEL void project(const Codebook& book, const uint8_t* codes, int neurons, int hidden,
                             const int8_t* const* inputs, int input_count, int32_t* out, uint8_t* scratch) {
  const Decoder<Isa, C> decode(book);
  const VectorLayout layout{.code = C, .hidden = hidden};
  if (input_count == 1) {
    const int64_t bytes = layout.bytes();
    const auto address = [&](int vector) { return codes + vector * bytes; };
    const auto in_order = [&](int first, int v, int64_t offset) {
      return address(first) + kSideBySide<Isa> * (offset + bytes) + v * C.tile_bytes() + kStreamAhead;
    };
    return project_vectors(decode, 2 * neurons, address, in_order, layout, inputs[0], out);
  }

  // Unpack as many neurons as stay in L1, and run every input past them.
  const int columns = layout.columns();
  const int neurons_at_once = larger(1, kUnpackedBytes / (4 * columns)) * 2;
  for (int first = 0; first < neurons; first += neurons_at_once) {
    const int count = smaller(neurons_at_once, neurons - first);
    for (int n = 0; n < count; ++n)
      unpack_neuron(decode, codes + (first + n) * 2 * int64_t(layout.bytes()), hidden, scratch + n * 2 * columns);
    project_unpacked<Isa>(scratch, count, columns, inputs, input_count, out + 2 * first, 2 * neurons);
  }
}

// Implements `CodeKernels::project_row`.
template <class Isa, Code C>
RAPIDMOE_KERNEL void project_row(const Codebook& book, VectorList vectors, int hidden, const int8_t* input,
                                 int32_t* out) {
  const Decoder<Isa, C> decode(book);
  const VectorLayout layout{.code = C, .hidden = hidden};
  const auto address = [&](int vector) { return vectors.at[vector]; };
  const auto ahead = [&](int first, int v, int64_t offset) { return vectors.ahead[first + v] + offset; };
  project_vectors(decode, vectors.count, address, ahead, layout, input, out);
}

// Decodes some tiles of a vector into registers, and calls take(use, sums) with their products with each use's input.
template <class Isa, Code C, int Tiles, class Take>
RAPIDMOE_INLINE void project_strip(const Decoder<Isa, C>& decode, const uint8_t* tiles, const UsedVector& vector,
                                   const int8_t* inputs, int64_t stride, const Take& take) {
  using U8 = typename Isa::U8;
  constexpr int kPasses = kTileCodes / Isa::kBytes;
  constexpr int kRegisters = Tiles * kPasses * C.dims;
  constexpr int kChain = kRegisters % 4 == 0 ? 4 : 2;  // A sum takes this many adds before it is folded.
  U8 levels[kRegisters];
  RAPIDMOE_UNROLL
  for (int i = 0; i < Tiles * kPasses; ++i)
    decode(tiles + i / kPasses * C.tile_bytes(), i % kPasses * Isa::kBytes, levels + i * C.dims);

  for (int use = 0; use < vector.use_count; ++use) {
    const int8_t* input = inputs + vector.uses[use].row * stride;
    asm("" : "+r"(input));  // GCC would otherwise keep an address for each load, in more registers than there are.
    typename Isa::I32 total{};
    RAPIDMOE_UNROLL
    for (int first = 0; first < kRegisters; first += kChain) {
      typename Isa::Sum sum;  // Separate sums do not wait for each other.
      RAPIDMOE_UNROLL
      for (int r = first; r < first + kChain; ++r) {
        const int pass = r / C.dims;
        const int column = pass / kPasses * C.tile_weights() + pass % kPasses * Isa::kBytes + r % C.dims * kTileCodes;
        sum.add(levels[r], load<U8>(input + column));
      }
      sum.fold();
      total += sum.lanes;
    }
    take(use, total);
  }
}

// Prefetches every cache line that `Bytes` bytes from `first` on may touch.
template <int Bytes>
RAPIDMOE_INLINE void prefetch_lines(const uint8_t* first) {
  RAPIDMOE_UNROLL
  for (int at = 0; at < Bytes; at += kLineBytes) prefetch(first + at);
  prefetch(first + Bytes - 1);
}

// Adds up a vector's lanes by halving it. Given a loop, GCC would take the lanes out one by one.
template <class I32>
RAPIDMOE_INLINE int32_t total_of(I32 sums) {
  if constexpr (sizeof sums == 16) {
    sums += __builtin_shufflevector(sums, sums, 2, 3, 0, 1);
    return (sums + __builtin_shufflevector(sums, sums, 1, 0, 3, 2))[0];
  } else if constexpr (sizeof sums == 32) {
    return total_of(__builtin_shufflevector(sums, sums, 0, 1, 2, 3) + __builtin_shufflevector(sums, sums, 4, 5, 6, 7));
  } else {
    return total_of(__builtin_shufflevector(sums, sums, 0, 1, 2, 3, 4, 5, 6, 7) +
                    __builtin_shufflevector(sums, sums, 8, 9, 10, 11, 12, 13, 14, 15));
  }
}

// Implements `CodeKernels::project_uses`. All the vectors go through one strip of columns before the next, so that the
// inputs stay in L1. Reading whole inputs from L2 would take longer than multiplying them.
template <class Isa, Code C>
RAPIDMOE_KERNEL void project_uses(const Codebook& book, const UsedVector* vectors, int count, int hidden,
                                  RoundedRows rows, uint8_t* scratch) {
  using I32 = typename Isa::I32;
  constexpr int kVectorsAhead = 12;
  constexpr int kStripTiles = larger(1, Isa::kSums * Isa::kBytes / C.tile_weights());
  const Decoder<Isa, C> decode(book);
  const VectorLayout layout{.code = C, .hidden = hidden};
  // The first strip has no sums to add to, and the last one finishes them.
  const auto run_strip = [&](int tile, auto tiles, const auto& codes_of) {
    constexpr int kBytes = tiles.value * C.tile_bytes();
    const bool is_first = tile == 0;
    const bool is_last = tile + tiles.value == layout.tiles();
    I32* sums = reinterpret_cast<I32*>(scratch);
    for (int v = 0; v < count; sums += vectors[v++].use_count) {
      const UsedVector vector = vectors[v];
      if (is_first) prefetch_lines<kBytes>(vectors[smaller(v + kVectorsAhead, count - 1)].codes);
      if (!is_last) prefetch_lines<kBytes>(vector.codes + tile * C.tile_bytes() + kBytes);
      const auto take = [&](int use, I32 total) {
        if (!is_first) total += sums[use];
        if (!is_last) return store(sums + use, total);
        const auto [row, entry] = vector.uses[use];
        vector.out[entry] += coded_product(total_of(total), *vector.scale, rows.rounded[row]);
      };
      project_strip<Isa, C, tiles>(decode, codes_of(vector), vector, rows.values + tile * C.tile_weights(), rows.stride,
                                   take);
    }
  };

  in_groups<kStripTiles>(layout.whole_tiles(), [&](int tile, auto tiles) {
    run_strip(tile, tiles, [&](const UsedVector& vector) { return vector.codes + tile * C.tile_bytes(); });
  });
  if (layout.octets() == 0) return;
  WidenedTail<C> tail;
  run_strip(layout.whole_tiles(), Constant<1>{}, [&](const UsedVector& vector) {
    tail.read(vector.codes + layout.whole_tiles() * C.tile_bytes(), layout.octets());
    return tail.tile();
  });
}

}  // namespace
}  // namespace rapidmoe
