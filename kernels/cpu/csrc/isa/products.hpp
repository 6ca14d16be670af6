// Multiplies panels of any quant type by rows of inputs.
//
// With one input, the time goes into reading and unpacking, and the unpacked weights stay in registers. With more, a
// chunk of columns is unpacked into the L1 cache once, and then multiplied by all of the inputs.
#pragma once

#include "quant_types.hpp"
#include "tiles.hpp"

namespace rapidmoe {
namespace {

constexpr int kChunkSubBlocks = kLargestBlock / kSubBlock;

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

// Adds the products of a chunk, which is [sub-block][vector], to out [input][row]. The chunk starts at sub-block
// `first` of a row.
template <class Isa, class Weights>
RAPIDMOE_APART void multiply_chunk(const Weights* chunk, int first, int sub_blocks, float zero,
                                   const void* const* inputs, int input_count, float* out, int out_stride) {
  using F32 = typename Isa::F32;
  using Inputs = typename Weights::Inputs;
  constexpr int kVectors = kPanelRows / Isa::kLanes;
  constexpr int kTileVectors = kVectors < 2 ? kVectors : 2;

  for (int vector = 0; vector < kVectors; vector += kTileVectors) {
    in_groups<Weights::kTileSums / kTileVectors>(input_count, [&](int first_input, auto count) {
      const auto out_at = [&](int n) {
        return out + (first_input + n / kTileVectors) * out_stride + (vector + n % kTileVectors) * Isa::kLanes;
      };
      F32 totals[count.value][kTileVectors];
      RAPIDMOE_UNROLL
      for (int n = 0; n < count.value * kTileVectors; ++n)
        totals[n / kTileVectors][n % kTileVectors] = load<F32>(out_at(n));

      for (int s = 0; s < sub_blocks; ++s) {
        const Inputs* tile_inputs[count.value];
        RAPIDMOE_UNROLL
        for (int i = 0; i < count.value; ++i) {
          tile_inputs[i] = static_cast<const Inputs*>(inputs[first_input + i]) + first + s;
          prefetch(tile_inputs[i] + kChunkSubBlocks);
        }
        Weights::add(chunk + s * kVectors + vector, tile_inputs, zero, totals);
      }

      RAPIDMOE_UNROLL
      for (int n = 0; n < count.value * kTileVectors; ++n) store(out_at(n), totals[n / kTileVectors][n % kTileVectors]);
    });
  }
}

// Holds one type's `MultiplyPanels` for one instruction set.
template <class Isa, class Type>
struct Products {
  using F32 = typename Isa::F32;
  using Weights = typename Unpacked<Isa, Type>::Weights;
  using Inputs = typename Weights::Inputs;

  static constexpr float kZero = Unpacked<Isa, Type>::kZero;
  static constexpr int kVectors = kPanelRows / Isa::kLanes;
  static constexpr int kSubBlocks = Type::kType.block_weights / kSubBlock;  // in a block
  static constexpr int kBlockBytes = kPanelRows * Type::kType.block_bytes;  // in a panel
  static constexpr int kWordBytes = kPanelRows * Type::kType.block_words() * 4;
  static constexpr int kScaleBytes = Type::kType.scale_bytes();

  // A large block's words are not read in order, so the prefetches must be over two such blocks ahead.
  static constexpr int kAheadBytes = kSubBlocks == kChunkSubBlocks ? 8192 : 3072;

  // Unpacks a block, and calls use(weights, s, vector) for each sub-block of each vector of rows.
  //
  // It also prefetches a block's worth of bytes at `ahead`, a few lines at a time, because the core would drop most of
  // a burst of prefetches.
  template <class Use>
  static RAPIDMOE_INLINE void unpack_block(const uint8_t* bytes, const uint32_t* table, const uint8_t* ahead,
                                           const Use& use) {
    constexpr int kShareBytes = kBlockBytes / (kVectors * kSubBlocks);
    // Unrolling pays where a pass of the loop is short. A grid's lookups make it long.
    constexpr bool kUnrollsVectors = Isa::kUnrolls && kSubBlocks == 1;
    constexpr bool kUnrollsSubBlocks = Isa::kUnrolls && Type::kType.table_words == 0;

    for_each_index<kVectors, kUnrollsVectors>([&](int vector) {
      const int first_row = vector * Isa::kLanes;
      const Block<Isa> block{
          .words = bytes + first_row * 4,
          .scales = bytes + kWordBytes + first_row * kScaleBytes,
          .table = table,
      };
      for_each_index<kSubBlocks, kUnrollsSubBlocks>([&](int s) {
        RAPIDMOE_UNROLL
        for (int line = 0; line < kShareBytes; line += 64)
          prefetch(ahead + (vector * kSubBlocks + s) * kShareBytes + line);
        Weights weights;
        weights.template unpack<Type>(block, s);
        use(weights, s, vector);
      });
    });
  }

