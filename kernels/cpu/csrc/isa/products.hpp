// Multiplies panels of any quant type by rows of inputs.
//
// With one input, the time goes into reading and unpacking, and the unpacked weights stay in registers. With more, a
// *chunk* of 256 columns of a panel is unpacked into the L1 cache once, and then multiplied by all of the inputs.
//
// Both prefetch a few lines at a time throughout, because the core would drop most of a burst of prefetches. The
// one exception is floats with one input, which some CPUs read faster without prefetches.
#pragma once

#include "quant_types.hpp"
#include "tiles.hpp"

namespace rapidmoe {
namespace {

constexpr int kChunkSubBlocks = kLargestBlock / kSubBlock;

// Prefetches run this far beyond the whole block or chunk in hand, whose words are not read in order.
// On Zen 3, reading was slower when they ran further ahead.
constexpr int kLeadBytes = 1536;

// Up to this many inputs, reading the weights takes longer than reading the inputs, and is fastest in order.
constexpr int kFewInputs = 8;

// With one input, this many panels of floats are read at once.
constexpr int kFloatStreams = 4;

// Calls body(i) for each i below `Count`. Unrolled, the loop's shifts and addresses become constants.
template <int Count, bool Unrolled, class Body>
RAPIDMOE_INLINE void for_each_index(const Body& body) {
  if constexpr (Unrolled) {
    RAPIDMOE_UNROLL
    for (int i = 0; i < Count; ++i) body(i);
  } else {
    RAPIDMOE_LOOP
    for (int i = 0; i < Count; ++i) body(i);
  }
}

// Prefetches `Bytes` from `first` on, one cache line at a time.
template <int Bytes>
RAPIDMOE_INLINE void prefetch_bytes(const uint8_t* first) {
  RAPIDMOE_UNROLL
  for (int offset = 0; offset < Bytes; offset += kLineBytes) prefetch(first + offset);
}

// Prefetches the bytes in [next, end), four lines at each step.
struct Prefetcher {
  static constexpr int kStepBytes = 4 * kLineBytes;

  const uint8_t *next, *end;

  RAPIDMOE_INLINE void step() {
    if (next >= end) return;
    prefetch_bytes<kStepBytes>(next);
    next += kStepBytes;
  }
};

// Holds an unpacked chunk.
template <class Isa, class Weights>
struct Chunk {
  static constexpr int kVectors = kPanelRows / Isa::kLanes;
  static constexpr int kTileVectors = kVectors < 2 ? kVectors : 2;  // Two vectors share each broadcast of an input.

  Weights weights[kChunkSubBlocks][kVectors];
  int first_sub_block;  // in a row
  int sub_blocks;       // A row's last chunk may be short.
  float zero;

  // Adds the chunk's products to out [input][row].
  RAPIDMOE_APART void multiply(const void* const* inputs, int input_count, float* out, int out_stride,
                               Prefetcher prefetcher) const {
    for (int vector = 0; vector < kVectors; vector += kTileVectors) {
      in_groups<Weights::kTileSums / kTileVectors>(input_count, [&](int first, auto count) {
        multiply_tile<count>(vector, inputs + first, out + first * out_stride + vector * Isa::kLanes, out_stride,
                             prefetcher);
      });
    }
  }

 private:
  template <int Count>
  RAPIDMOE_INLINE void multiply_tile(int first_vector, const void* const* inputs, float* out, int out_stride,
                                     Prefetcher& prefetcher) const {
    using F32 = typename Isa::F32;
    using Inputs = typename Weights::Inputs;
    F32 totals[Count][kTileVectors];
    RAPIDMOE_UNROLL
    for (int i = 0; i < Count; ++i) {
      RAPIDMOE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) totals[i][v] = load<F32>(out + i * out_stride + v * Isa::kLanes);
    }

    for (int s = 0; s < sub_blocks; ++s) {
      prefetcher.step();
      const Inputs* tile_inputs[Count];
      RAPIDMOE_UNROLL
      for (int i = 0; i < Count; ++i) {
        tile_inputs[i] = static_cast<const Inputs*>(inputs[i]) + first_sub_block + s;
        prefetch(tile_inputs[i] + kChunkSubBlocks);
      }
      Weights::add(weights[s] + first_vector, tile_inputs, zero, totals);
    }

    RAPIDMOE_UNROLL
    for (int i = 0; i < Count; ++i) {
      RAPIDMOE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) store(out + i * out_stride + v * Isa::kLanes, totals[i][v]);
    }
  }
};

