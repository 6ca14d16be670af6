#include "panels.hpp"

#include <algorithm>
#include <cstring>

namespace rapidmoe {
namespace {

enum class Into { panels, planes };

// The size is a constant so that memcpy becomes one move. A library call would cost more than a block does.
template <Into Target, int Bytes>
void copy(uint8_t* in_panel, uint8_t* in_plane) {
  if constexpr (Target == Into::panels) std::memcpy(in_panel, in_plane, Bytes);
  if constexpr (Target == Into::planes) std::memcpy(in_plane, in_panel, Bytes);
}

// Copies the planes' first row. The arguments are values, because a store of bytes could change anything behind a
// reference.
template <Into Target>
void copy_row(BlockMatrices matrices, uint8_t* panel, int lane, RowPlanes planes) {
  const int words = matrices.type.block_words();
  const int scale_bytes = matrices.type.scale_bytes();
  for (int block = 0; block < matrices.blocks; ++block, panel += kPanelRows * matrices.type.block_bytes) {
    uint8_t* plane_words = planes.words.at(0, block);
#pragma GCC unroll 4
    for (int word = 0; word < words; ++word)
      copy<Target, 4>(panel + 4 * (word * kPanelRows + lane), plane_words + 4 * word);
    uint8_t* scale = panel + 4 * words * kPanelRows + lane * scale_bytes;
    if (scale_bytes == 1) copy<Target, 1>(scale, planes.scales.at(0, block));
    if (scale_bytes == 2) copy<Target, 2>(scale, planes.scales.at(0, block));
  }
  if (matrices.type.has_row_scales) copy<Target, 4>(panel + 4 * lane, planes.scales.at(0, 0));
}

template <Into Target>
void copy_rows(const BlockMatrices& matrices, int matrix, int first_row, int count, const RowPlanes& planes) {
  for (int row = first_row; row < first_row + count; ++row)
    copy_row<Target>(matrices, matrices.panel(matrix, row / kPanelRows), row % kPanelRows,
                     planes.from_row(row - first_row));
}

}  // namespace

void write_rows(const BlockMatrices& matrices, int matrix, int first_row, int count, const RowPlanes& from) {
  copy_rows<Into::panels>(matrices, matrix, first_row, count, from);
}

void read_rows(const BlockMatrices& matrices, int matrix, int first_row, int count, const RowPlanes& to) {
  copy_rows<Into::planes>(matrices, matrix, first_row, count, to);
}

}  // namespace rapidmoe