  static RAPIDMOE_APART void multiply_one(const BlockMatrices& matrices, const uint8_t* panel, const Inputs* inputs,
                                          float* out) {
    const uint32_t* const table = matrices.table;
    const uint8_t* const end = panel + int64_t(matrices.blocks) * kBlockBytes;
    F32 totals[kVectors][1][1] = {};
    for (const uint8_t* bytes = panel; bytes < end; bytes += kBlockBytes, inputs += kSubBlocks) {
      unpack_block(bytes, table, bytes + kAheadBytes, [&](const Weights& weights, int s, int vector) {
        Weights::add(&weights, {inputs + s}, kZero, totals[vector]);
        // Without this, the compiler puts all the prefetches first.
        if constexpr (kSubBlocks > 1) asm volatile("" ::"m"(totals[vector]));
      });
    }
    RAPIDMOE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) store(out + vector * Isa::kLanes, totals[vector][0][0]);
  }

  // Takes each chunk of columns through all the panels, so that only the first waits for the chunk's inputs.
  static RAPIDMOE_APART void multiply_many(const BlockMatrices& matrices, const uint8_t* first_panel, int panels,
                                           const void* const* inputs, int input_count, float* out) {
    constexpr int kChunkBlocks = kChunkSubBlocks / kSubBlocks;
    const uint32_t* const table = matrices.table;
    const int rows = panels * kPanelRows;
    __builtin_memset(out, 0, sizeof(float) * input_count * rows);

    for (int first = 0; first < matrices.blocks; first += kChunkBlocks) {
      const int blocks = smaller(kChunkBlocks, matrices.blocks - first);
      // After a row's last chunk, the caller is likely to go on to the next panels.
      const bool is_last = first + blocks == matrices.blocks;
      const int64_t next_chunk = is_last ? panels * matrices.panel_bytes : int64_t(first + blocks) * kBlockBytes;
      for (int index = 0; index < panels; ++index) {
        const uint8_t* panel = first_panel + index * matrices.panel_bytes;
        Weights chunk[kChunkSubBlocks * kVectors];
        for (int block = 0; block < blocks; ++block) {
          const uint8_t* bytes = panel + int64_t(first + block) * kBlockBytes;
          const uint8_t* ahead = panel + next_chunk + block * kBlockBytes;
          unpack_block(bytes, table, ahead, [&](const Weights& weights, int s, int vector) {
            chunk[(block * kSubBlocks + s) * kVectors + vector] = weights;
          });
        }
        multiply_chunk<Isa>(chunk, first * kSubBlocks, blocks * kSubBlocks, kZero, inputs, input_count,
                            out + index * kPanelRows, rows);
      }
    }
  }

  static void scale_rows(const BlockMatrices& matrices, const uint8_t* first_panel, int panels, int input_count,
                         float* out) {
    for (int index = 0; index < input_count * panels; ++index, out += kPanelRows) {
      const uint8_t* scales = first_panel + (index % panels + 1) * matrices.panel_bytes - kPanelRows * sizeof(float);
      for (int row = 0; row < kPanelRows; ++row) out[row] *= load<float>(scales + row * sizeof(float));
    }
  }

  static void multiply(const BlockMatrices& matrices, const uint8_t* first_panel, int panels, const void* const* inputs,
                       int input_count, float* out) {
    if (input_count == 1) {
      for (int index = 0; index < panels; ++index) {
        const uint8_t* panel = first_panel + index * matrices.panel_bytes;
        multiply_one(matrices, panel, static_cast<const Inputs*>(inputs[0]), out + index * kPanelRows);
      }
    } else {
      multiply_many(matrices, first_panel, panels, inputs, input_count, out);
    }
    if constexpr (Type::kType.has_row_scales) scale_rows(matrices, first_panel, panels, input_count, out);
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
