// Holds the inputs of a product with a quantized matrix, in the format that the matrix's type takes.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.hpp"
#include "pool.hpp"

namespace rapidmoe {

// Holds rows of inputs, padded with zeros to whole blocks of any type. Its memory only grows, so a warm step
// allocates nothing.
class InputRows {
 public:
  // Makes room for this many rows. It does not keep earlier contents.
  void resize(InputFormat format, int64_t rows, int columns) {
    format_ = format;
    columns_ = columns;
    padded_columns_ = (columns + kLargestBlock - 1) / kLargestBlock * kLargestBlock;
    const size_t sub_block_bytes = format == InputFormat::floats ? sizeof(FloatInputs) : sizeof(RoundedInputs);
    row_bytes_ = padded_columns_ / kSubBlock * sub_block_bytes;
    const std::byte* bytes = bytes_.reserve(rows * row_bytes_);
    addresses_.resize(rows);
    for (int64_t row = 0; row < rows; ++row) addresses_[row] = bytes + row * row_bytes_;
  }

  // Returns the addresses of the rows from `first` on, as `MultiplyPanels` takes them.
  const void* const* addresses(int64_t first) const { return addresses_.data() + first; }

  // Sets a whole row. Threads may set different rows at once.
  void set(const Kernels& kernels, int64_t row, const float* values) { set(kernels, row, values, 0, columns_); }

  // Sets columns [first, end) of a row, which starts at `values`. `first` must be a multiple of 32, and so must `end`
  // unless it is the row's end. The call that reaches that end also writes the padding.
  void set(const Kernels& kernels, int64_t row, const float* values, int first, int end) {
    const int whole_sub_blocks = (end - first) / kSubBlock;
    set_sub_blocks(kernels, values + first, whole_sub_blocks, row, first);
    if (end < columns_) return;

    for (int column = first + whole_sub_blocks * kSubBlock; column < padded_columns_; column += kSubBlock) {
      float padded[kSubBlock] = {};
      if (column < columns_) std::copy(values + column, values + columns_, padded);
      set_sub_blocks(kernels, padded, 1, row, column);
    }
  }

 private:
  // Sets `count` whole sub-blocks of a row, from `column` on.
  void set_sub_blocks(const Kernels& kernels, const float* values, int count, int64_t row, int column) {
    std::byte* start = bytes_.data() + row * row_bytes_;
    if (format_ == InputFormat::floats) {
      std::copy_n(values, count * kSubBlock, reinterpret_cast<float*>(start) + column);
    } else {
      kernels.round_inputs(format_, values, count, reinterpret_cast<RoundedInputs*>(start) + column / kSubBlock);
    }
  }

  InputFormat format_ = InputFormat::rounded;
  int columns_ = 0;
  int padded_columns_ = 0;
  int64_t row_bytes_ = 0;
  Buffer<std::byte> bytes_;
  std::vector<const void*> addresses_;
};

// Holds the same rows for matrices of several types. It converts them once for each format that those take.
class SharedInputs {
 public:
  // Makes room for this many inputs of each of `matrices`, which have the same columns.
  void resize(std::span<const BlockMatrices> matrices, int64_t rows) {
    formats_.clear();
    for (const BlockMatrices& each : matrices) {
      const InputFormat format = each.type.input_format;
      if (std::ranges::find(formats_, format) != formats_.end()) continue;
      formats_.push_back(format);
      by_format_[int(format)].resize(format, rows, each.columns);
    }
  }

  // Sets a row in every format. Threads may set different rows at once.
  void set(const Kernels& kernels, int64_t row, const float* values) {
    for (const InputFormat format : formats_) by_format_[int(format)].set(kernels, row, values);
  }

  const InputRows& of(const BlockMatrices& matrices) const { return by_format_[int(matrices.type.input_format)]; }

 private:
  std::vector<InputFormat> formats_;
  InputRows by_format_[kInputFormats];
};

}  // namespace rapidmoe
