// Finds and checks the slots of recurrent state that the sequences of a step read and write.
#pragma once

#include <algorithm>

#include "operands.hpp"

namespace rapidmoe {

// Holds the rows and the state slots of each sequence of a step.
class Sequences {
 public:
  Sequences(Operands& operands, int64_t rows, float* state, int64_t slots, int64_t slot_size, Array row_starts,
            Array read_slots, Array write_slots)
      : count_(read_slots.shape(0)),
        rows_(rows),
        slots_(slots),
        slot_size_(slot_size),
        state_(state),
        row_starts_(operands.in<int32_t>(row_starts, "row starts", {count_ + 1})),
        read_slots_(operands.in<int32_t>(read_slots, "read slots", {count_})),
        write_slots_(operands.in<int32_t>(write_slots, "write slots", {count_})) {}

  int64_t count() const { return count_; }
  int64_t first_row(int64_t sequence) const { return row_starts_[sequence]; }
  int64_t end_row(int64_t sequence) const { return row_starts_[sequence + 1]; }
  int64_t of_row(int64_t row) const {
    return std::upper_bound(row_starts_, row_starts_ + count_, row) - row_starts_ - 1;
  }

  // These return an element of a sequence's slot, or null if it has no slot.
  const float* old_state(int64_t sequence, int64_t element) const { return in_slot(read_slots_[sequence], element); }
  float* new_state(int64_t sequence, int64_t element) const { return in_slot(write_slots_[sequence], element); }

  // Throws unless the sequences cover the step's rows, their slots exist, and none writes a slot that another uses. The
  // values change between replays of a graph, so this is called each time that the kernel runs.
  void check() const {
    if (row_starts_[0] != 0 || row_starts_[count_] != rows_ || !std::is_sorted(row_starts_, row_starts_ + count_ + 1))
      throw std::out_of_range("the sequences' rows must cover the step in order");
    for (int64_t sequence = 0; sequence < count_; ++sequence) {
      const int32_t read = read_slots_[sequence], write = write_slots_[sequence];
      if (std::min(read, write) < -1 || std::max(read, write) >= slots_)
        throw std::out_of_range("a sequence names a slot that the state does not have");
      if (write < 0) continue;
      for (int64_t other = 0; other < count_; ++other)
        if (other != sequence && (read_slots_[other] == write || write_slots_[other] == write))
          throw std::out_of_range("a sequence writes a slot that another sequence of the step uses");
    }
  }

 private:
  float* in_slot(int32_t slot, int64_t element) const {
    return slot < 0 ? nullptr : state_ + slot * slot_size_ + element;
  }

  int64_t count_, rows_, slots_, slot_size_;
  float* state_;
  const int32_t *row_starts_, *read_slots_, *write_slots_;
};

}  // namespace rapidmoe