// Holds one type's kernel for one instruction set.
template <class Isa, class Type>
class Products {
 public:
  // This is the type's `MultiplyPanels`.
  static void multiply(const BlockMatrices& matrices, const uint8_t* first_panel, int panels, const void* const* inputs,
                       int input_count, float* out) {
    const int out_stride = panels * kPanelRows;
    if (input_count == 1) {
      multiply_by_one(matrices, first_panel, panels, static_cast<const Inputs*>(inputs[0]), out);
    } else {
      const int panels_at_once = input_count <= kFewInputs ? 1 : panels;
      for (int index = 0; index < panels; index += panels_at_once) {
        const uint8_t* panel = first_panel + index * matrices.panel_bytes;
        multiply_many(matrices, panel, panels_at_once, inputs, input_count, out + index * kPanelRows, out_stride);
      }
    }
    if constexpr (Type::kType.has_row_scales) scale_rows(matrices, first_panel, panels, input_count, out);
  }

 private:
  using Weights = typename Unpacked<Isa, Type>::Weights;
  using Inputs = typename Weights::Inputs;

  static constexpr float kZero = Unpacked<Isa, Type>::kZero;
  static constexpr bool kHasGrid = Type::kType.table_words > 0;
  static constexpr int kVectors = kPanelRows / Isa::kLanes;
  static constexpr int kSubBlocks = Type::kType.block_weights / kSubBlock;  // in a block
  static constexpr int kBlockBytes = kPanelRows * Type::kType.block_bytes;  // in a panel

  // Unpacks a block, and calls use(weights, s, vector) for each sub-block of each vector of rows. Meanwhile it
  // prefetches `AheadBytes` from `ahead` on.
  template <int AheadBytes, class Use>
  static RAPIDMOE_INLINE void unpack_block(const uint8_t* bytes, const uint32_t* table, const uint8_t* ahead,
                                           const Use& use) {
    constexpr int kShareBytes = AheadBytes / (kVectors * kSubBlocks);
    // Unrolling pays only where a pass of the loop is short. A grid's lookups make it long.
    constexpr bool kUnrollsVectors = Isa::kUnrolls && kSubBlocks == 1;
    constexpr bool kUnrollsSubBlocks = Isa::kUnrolls && !kHasGrid;

    for_each_index<kVectors, kUnrollsVectors>([&](int vector) {
      const int first_row = vector * Isa::kLanes;
      alignas(kLineBytes) uint32_t indices[kMostPoints * Isa::kLanes];
      const Block<Isa> block{
          .words = bytes + first_row * 4,
          .scales = bytes + kPanelRows * Type::kType.block_words() * 4 + first_row * Type::kType.scale_bytes(),
          .table = table,
          .indices = indices,
      };
      if constexpr (kHasGrid) store_indices(block, indices);

      for_each_index<kSubBlocks, kUnrollsSubBlocks>([&](int s) {
        prefetch_bytes<kShareBytes>(ahead + (vector * kSubBlocks + s) * kShareBytes);
        Weights weights;
        weights.template unpack<Type>(block, s);
        use(weights, s, vector);
      });
    });
  }

  // Stores the indices of all of a block's points. A lookup would stall if its own had only just been stored.
  static RAPIDMOE_INLINE void store_indices(Block<Isa> block, uint32_t* indices) {
    constexpr int kSubBlockPoints = Type::kPoints / kSubBlocks;
    for_each_index<kSubBlocks, Isa::kUnrolls>([&](int s) {
      for_each_index<kSubBlockPoints, Isa::kUnrolls>([&](int point) {
        const int n = s * kSubBlockPoints + point;
        store(indices + n * Isa::kLanes, Type::index(block, n));
      });
    });
  }

  static void multiply_by_one(const BlockMatrices& matrices, const uint8_t* first_panel, int panels,
                              const Inputs* inputs, float* out) {
    const auto panel = [&](int index) { return first_panel + index * matrices.panel_bytes; };
    if constexpr (input_format_of<Type>() == InputFormat::floats) {
      in_groups<kFloatStreams>(panels, [&](int first, auto count) {
        stream_floats<count>(matrices, panel(first), inputs, out + first * kPanelRows);
      });
    } else {
      for (int index = 0; index < panels; ++index)
        stream_levels(matrices, panel(index), inputs, out + index * kPanelRows);
    }
  }

  // Multiplies `Panels` panels of floats side by side. Each is read in order, so the core's own prefetcher follows it.
  // The sums are those of `FloatWeights::add`.
  template <int Panels>
  static RAPIDMOE_APART void stream_floats(const BlockMatrices& matrices, const uint8_t* first_panel,
                                           const Inputs* inputs, float* out) {
    using F32 = typename Isa::F32;
    constexpr int kStepBytes = kBlockBytes / kSubBlock * Weights::kSumColumns;
    const bool prefetches = Isa::prefetches_floats();
    F32 totals[Panels][kVectors] = {};
    const uint8_t* bytes = first_panel;
    for (int first = 0; first < matrices.blocks * kSubBlock; first += Weights::kSumColumns, bytes += kStepBytes) {
      const float* x = inputs[first / kSubBlock].values + first % kSubBlock;
      for_each_index<Panels * kVectors, Isa::kUnrolls>([&](int n) {
        const int panel = n / kVectors;
        const int vector = n % kVectors;
        const uint8_t* columns = bytes + panel * matrices.panel_bytes;
        if (prefetches && vector == 0) prefetch_bytes<kStepBytes>(columns + kLeadBytes);
        const Block<Isa> block{.words = columns + vector * Isa::kBytes};
        F32 sum{};
        RAPIDMOE_UNROLL
        for (int column = 0; column < Weights::kSumColumns; ++column)
          sum = Isa::fma(Type::weight(block, column), broadcast<F32>(x[column]), sum);
        totals[panel][vector] += sum;
      });
    }
    __builtin_memcpy(out, totals, sizeof totals);
  }

