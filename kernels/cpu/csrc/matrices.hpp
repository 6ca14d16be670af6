// Defines how a quantized matrix and its products' inputs lie in memory. Dense matrices and experts share this layout.
#pragma once

#include <cstdint>

namespace rapidmoe {

// The kernels take a row's weights in sub-blocks of this many. Every type's block is a whole number of them.
constexpr int kSubBlock = 32;
constexpr int kLargestBlock = 256;  // Every type's block divides this.

// A matrix of floats takes its inputs as they are. For any other, they are rounded to int8.
enum class InputFormat { rounded, floats };

// Holds the inputs that one sub-block of integer levels multiplies. An input is about `scale` times its value.
struct RoundedInputs {
  int8_t values[kSubBlock];
  float scale;
  float sum;           // of the values
  float half_sums[2];  // of the first 16 values, and of the last 16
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
  InputFormat input_format = InputFormat::rounded;
  int index = 0;  // its position in `QuantTypes`, and so in `Kernels::multiply_panels`; dispatch.cpp sets it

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
