// Implements the copy of experts into a mailbox's staging tray.
#include "staging.hpp"

#include <algorithm>
#include <cstring>

namespace rapidmoe {
namespace {

// Describes one plane of coded experts, in which every neuron has the same number of bytes.
struct CodedPlane {
  const void* source;
  int64_t neuron_bytes;
};

// Describes where this worker's part of one matrix goes in the expert's whole matrix. Sizes count 32-bit words.
struct BlockPlane {
  const BlockMatrices& source;
  int64_t rows;          // This worker holds this many rows.
  int64_t row_stride;    // The rows of the whole matrix are this far apart.
  int64_t first_word;    // This worker's part starts here.
  int64_t expert_words;  // The whole matrix has this size.
};

// Gate and up have a row for each neuron, so a slice holds some of their rows.
BlockPlane gate_or_up_plane(const BlockExperts& held, const BlockMatrices& matrices, Slice slice) {
  const int64_t row_words = matrices.row_words();
  return {.source = matrices,
          .rows = held.width,
          .row_stride = row_words,
          .first_word = slice.first_neuron * row_words,
          .expert_words = slice.whole_width * row_words};
}

// Down has a column for each neuron, so a slice holds some blocks of every row.
BlockPlane down_plane(const BlockExperts& held, Slice slice) {
  const int64_t block_words = block_bytes(held.down.type) / sizeof(uint32_t);
  const int64_t whole_row_blocks = (slice.whole_width + kBlockWeights - 1) / kBlockWeights;
  const int64_t whole_row_words = whole_row_blocks * block_words;
  return {.source = held.down,
          .rows = held.hidden,
          .row_stride = whole_row_words,
          .first_word = slice.first_neuron / kBlockWeights * block_words,
          .expert_words = held.hidden * whole_row_words};
}

// Copies one matrix of each record's expert, and turns its panels of interleaved rows back into plain rows.
void copy_plane(Pool& pool, const BlockPlane& plane, std::span<const Record> records, uint32_t* out) {
  const int row_words = plane.source.row_words();
  const int64_t panels = plane.source.panels;
  pool.run(std::ssize(records) * panels, [&](int64_t task, int) {
    const int64_t record = task / panels;
    const int64_t panel = task % panels;
    const int64_t first_row = panel * kPanelRows;
    const int64_t rows = std::min<int64_t>(kPanelRows, plane.rows - first_row);
    const uint32_t* source = plane.source.panel(records[record].expert, panel);
    uint32_t* expert_out = out + record * plane.expert_words + plane.first_word;
    for (int row = 0; row < rows; ++row) {
      uint32_t* row_out = expert_out + (first_row + row) * plane.row_stride;
      for (int word = 0; word < row_words; ++word) row_out[word] = source[word * kPanelRows + row];
    }
  });
}

}  // namespace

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

bool stage(Pool& pool, const BlockExperts& held, Slice slice, std::span<const Record> records, std::span<uint8_t> out) {
  const BlockPlane planes[] = {
      gate_or_up_plane(held, held.gate, slice),
      gate_or_up_plane(held, held.up, slice),
      down_plane(held, slice),
  };
  int64_t needed_words = 0;
  for (const BlockPlane& plane : planes) needed_words += std::ssize(records) * plane.expert_words;
  if (needed_words * int64_t(sizeof(uint32_t)) > std::ssize(out)) return false;

  auto* plane_out = reinterpret_cast<uint32_t*>(out.data());
  for (const BlockPlane& plane : planes) {
    copy_plane(pool, plane, records, plane_out);
    plane_out += std::ssize(records) * plane.expert_words;
  }
  return true;
}

}  // namespace rapidmoe