  static RAPIDMOE_APART void stream_levels(const BlockMatrices& matrices, const uint8_t* panel, const Inputs* inputs,
                                           float* out) {
    constexpr int kAheadBytes = kBlockBytes + kLeadBytes;
    const uint32_t* const table = matrices.table;
    const uint8_t* const end = panel + int64_t(matrices.blocks) * kBlockBytes;
    typename Isa::F32 totals[kVectors][1][1] = {};
    for (const uint8_t* bytes = panel; bytes < end; bytes += kBlockBytes, inputs += kSubBlocks) {
      unpack_block<kBlockBytes>(bytes, table, bytes + kAheadBytes, [&](const Weights& weights, int s, int vector) {
        // Without this, the compiler broadcasts a whole block's inputs once for all vectors, and spills them.
        const Inputs* hidden_inputs = inputs;
        if constexpr (kSubBlocks > 1) asm volatile("" : "+r"(hidden_inputs));
        Weights::add(&weights, {hidden_inputs + s}, kZero, totals[vector]);
      });
    }
    RAPIDMOE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) store(out + vector * Isa::kLanes, totals[vector][0][0]);
  }

  // Takes the same columns of all the panels in turn, so that only the first waits for those columns' inputs.
  static RAPIDMOE_APART void multiply_many(const BlockMatrices& matrices, const uint8_t* first_panel, int panels,
                                           const void* const* inputs, int input_count, float* out, int out_stride) {
    constexpr int kChunkBlocks = kChunkSubBlocks / kSubBlocks;
    constexpr int kHalfBlockBytes = kBlockBytes / 2;  // Unpacking does half of the prefetches, and the tiles the rest.
    for (int i = 0; i < input_count; ++i)
      __builtin_memset(out + i * out_stride, 0, panels * kPanelRows * sizeof(float));

    const uint32_t* const table = matrices.table;
    Chunk<Isa, Weights> chunk;
    chunk.zero = kZero;
    for (int first = 0; first < matrices.blocks; first += kChunkBlocks) {
      const int blocks = smaller(kChunkBlocks, matrices.blocks - first);
      chunk.first_sub_block = first * kSubBlocks;
      chunk.sub_blocks = blocks * kSubBlocks;
      const int64_t offset = int64_t(first) * kBlockBytes;
      int64_t ahead_offset = offset + kChunkBlocks * kBlockBytes + kLeadBytes;
      // Past a panel's end, prefetches go to the panel that is likely to take its place in the next call.
      if (ahead_offset >= matrices.panel_bytes) ahead_offset += (panels - 1) * matrices.panel_bytes;

      for (int index = 0; index < panels; ++index) {
        const uint8_t* panel = first_panel + index * matrices.panel_bytes;
        const uint8_t* bytes = panel + offset;
        const uint8_t* ahead = panel + ahead_offset;
        for (int block = 0; block < blocks; ++block, bytes += kBlockBytes, ahead += kHalfBlockBytes) {
          unpack_block<kHalfBlockBytes>(bytes, table, ahead, [&](const Weights& weights, int s, int vector) {
            chunk.weights[block * kSubBlocks + s][vector] = weights;
          });
        }
        const Prefetcher rest{.next = ahead, .end = ahead + blocks * kHalfBlockBytes};
        chunk.multiply(inputs, input_count, out + index * kPanelRows, out_stride, rest);
      }
    }
  }

  // Multiplies out [input][row] by the rows' own scales, which end each panel.
  static void scale_rows(const BlockMatrices& matrices, const uint8_t* first_panel, int panels, int input_count,
                         float* out) {
    for (int index = 0; index < input_count * panels; ++index, out += kPanelRows) {
      const uint8_t* scales = first_panel + (index % panels + 1) * matrices.panel_bytes - kPanelRows * sizeof(float);
      for (int row = 0; row < kPanelRows; ++row) out[row] *= load<float>(scales + row * sizeof(float));
    }
  }
};

template <class Isa, class List = QuantTypes>
struct PanelKernels;

template <class Isa, class... Types>
struct PanelKernels<Isa, TypeList<Types...>> {
  static constexpr MultiplyPanels kByType[] = {Products<Isa, Types>::multiply...};
};

}  // namespace
}  // namespace rapidmoe
