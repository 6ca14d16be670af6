// Computes gate and up, as dot products of coded vectors with inputs.
#pragma once

#include "codes.hpp"

namespace rapidmoe {
namespace {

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

struct Pair {
  const uint8_t *one, *other;

  RAPIDMOE_INLINE void prefetch_at(int64_t offset) const {
    prefetch(one + offset);
    prefetch(other + offset);
  }
};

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

// Multiplies two vectors by one input without storing their levels, while it prefetches the two `ahead`.
template <class Isa, Code C>
RAPIDMOE_INLINE void project_pair(const Decoder<Isa, C>& decode, Pair vectors, Pair ahead, VectorLayout layout,
                                  const int8_t* input, int32_t* out) {
  const auto [one, other] = vectors;
  const int64_t tail_offset = layout.whole_tiles() * C.tile_bytes();
  // The tails are widened first. A wide load stalls if the narrow stores that it covers are recent.
  WidenedTail<C> one_tail, other_tail;
  if (layout.octets() > 0) {
    one_tail.read(one + tail_offset, layout.octets());
    other_tail.read(other + tail_offset, layout.octets());
  }
  typename Isa::Sum sums[2];
  for (int64_t offset = 0; offset < tail_offset; offset += C.tile_bytes(), input += C.tile_weights()) {
    ahead.prefetch_at(offset);
    project_tiles(decode, one + offset, other + offset, input, sums);
  }
  ahead.prefetch_at(layout.bytes() - 1);
  if (layout.octets() > 0) project_tiles(decode, one_tail.tile(), other_tail.tile(), input, sums);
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
      project_pair(decode, {gate, gate + layout.bytes()}, {ahead, ahead + layout.bytes()}, layout, inputs[0],
                   out + 2 * n);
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
    vector.out[uses[i].entry] += coded_product(products[i], *vector.scale, rows.rounded[uses[i].row]);
}

// Tells whether there are two vectors before `end`, whose only uses are by the same row.
RAPIDMOE_INLINE bool pair_up(const UsedVector* vectors, const UsedVector* end) {
  if (end - vectors < 2 || vectors[0].use_count != 1 || vectors[1].use_count != 1) return false;
  return vectors[0].uses->row == vectors[1].uses->row;
}

// Computes vectors two at a time for as long as they pair up, as all do in decode. Returns the first that is left.
template <class Isa, Code C>
RAPIDMOE_APART const UsedVector* project_pairs(const Codebook& book, const UsedVector* vectors, const UsedVector* end,
                                               int ahead, int hidden, RoundedRows rows) {
  const Decoder<Isa, C> decode(book);
  const VectorLayout layout{.code = C, .hidden = hidden};
  for (; pair_up(vectors, end); vectors += 2) {
    const int row = vectors[0].uses->row;
    const Pair later{vectors[ahead].codes, vectors[ahead + 1].codes};
    int32_t products[2];
    project_pair(decode, {vectors[0].codes, vectors[1].codes}, later, layout, rows.values + row * rows.stride,
                 products);
    RAPIDMOE_UNROLL
    for (int v = 0; v < 2; ++v)
      vectors[v].out[vectors[v].uses->entry] += coded_product(products[v], *vectors[v].scale, rows.rounded[row]);
  }
  return vectors;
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
    if (pair_up(vector, end)) vector = project_pairs<Isa, C>(book, vector, end, ahead, hidden, rows);
    if (vector == end) break;
    for (int first = 0; first < vector->use_count; first += kMostInputs) {
      with_constant<kMostInputs>(vector->use_count - first, [&](auto inputs) {
        project_group<Isa, C, inputs>(decode, *vector, vector->uses + first, vector[ahead].codes, layout, rows);
      });
    }
  }
}

}  // namespace
}  // namespace rapidmoe
