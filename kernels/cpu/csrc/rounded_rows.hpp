// Holds the inputs of a product with a quantized matrix, rounded to int8 in the format that the matrix's type takes.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.hpp"
#include "pool.hpp"

namespace rapidmoe {

// Holds rounded rows. Its memory only grows, so a warm step allocates nothing. A "run" is the inputs that share a
// scale.
class RoundedRows {
 public:
  // Makes room for this many inputs of `matrices`. It does not keep earlier contents.
  void resize(const BlockMatrices& matrices, int64_t rows) {
    format_ = matrices.type.input_format;
    columns_ = matrices.columns;
    padded_columns_ = matrices.blocks * matrices.type.block_weights;
    row_bytes_ = padded_columns_ / run_length() * run_bytes();
    const std::byte* bytes = bytes_.reserve(rows * row_bytes_);
    addresses_.resize(rows);
    for (int64_t row = 0; row < rows; ++row) addresses_[row] = bytes + row * row_bytes_;
  }

  // Returns the addresses of the rows from `first` on, as `MultiplyPanel` takes them.
  const void* const* addresses(int64_t first) const { return addresses_.data() + first; }

  // Rounds a whole row. Threads may round different rows at once.
  void round(const Kernels& kernels, int64_t row, const float* values) { round(kernels, row, values, 0, columns_); }

  // Rounds columns [first, end) of a row, which starts at `values`. `first` must be a multiple of 32, and so must
  // `end` unless it is the row's end. The call that reaches that end also pads the row with zeros to whole blocks.
  void round(const Kernels& kernels, int64_t row, const float* values, int first, int end) {
    const int length = run_length();
    const int whole_runs = (end - first) / length;
    round_runs(kernels, values + first, whole_runs, row, first);
    if (end < columns_) return;

    for (int column = first + whole_runs * length; column < padded_columns_; column += length) {
      float padded[kBlock] = {};
      if (column < columns_) std::copy(values + column, values + columns_, padded);
      round_runs(kernels, padded, 1, row, column);
    }
  }

 private:
  int run_length() const { return format_ == InputFormat::groups ? kGroup : kBlock; }
  int run_bytes() const { return format_ == InputFormat::groups ? sizeof(InputGroup) : sizeof(InputBlock); }

  // Rounds `runs` whole runs of `values` into a row, from `column` on.
  void round_runs(const Kernels& kernels, const float* values, int runs, int64_t row, int column) {
    std::byte* start = bytes_.data() + row * row_bytes_;
    switch (format_) {
      case InputFormat::groups:
        return kernels.round_groups(values, runs, reinterpret_cast<InputGroup*>(start) + column / kGroup);
      case InputFormat::blocks:
        return kernels.round_blocks(values, runs, reinterpret_cast<InputBlock*>(start) + column / kBlock);
    }
  }

  InputFormat format_ = InputFormat::groups;
  int columns_ = 0;
  int padded_columns_ = 0;
  int64_t row_bytes_ = 0;
  Buffer<std::byte> bytes_;
  std::vector<const void*> addresses_;
};

}  // namespace rapidmoe
