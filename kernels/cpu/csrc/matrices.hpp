// Defines how a quantized matrix and its products' inputs lie in memory. Dense matrices and experts share this layout.
#pragma once

#include <cstdint>

namespace rapidmoe {

// A product rounds its inputs to int8, with one scale for every 16 or every 32 of them.
enum class InputFormat { groups, blocks };

// ggml's K and IQ types have superblocks of 256 weights, with a step and an offset for each group of 16.
constexpr int kSuperblock = 256;
constexpr int kGroup = 16;
constexpr int kSuperblockGroups = kSuperblock / kGroup;

struct InputGroup {
  int8_t values[kGroup];
  float scale;
  float scaled_sum;  // the scale times the sum of the values
};

// ggml's older types, such as Q8_0, have blocks of 32 weights with one scale.
constexpr int kBlock = 32;

struct InputBlock {
  int8_t values[kBlock];
  float scale;
  int32_t sum;  // of the values
};

// What code outside the kernels knows of a quant type. It is generated from the traits in isa/quant_types.hpp.
struct QuantType {
  int id;     // the type's number in GGUF
  int index;  // its position in `QuantTypes`, and so in `Kernels::multiply_panel`
  int block_weights;
  int block_bytes;
  int table_words;  // the size of its lookup table, or 0
  InputFormat input_format;

  int block_words() const { return block_bytes / 4; }
  int scale_bytes() const { return block_bytes % 4; }
  int row_blocks(int columns) const { return (columns + block_weights - 1) / block_weights; }
};

// A panel is 16 rows with their bytes interleaved, so that one vector load holds the same field of many rows.
constexpr int kPanelRows = 16;

// Points to a stack of matrices of one type: one matrix of every expert, or a single dense matrix.
//
// The bytes are ordered as [matrix][panel][block]. Each block holds its 32-bit words as [word][row]. If GGUF's block is
// not a whole number of words, the bytes left over are its scale, and the 16 rows' scales follow the words.
struct BlockMatrices {
  QuantType type;
  int count, rows, columns;
  int panels;  // in a matrix; the last may be partly padding
  int blocks;  // in a row; the last may be partly padding
  const uint8_t* bytes;
  const uint32_t* table;

  int64_t panel_bytes() const { return int64_t(blocks) * kPanelRows * type.block_bytes; }
  const uint8_t* panel(int64_t matrix, int index) const { return bytes + (matrix * panels + index) * panel_bytes(); }
};

// Sets out[i * out_stride + r] to the product of the panel's row r with inputs[i], which is in the type's input format.
using MultiplyPanel = void (*)(const BlockMatrices& matrices, const uint8_t* panel, const void* const* inputs,
                               int input_count, float* out, int64_t out_stride);

}  // namespace rapidmoe
