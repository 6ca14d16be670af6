// Implements the copy of experts into a mailbox's staging tray.
#include "staging.hpp"

#include <algorithm>
#include <cstring>

#include "panels.hpp"

namespace rapidmoe {
namespace {

// Describes one plane of coded experts, in which every neuron has the same number of bytes.
struct CodedPlane {
  const void* source;
  int64_t neuron_bytes;
};

// Describes where this worker's part of one matrix lies in the expert's whole matrix.
struct MatrixSlice {
  const BlockMatrices& source;
  int whole_rows, whole_blocks;  // The whole matrix has this many rows, and this many blocks in each.
  int first_row, first_block;    // This worker's part starts here.

  int64_t row_word_bytes() const { return int64_t(whole_blocks) * 4 * source.type.block_words(); }
  int64_t row_scale_bytes() const { return whole_blocks * source.type.scale_bytes() + source.type.row_scale_bytes(); }
};

// Gate and up have a row for each neuron, so a slice holds some of their rows.
MatrixSlice slice_of_rows(const BlockMatrices& matrices, Slice slice) {
  return {.source = matrices,
          .whole_rows = slice.whole_width,
          .whole_blocks = matrices.blocks,
          .first_row = slice.first_neuron,
          .first_block = 0};
}

// Down has a column for each neuron, so a slice holds some blocks of every row. If the rows have scales of their own,
// every slice holds those, and writes the same bytes.
MatrixSlice slice_of_columns(const BlockMatrices& down, Slice slice) {
  return {.source = down,
          .whole_rows = down.rows,
          .whole_blocks = down.type.row_blocks(slice.whole_width),
          .first_row = 0,
          .first_block = down.type.row_blocks(slice.first_neuron)};
}

// Copies one matrix of each record's expert, and turns its panels of interleaved rows back into plain rows.
void copy_matrices(Pool& pool, const MatrixSlice& slice, std::span<const Record> records, uint8_t* words_out,
                   uint8_t* scales_out) {
  const BlockMatrices& source = slice.source;
  const int word_bytes = 4 * source.type.block_words();
  const int scale_bytes = source.type.scale_bytes();
  const RowPlanes planes{
      .words = {.start = words_out + slice.first_block * word_bytes,
                .row_stride = slice.row_word_bytes(),
                .block_stride = word_bytes},
      .scales = {.start = scales_out + slice.first_block * scale_bytes,
                 .row_stride = slice.row_scale_bytes(),
                 .block_stride = scale_bytes},
  };
  pool.run(std::ssize(records) * source.panels, [&](int64_t task, int) {
    const int64_t record = task / source.panels;
    const int first_row = task % source.panels * kPanelRows;
    read_rows(source, records[record].expert, first_row, std::min(kPanelRows, source.rows - first_row),
              planes.from_row(record * slice.whole_rows + slice.first_row + first_row));
  });
}

}  // namespace

// Copies this worker's neurons of each record's expert into `out`, plane by plane. Returns false if they do not fit.
bool stage(Pool& pool, const CodedExperts& held, Slice slice, std::span<const Record> records, std::span<uint8_t> out) {
  const CodedPlane planes[] = {
      {.source = held.gate_up, .neuron_bytes = 2 * held.vector_bytes()},
      {.source = held.gate_up_scales, .neuron_bytes = 2 * sizeof(float)},
      {.source = held.down, .neuron_bytes = held.vector_bytes()},
      {.source = held.down_scales, .neuron_bytes = sizeof(float)},
  };
  const int64_t staged_neurons = std::ssize(records) * slice.whole_width;
  int64_t needed_bytes = 0;
  for (const CodedPlane& plane : planes) needed_bytes += staged_neurons * plane.neuron_bytes;
  if (needed_bytes > std::ssize(out)) return false;

  // Each task copies up to kSpan neurons of one expert, in all four planes.
  const int64_t spans = (held.width + kSpan - 1) / kSpan;
  pool.run(std::ssize(records) * spans, [&](int64_t task, int) {
    const int64_t record = task / spans;
    const int64_t first_neuron = task % spans * kSpan;
    const int64_t neurons = std::min<int64_t>(kSpan, held.width - first_neuron);
    const int64_t source_neuron = records[record].expert * int64_t(held.width) + first_neuron;
    const int64_t out_neuron = record * slice.whole_width + slice.first_neuron + first_neuron;
    uint8_t* plane_out = out.data();
    for (const CodedPlane& plane : planes) {
      const uint8_t* source = static_cast<const uint8_t*>(plane.source) + source_neuron * plane.neuron_bytes;
      std::memcpy(plane_out + out_neuron * plane.neuron_bytes, source, neurons * plane.neuron_bytes);
      plane_out += staged_neurons * plane.neuron_bytes;
    }
  });
  return true;
}

// Does the same for experts in ggml's quant types, whose panels it turns back into plain rows.
bool stage(Pool& pool, const BlockExperts& held, Slice slice, std::span<const Record> records, std::span<uint8_t> out) {
  const MatrixSlice matrices[] = {
      slice_of_rows(held.gate, slice),
      slice_of_rows(held.up, slice),
      slice_of_columns(held.down, slice),
  };
  const auto word_bytes = [&](const MatrixSlice& matrix) {
    return std::ssize(records) * matrix.whole_rows * matrix.row_word_bytes();
  };
  const auto scale_bytes = [&](const MatrixSlice& matrix) {
    return std::ssize(records) * matrix.whole_rows * matrix.row_scale_bytes();
  };
  int64_t all_word_bytes = 0;
  int64_t all_scale_bytes = 0;
  for (const MatrixSlice& matrix : matrices) {
    all_word_bytes += word_bytes(matrix);
    all_scale_bytes += scale_bytes(matrix);
  }
  if (all_word_bytes + all_scale_bytes > std::ssize(out)) return false;

  // The words of all three matrices come before any of their scales (weights/planes.py).
  uint8_t* words_out = out.data();
  uint8_t* scales_out = out.data() + all_word_bytes;
  for (const MatrixSlice& matrix : matrices) {
    copy_matrices(pool, matrix, records, words_out, scales_out);
    words_out += word_bytes(matrix);
    scales_out += scale_bytes(matrix);
  }
  return true;
}

}  // namespace rapidmoe
