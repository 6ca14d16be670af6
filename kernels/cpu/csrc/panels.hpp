// Copies a matrix's rows between panels (matrices.hpp) and planes (weights/planes.py).
#pragma once

#include "matrices.hpp"

namespace rapidmoe {

// Points to a plane of words or of scales, which is [row][block][the block's items]. Its strides count bytes.
struct Plane {
  uint8_t* start;
  int64_t row_stride, block_stride;

  uint8_t* at(int64_t row, int64_t block) const { return start + row * row_stride + block * block_stride; }
};

// Points to some rows of a matrix. If the type has a scale for each row, `scales` holds those, as one block.
struct RowPlanes {
  Plane words, scales;

  // Returns the planes without their first rows.
  RowPlanes from_row(int64_t row) const {
    RowPlanes rest = *this;
    rest.words.start = words.at(row, 0);
    rest.scales.start = scales.at(row, 0);
    return rest;
  }
};

// Copies `count` rows from the planes into a matrix of the stack, where they start at `first_row`.
void write_rows(const BlockMatrices&, int matrix, int first_row, int count, const RowPlanes& from);

// Copies them the other way.
void read_rows(const BlockMatrices&, int matrix, int first_row, int count, const RowPlanes& to);

}  // namespace rapidmoe
