// Finds and writes what sparse attention reads from pages: tokens, and the entries that stand for groups of them.
#pragma once

#include <algorithm>

#include "kv_rounding.hpp"
#include "page_tables.hpp"

namespace rapidmoe {

// Holds one layer's KV cache, if only chosen tokens are read from it. Its pages are as large as those of a `KvCache`,
// but hold one whole token after another, so that reading a token touches few cache lines and no other token's.
class TokenCache : public PageTables {
 public:
  // `width` is the number of elements in a token, and its values begin at element `first_value`.
  TokenCache(Operands& operands, int64_t rows, int64_t width, int64_t first_value, Array cache, Array positions,
             Array sequences, Array tables)
      : PageTables(operands, rows, cache.shape(0), positions, sequences, tables),
        storage_(cache.shape(2) == kPageTokens * sizeof(ByteBlock) ? Storage::int8 : Storage::bf16),
        token_bytes_(stored_bytes(storage_, width)),
        key_bytes_(stored_bytes(storage_, first_value)),
        pages_(operands.out<uint8_t>(cache, "cache",
                                     {cache.shape(0), width / kStrip, kPageTokens * stored_bytes(storage_, kStrip)})) {}

  // Returns the token at a position of a row's sequence.
  StoredToken token(int64_t row, int position) const {
    const uint8_t* start = address(row, position);
    return {.key = start, .value = start + key_bytes_, .storage = storage_};
  }

  // Writes `count` elements of a row's token, beginning at element `first`.
  void append(int64_t row, int64_t first, const float* elements, int64_t count) const {
    uint8_t* start = address(row, position(row)) + stored_bytes(storage_, first);
    if (storage_ == Storage::bf16) {
      std::transform(elements, elements + count, reinterpret_cast<uint16_t*>(start), to_bf16);
      return;
    }
    for (int64_t block = 0; block < count / kStrip; ++block)
      reinterpret_cast<ByteBlock*>(start)[block] = to_byte_block(elements + block * kStrip);
  }

 private:
  uint8_t* address(int64_t row, int position) const {
    const int64_t page = page_table(row)[position / kPageTokens];
    return pages_ + (page * kPageTokens + position % kPageTokens) * token_bytes_;
  }

  Storage storage_;
  int64_t token_bytes_, key_bytes_;
  uint8_t* pages_;
};

// Mirrors `EntryCache` in kernels/sparse.py, which says where an entry lies.
class EntryCache : public PageTables {
 public:
  EntryCache(Operands& operands, int64_t rows, int64_t width, Array entries, int group_tokens, Array positions,
             Array sequences, Array tables)
      : PageTables(operands, rows, entries.shape(0), positions, sequences, tables),
        width_(width),
        group_tokens_(group_tokens) {
    require(group_tokens > 0, "a group must have at least one token");
    require(width > 0 && width % kStrip == 0, "an entry's width must be a multiple of 32");
    entries_per_page_ = divide_up(kPageTokens, group_tokens);
    values_ = operands.out<uint16_t>(entries, "entries", {entries.shape(0), entries_per_page_, width});
  }

  // These count the groups that have ended by a row's own token, and by that of any row.
  int ended_groups(int64_t row) const { return context_length(row) / group_tokens_; }
  int most_ended_groups() const { return longest_context() / group_tokens_; }

  // Returns the entry of one of the ended groups of a row's sequence.
  StoredToken entry(int64_t row, int group) const {
    const uint16_t* start = address(row, (group + 1) * group_tokens_ - 1);
    return {.key = start, .value = start, .storage = Storage::bf16};
  }

  // Stores the elements as an entry, if the row ends a group.
  void append(int64_t row, const float* elements) const {
    if (context_length(row) % group_tokens_ != 0) return;
    std::transform(elements, elements + width_, address(row, position(row)), to_bf16);
  }

 private:
  uint16_t* address(int64_t row, int last_position) const {
    const int64_t page = page_table(row)[last_position / kPageTokens];
    return values_ + (page * entries_per_page_ + last_position % kPageTokens / group_tokens_) * width_;
  }

  int64_t width_, entries_per_page_;
  int group_tokens_;
  uint16_t* values_;
};

}  // namespace rapidmoe
