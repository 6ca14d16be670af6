// Defines how a quantized matrix and its products' inputs lie in memory. Dense matrices and experts share this layout.
#pragma once

#include <cstdint>

namespace rapidmoe {

// The kernels take a row's weights in sub-blocks of this many. Every type's block is a whole number of them.
constexpr int kSubBlock = 32;
constexpr int kLargestBlock = 256;  // Every type's block divides this.

// Says how a type takes its inputs.
enum class InputFormat {
  rounded,            // They are rounded to int8, with one scale for a sub-block.
  rounded_by_halves,  // Each half of a sub-block has a scale, as it has a step of its own among the weights.
  rounded_by_pairs,   // There is one scale, which is also large enough to keep each pair within kLargestPair.
  floats,             // They are not rounded.
};
constexpr int kInputFormats = 4;

// AVX2 adds the products of inputs 2i and 2i + 1 in 16 bits. If their sum is within this, levels up to 242 fit.
constexpr int kLargestPair = 135;

// Holds the inputs that one sub-block of integer levels multiplies. An input is about its group's scale times its
// value. The sub-block is one group, or two if it is rounded by halves.
struct RoundedInputs {
  int8_t values[kSubBlock];
  float scales[2];
  float sums[2];  // of each group's values
};

// Holds the inputs that one sub-block of floats multiplies.
struct FloatInputs {
  float values[kSubBlock];
};

// Says what code outside the kernels knows of a quant type. The traits in isa/types/ have one each.
struct QuantType {
  int id;  // the type's number in GGUF
  int block_weights;
  int block_bytes;
  int table_words = 0;  // the size of its lookup table
  bool has_row_scales = false;
  // dispatch.cpp works these two out.
  InputFormat input_format = InputFormat::rounded;
  int index = 0;  // its position in `QuantTypes`, and so in `Kernels::multiply_panels`

  constexpr int block_words() const { return block_bytes / 4; }
  constexpr int scale_bytes() const { return block_bytes % 4; }
  constexpr int row_scale_bytes() const { return has_row_scales ? sizeof(float) : 0; }
  constexpr int row_blocks(int columns) const { return (columns + block_weights - 1) / block_weights; }
};

// A panel is 16 rows with their bytes interleaved, so that one vector load holds the same field of many rows.
constexpr int kPanelRows = 16;
constexpr int panel_count(int rows) { return (rows + kPanelRows - 1) / kPanelRows; }

// Points to a stack of matrices of one type: one matrix of every expert, or a single dense matrix.
//
// The bytes are ordered as [matrix][panel][block]. Each block holds its 32-bit words as [word][row]. If GGUF's block is
// not a whole number of words, the bytes left over are its scale, and the 16 rows' scales follow the words. If the type
// has a scale for each row, those follow the panel's last block.
struct BlockMatrices {
  QuantType type;
  int count, rows, columns;
  int panels;  // in a matrix; the last may be partly padding
  int blocks;  // in a row; the last may be partly padding
  int64_t panel_bytes;
  uint8_t* bytes;
  const uint32_t* table;

  uint8_t* panel(int64_t matrix, int index) const { return bytes + (matrix * panels + index) * panel_bytes; }
};

// Multiplies `panels` consecutive panels by inputs that are in the type's input format. `out` is [input][their rows].
using MultiplyPanels = void (*)(const BlockMatrices& matrices, const uint8_t* first_panel, int panels,
                                const void* const* inputs, int input_count, float* out);

}  // namespace rapidmoe
