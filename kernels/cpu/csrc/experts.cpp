// Plans a pass over coded experts, and runs its steps in order.
#include "experts.hpp"

#include <array>
#include <numeric>

namespace rapidmoe {
namespace {

// Moves the inputs of a vector's tail to the columns that the widened tail has for them, and zeroes its other columns.
void widen_inputs(VectorLayout layout, int8_t* inputs) {
  if (layout.octets() == 0) return;
  int8_t tile[kBaseCode.tile_weights()] = {};
  for (int dim = 0; dim < layout.code.dims; ++dim)
    for (int code = 0; code < layout.octets() * kOctetCodes; ++code)
      tile[dim * kTileCodes + layout.widened_code(code)] = inputs[layout.tail_element(code, dim)];
  std::copy_n(tile, layout.code.tile_weights(), inputs + layout.tail_start());
}

// Counts the ascending values that are below a limit. Unlike std::lower_bound, it has no branch to mispredict.
int count_below(const int32_t* values, int count, int32_t limit) {
  int below = 0;
  for (; count > 1; count -= count / 2) below += values[below + count / 2 - 1] < limit ? count / 2 : 0;
  return below + (count == 1 && values[below] < limit);
}

}  // namespace

// Writes the selected neurons' gate and up of inputs [rows, hidden], by entry.
void ExpertPass::gate_up(const CodedExperts& coded, const Selection& selection, const float* inputs, float* gate,
                         float* up, const Pause& pause) {
  plan(std::array{&coded}, selection, pause);
  round_inputs(inputs);
  project_all({.gate = gate, .up = up, .add = false}, [](int) {});
}

// Adds the residuals' products to the rough `gate` and `up`, writes their `activations`, and applies down to those. All
// three arrays are by entry. `inputs` and `outputs` are [rows, hidden].
void ExpertPass::refine(Stages stages, const Selection& selection, Activation activation, const float* inputs,
                        float* gate, float* up, float* activations, float* outputs, const Pause& pause) {
  plan(stages, selection, pause);
  round_inputs(inputs);
  project_all({.gate = gate, .up = up, .add = true}, [&](int span_index) {
    const auto pieces = pieces_of(spans_[span_index]);
    for (size_t index = 0; index < pieces.size(); ++index) {
      const Piece& later = pieces[std::min(index + 3, pieces.size() - 1)];
      prefetch_floats(activations + later.first_entry, later.entries);
      const Piece& piece = pieces[index];
      const int first = piece.first_entry;
      kernels_.activate_refined(gate + first, up + first, selection.depths + first, activation, selection.vector_gain,
                                piece.entries, activations + first);
    }
    round_coefficients(span_index, activations);
  });
  sum_down(outputs);
}

// Cuts the records into pieces and groups those into spans, in order of expert and neuron.
void ExpertPass::plan(Stages stages, const Selection& selection, const Pause& pause) {
  stages_.assign(stages.begin(), stages.end());
  layout_ = stages.front()->layout();
  selection_ = selection;
  // Rows are padded, because with a stride that is a power of two they would collide in the cache.
  row_stride_ = layout_.columns() + 64;
  pause_ = &pause;
  pieces_.clear();
  spans_.clear();

  constexpr int kRecordsPerTask = 64;
  span_ends_.resize(selection.records.size() * spans_per_expert());
  pool_.run_ranges(selection.records.size(), kRecordsPerTask, [&](int first, int end, int) {
    for (int record = first; record < end; ++record) find_span_ends(record);
  });
  const int experts = stages.front()->experts;
  sort_records(experts);
  for (int expert = 0; expert < experts; ++expert) {
    const Range sorted{expert_starts_[expert], expert_starts_[expert + 1]};
    if (sorted.size() > 0) plan_expert(expert, sorted);
  }
  piece_downs_.reserve(pieces_.size());
  span_downs_.reserve(spans_.size());
}

// Fills `sorted_records_` and `expert_starts_`, by a counting sort.
void ExpertPass::sort_records(int experts) {
  const auto records = selection_.records;
  expert_starts_.assign(experts + 1, 0);
  for (const Record& record : records) ++expert_starts_[record.expert];
  std::partial_sum(expert_starts_.begin(), expert_starts_.end(), expert_starts_.begin());
  sorted_records_.resize(records.size());
  for (int index = records.size() - 1; index >= 0; --index)
    sorted_records_[--expert_starts_[records[index].expert]] = index;
}

// Fills one record's part of `span_ends_`.
void ExpertPass::find_span_ends(int index) {
  const Record& record = selection_.records[index];
  int* ends = span_ends_.data() + index * spans_per_expert();
  for (int span = 0; span < spans_per_expert(); ++span) {
    const int end_neuron = (span + 1) * kSpan;
    // Without a list of neurons, a record has all or none.
    ends[span] = std::min(end_neuron, record.count);
    if (selection_.neurons)
      ends[span] = count_below(selection_.neurons + record.first, record.count, selection_.first_neuron + end_neuron);
  }
}

// Appends the spans of one expert in which any of its records has a neuron.
void ExpertPass::plan_expert(int expert, Range sorted_records) {
  const int width = stages_.front()->width;
  for (int first_neuron = 0; first_neuron < width; first_neuron += kSpan) {
    const int end_neuron = std::min(first_neuron + kSpan, width);
    Span span{.start = int64_t(expert) * width + first_neuron,
              .first_neuron = first_neuron,
              .neurons = end_neuron - first_neuron,
              .first_piece = int(pieces_.size()),
              .pieces = 0,
              .entries = 0,
              .finished_parts = 0};
    for (int index = sorted_records.first; index < sorted_records.end; ++index) {
      const Record& record = selection_.records[sorted_records_[index]];
      const int* end = &span_ends_[sorted_records_[index] * spans_per_expert() + first_neuron / kSpan];
      const int earlier = first_neuron > 0 ? end[-1] : 0;
      const int entries = *end - earlier;
      if (entries == 0) continue;
      pieces_.push_back(
          {.row = record.row, .first_entry = record.first + earlier, .entries = entries, .weight = record.weight});
      span.entries += entries;
      ++span.pieces;
    }
    if (span.pieces > 0) spans_.push_back(span);
  }
}

// Rounds the inputs to int8. One scale per row is enough, because rotation has spread any outlier over its whole block.
void ExpertPass::round_inputs(const float* inputs) {
  const int64_t hidden = layout_.hidden;
  int8_t* rounded = inputs_.reserve(selection_.rows * row_stride_);
  input_scales_.resize(selection_.rows);
  pool_.run_ranges(selection_.rows, kFewRows, [&](int64_t first, int64_t end, int) {
    for (int64_t row = first; row < end; ++row) {
      input_scales_[row] = kernels_.round_to_int8(inputs + row * hidden, hidden, rounded + row * row_stride_);
      widen_inputs(layout_, rounded + row * row_stride_);
    }
  });
}

}  // namespace rapidmoe
