// Plans a pass over coded experts, and runs its steps in order.
#include "experts.hpp"

#include <array>
#include <numeric>
#include <utility>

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
    for (const Piece& piece : pieces_of(spans_[span_index])) activate(piece, activation, gate, up, activations);
    round_coefficients(span_index, activations);
  });
  sum_down(outputs);
}

// Writes a piece's activations, with the gain for each vector that stays rough. The arrays are by entry.
void ExpertPass::activate(const Piece& piece, Activation activation, const float* gate, const float* up,
                          float* activations) const {
  const int first = piece.first_entry;
  kernels_.activate(gate + first, up + first, activation, piece.entries, activations + first);
  const float gain = selection_.vector_gain;
  const uint8_t* __restrict depths = selection_.depths;
  const int end = first + piece.entries;
  for (int entry = first; entry < end; ++entry) {
    const auto gain_of = [&](int vector) { return depth_of(depths[entry], vector) == 0 ? gain : 1.f; };
    activations[entry] *= gain_of(kGate) * gain_of(kUp) * gain_of(kDown);
  }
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

  const auto records = selection.records;
  const int count = records.size();
  sorted_records_.resize(count);
  std::iota(sorted_records_.begin(), sorted_records_.end(), 0);
  std::ranges::sort(sorted_records_, {}, [&](int record) { return std::pair(records[record].expert, record); });
  planned_entries_.assign(count, 0);

  for (int first = 0; first < count;) {
    const int expert = records[sorted_records_[first]].expert;
    int end = first;
    while (end < count && records[sorted_records_[end]].expert == expert) ++end;
    plan_expert(expert, {first, end});
    first = end;
  }
  piece_downs_.reserve(pieces_.size());
  span_downs_.reserve(spans_.size());
}

// Appends the spans of one expert in which any of its records has a neuron.
void ExpertPass::plan_expert(int expert, Range sorted_records) {
  const int width = stages_.front()->width;
  const int32_t* neurons = selection_.neurons;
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
      const int first_entry = record.first + planned_entries_[index];
      // Without a list of neurons, a record has the whole span or nothing.
      int entries = std::min(span.neurons, record.count);
      if (neurons) {
        const int32_t* unplanned = neurons + first_entry;
        const int32_t* end = neurons + record.first + record.count;
        entries = std::lower_bound(unplanned, end, selection_.first_neuron + end_neuron) - unplanned;
      }
      if (entries == 0) continue;
      pieces_.push_back({.row = record.row, .first_entry = first_entry, .entries = entries, .weight = record.weight});
      planned_entries_[index] += entries;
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
