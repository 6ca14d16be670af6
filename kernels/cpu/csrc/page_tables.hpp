// Finds and checks the pages that the rows of a step read and write.
#pragma once

#include <algorithm>

#include "operands.hpp"

namespace rapidmoe {

// Holds the position and the page table of each row of a step. It is the base of each kind of paged cache.
class PageTables {
 public:
  // The cache has `page_count` pages. The arrays are those of a `Batch`.
  PageTables(Operands& operands, int64_t rows, int64_t page_count, Array positions, Array sequences, Array tables)
      : rows_(rows),
        page_count_(page_count),
        table_count_(tables.shape(0)),
        table_width_(tables.shape(1)),
        positions_(operands.in<int32_t>(positions, "positions", {rows})),
        sequences_(operands.in<int32_t>(sequences, "sequences", {rows})),
        tables_(operands.in<int32_t>(tables, "page tables", {table_count_, table_width_})) {}

  int64_t rows() const { return rows_; }
  int32_t sequence(int64_t row) const { return sequences_[row]; }
  int32_t position(int64_t row) const { return positions_[row]; }
  // Returns how many tokens a row's sequence has up to that row, its own among them.
  int context_length(int64_t row) const { return positions_[row] + 1; }
  int longest_context() const { return rows_ ? *std::max_element(positions_, positions_ + rows_) + 1 : 0; }

  // Throws unless every page that a row attends to exists. The values change between replays of a graph, so this is
  // called each time that the kernel runs.
  void check() const {
    for (int64_t row = 0; row < rows_; ++row) {
      const int last_page = positions_[row] / kPageTokens;
      if (sequences_[row] < 0 || sequences_[row] >= table_count_ || positions_[row] < 0 || last_page >= table_width_)
        throw std::out_of_range("a row lies outside the page tables");
      const bool continues_sequence = row > 0 && sequences_[row] == sequences_[row - 1];
      const int first_unchecked = continues_sequence ? positions_[row - 1] / kPageTokens : 0;
      for (int page = first_unchecked; page <= last_page; ++page)
        if (page_table(row)[page] < 0 || page_table(row)[page] >= page_count_)
          throw std::out_of_range("a page table names a page that the cache does not have");
    }
  }

 protected:
  const int32_t* page_table(int64_t row) const { return tables_ + sequences_[row] * table_width_; }

 private:
  int64_t rows_, page_count_, table_count_, table_width_;
  const int32_t *positions_, *sequences_, *tables_;
};

}  // namespace rapidmoe
