// Keeps each sequence's latest tokens in a slot of recurrent state, for a sliding window or for pooling.
#pragma once

#include <algorithm>
#include <vector>

#include "sequences.hpp"

namespace rapidmoe {

// Finds a token among the step's rows or, if it is older, in its sequence's slot. A slot is a ring: the token at
// position p is its row p % length, so a step writes only its own tokens.
//
// A token has one or two parts of `width` floats: its keys and any values, or its values and any gates.
class TokenRing {
 public:
  struct Token {
    const float *first, *second;  // If there is only one part, both point to it.
  };

  // `first` and `second` are the parts of the step's own tokens, and `second` may be null. `state` is [slots, length,
  // the floats of a token]. The other arrays are those of a `Batch`.
  TokenRing(Operands& operands, int64_t rows, int64_t width, StridedRows first, StridedRows second, Array state,
            Array positions, Array row_starts, Array read_slots, Array write_slots)
      : length_(state.shape(1)),
        width_(width),
        token_size_(second.start ? 2 * width : width),
        first_(first),
        second_(second.start ? second : first),
        positions_(operands.in<int32_t>(positions, "positions", {rows})),
        sequences_(operands, rows, operands.out<float>(state, "state", {state.shape(0), length_, token_size_}),
                   state.shape(0), length_ * token_size_, row_starts, read_slots, write_slots),
        zeros_(width) {
    require(length_ > 0, "a slot must hold at least one token");
  }

  int64_t length() const { return length_; }
  int64_t position(int64_t row) const { return positions_[row]; }

  // Calls visit(position, token) for a row's own token and the length - 1 before it, if it has so many, oldest first.
  template <class Visit>
  void visit_latest(int64_t row, const Visit& visit) const {
    const int64_t sequence = sequences_.of_row(row);
    const int64_t first_row = sequences_.first_row(sequence);
    const int64_t start = position(first_row);
    const float* slot = sequences_.old_state(sequence, 0);
    for (int64_t at = std::max<int64_t>(0, position(row) + 1 - length_); at <= position(row); ++at) {
      if (at >= start) {
        visit(at, Token{first_[first_row + at - start], second_[first_row + at - start]});
      } else if (slot) {
        const float* token = slot + at % length_ * token_size_;
        visit(at, Token{token, token + token_size_ - width_});
      } else {
        visit(at, Token{zeros_.data(), zeros_.data()});
      }
    }
  }

  // Throws unless the slots are in order and each sequence's positions count up. It is called on each replay too.
  void check() const {
    sequences_.check();
    for (int64_t sequence = 0; sequence < sequences_.count(); ++sequence) {
      const int64_t first = sequences_.first_row(sequence);
      for (int64_t row = first; row < sequences_.end_row(sequence); ++row)
        if (position(row) < 0 || position(row) != position(first) + row - first)
          throw std::out_of_range("a sequence's positions must be consecutive, and not negative");
    }
  }

  // Writes each sequence's new slot. That overwrites tokens which the step's rows see, so it comes last.
  void save(Stream& stream) const {
    stream.pool.run(sequences_.count(), [&](int64_t sequence, int) { save_sequence(sequence); });
  }

 private:
  void save_sequence(int64_t sequence) const {
    float* slot = sequences_.new_state(sequence, 0);
    if (!slot) return;
    const float* old_slot = sequences_.old_state(sequence, 0);
    if (!old_slot)
      std::fill_n(slot, length_ * token_size_, 0.0f);
    else if (old_slot != slot)
      std::copy_n(old_slot, length_ * token_size_, slot);

    const int64_t end = sequences_.end_row(sequence);
    for (int64_t row = std::max(sequences_.first_row(sequence), end - length_); row < end; ++row) {
      float* token = slot + position(row) % length_ * token_size_;
      std::copy_n(first_[row], width_, token);
      std::copy_n(second_[row], token_size_ - width_, token + width_);
    }
  }

  int64_t length_, width_, token_size_;
  StridedRows first_, second_;
  const int32_t* positions_;
  Sequences sequences_;
  std::vector<float> zeros_;  // This stands for the tokens of a sequence that reads no slot.
};

}  // namespace rapidmoe
