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

// Describes where this worker's part of one matrix lies in the expert's whole matrix. Sizes count blocks.
struct BlockPlane {
  const BlockMatrices& source;
  int64_t row_stride;     // The rows of the whole matrix are this far apart.
  int64_t first_block;    // This worker's part starts here.
  int64_t expert_blocks;  // The whole matrix has this size.
};

// Gate and up have a row for each neuron, so a slice holds some of their rows.
BlockPlane gate_or_up_plane(const BlockMatrices& matrices, Slice slice) {
  const int64_t row_blocks = matrices.blocks;
  return {.source = matrices,
          .row_stride = row_blocks,
          .first_block = slice.first_neuron * row_blocks,
          .expert_blocks = slice.whole_width * row_blocks};
}

// Down has a column for each neuron, so a slice holds some blocks of every row.
BlockPlane down_plane(const BlockMatrices& down, Slice slice) {
  const int64_t whole_row_blocks = down.type.row_blocks(slice.whole_width);
  return {.source = down,
          .row_stride = whole_row_blocks,
          .first_block = down.type.row_blocks(slice.first_neuron),
          .expert_blocks = down.rows * whole_row_blocks};
}

// Copies one matrix of each record's expert, and turns its panels of interleaved rows back into plain rows.
void copy_plane(Pool& pool, const BlockPlane& plane, std::span<const Record> records, uint8_t* words_out,
                uint8_t* scales_out) {
  const BlockMatrices& source = plane.source;
  const int block_words = source.type.block_words();
  const int word_bytes = 4 * block_words;
  const int scale_bytes = source.type.scale_bytes();
  pool.run(std::ssize(records) * source.panels, [&](int64_t task, int) {
    const int64_t record = task / source.panels;
    const int panel = task % source.panels;
    const int first_row = panel * kPanelRows;
    for (int row = 0; row < std::min(kPanelRows, source.rows - first_row); ++row) {
      const uint8_t* block = source.panel(records[record].expert, panel);
      const int64_t first = record * plane.expert_blocks + plane.first_block + (first_row + row) * plane.row_stride;
      for (int64_t out = first; out < first + source.blocks; ++out, block += kPanelRows * (word_bytes + scale_bytes)) {
        for (int word = 0; word < block_words; ++word)
          std::memcpy(words_out + out * word_bytes + 4 * word, block + 4 * (word * kPanelRows + row), 4);
        const uint8_t* scale = block + kPanelRows * word_bytes + row * scale_bytes;
        // The scale's size is not a constant, so memcpy would be a library call, which costs more than the block.
        if (scale_bytes >= 1) scales_out[out * scale_bytes] = scale[0];
        if (scale_bytes == 2) scales_out[out * scale_bytes + 1] = scale[1];
      }
    }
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
  const BlockPlane planes[] = {
      gate_or_up_plane(held.gate, slice),
      gate_or_up_plane(held.up, slice),
      down_plane(held.down, slice),
  };
  const auto word_bytes = [&](const BlockPlane& plane) {
    return std::ssize(records) * plane.expert_blocks * 4 * plane.source.type.block_words();
  };
  const auto scale_bytes = [&](const BlockPlane& plane) {
    return std::ssize(records) * plane.expert_blocks * plane.source.type.scale_bytes();
  };
  int64_t all_word_bytes = 0;
  int64_t all_scale_bytes = 0;
  for (const BlockPlane& plane : planes) {
    all_word_bytes += word_bytes(plane);
    all_scale_bytes += scale_bytes(plane);
  }
  if (all_word_bytes + all_scale_bytes > std::ssize(out)) return false;

  // The words of all three matrices come before any of their scales (weights/planes.py).
  uint8_t* words_out = out.data();
  uint8_t* scales_out = out.data() + all_word_bytes;
  for (const BlockPlane& plane : planes) {
    copy_plane(pool, plane, records, words_out, scales_out);
    words_out += word_bytes(plane);
    scales_out += scale_bytes(plane);
  }
  return true;
}

}  // namespace rapidmoe
