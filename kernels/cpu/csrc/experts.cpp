// Plans a pass over coded experts, and computes its gate and up.
#include "experts.hpp"

#include <numeric>
#include <utility>

namespace rapidmoe {
namespace {

// The hardware's own prefetching is no help with scattered neurons, so those are fetched from further ahead.
constexpr int kScatteredAhead = 4 * kStreamAhead;
constexpr int kMostPartsPerSpan = 8;
constexpr int kFloatsPerLine = kCacheLineBytes / sizeof(float);

inline void prefetch_floats(const float* values, int count) {
  for (int i = 0; i < count; i += kFloatsPerLine) __builtin_prefetch(values + i, 0, 2);
}

// Turns an input's integer products with levels into gate and up. `products` and `scales` alternate between the two.
inline void write_products(const int32_t* products, const float* scales, Rounded input, int count, bool add,
                           float* __restrict gate, float* __restrict up) {
  // A weight is 2 x its level - kTopLevel.
  const auto value = [&](int at) {
    return float(2 * products[at] - kTopLevel * input.sum) * (scales[at] * input.scale);
  };
  for (int i = 0; i < count; ++i) {
    gate[i] = add ? gate[i] + value(2 * i) : value(2 * i);
    up[i] = add ? up[i] + value(2 * i + 1) : value(2 * i + 1);
  }
}

// Moves the inputs of a vector's tail to the columns that the widened tail has for them, and zeroes its other columns.
void widen_inputs(VectorLayout layout, int8_t* inputs) {
  if (layout.octets() == 0) return;
  int8_t tile[tile_weights(4)] = {};
  for (int dim = 0; dim < layout.dims; ++dim)
    for (int code = 0; code < layout.octets() * kOctetCodes; ++code)
      tile[dim * kTileCodes + layout.widened_code(code)] = inputs[layout.tail_element(code, dim)];
  std::copy_n(tile, tile_weights(layout.dims), inputs + layout.tail_start());
}

}  // namespace

// Writes the selected neurons' gate and up of inputs [rows, hidden], by entry.
void ExpertPass::gate_up(const CodedExperts& coded, const Selection& selection, const float* inputs, float* gate,
                         float* up, const Pause& pause) {
  plan(coded, selection, pause);
  round_inputs(inputs);
  project_all({.gate = gate, .up = up, .add = false}, [](const Span&) {});
}

// Adds the residuals' products to the rough `gate` and `up`, writes their `activations`, and applies down to those. All
// three arrays are by entry. `inputs` and `outputs` are [rows, hidden].
void ExpertPass::refine(const CodedExperts& coded, const Selection& selection, Activation activation,
                        const float* inputs, float* gate, float* up, float* activations, float* outputs,
                        const Pause& pause) {
  plan(coded, selection, pause);
  round_inputs(inputs);
  project_all({.gate = gate, .up = up, .add = true}, [&](const Span& span) {
    for (const Piece& piece : pieces_of(span)) {
      const int entry = piece.first_entry;
      kernels_.activate(gate + entry, up + entry, activation, piece.entries, activations + entry);
    }
    round_coefficients(span, activations);
  });
  sum_down(outputs);
}

// Cuts the records into pieces and groups those into spans, in order of expert and neuron.
void ExpertPass::plan(const CodedExperts& coded, const Selection& selection, const Pause& pause) {
  coded_ = &coded;
  selection_ = selection;
  // Rows are padded, because with a stride that is a power of two they would collide in the cache.
  row_stride_ = coded.layout().columns() + 64;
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
  coefficients_.reserve(pieces_.size() * kSpan);
}

// Appends the spans of one expert in which any of its records has a neuron.
void ExpertPass::plan_expert(int expert, Range sorted_records) {
  const int width = coded_->width;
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
      pieces_.push_back(
          {.row = record.row, .first_entry = first_entry, .entries = entries, .weight = record.weight, .rounded = {}});
      planned_entries_[index] += entries;
      span.entries += entries;
      ++span.pieces;
    }
    if (span.pieces > 0) spans_.push_back(span);
  }
}

// Rounds the inputs to int8. One scale per row is enough, because rotation has spread any outlier over its whole block.
void ExpertPass::round_inputs(const float* inputs) {
  const int64_t hidden = coded_->hidden;
  int8_t* rounded = inputs_.reserve(selection_.rows * row_stride_);
  input_scales_.resize(selection_.rows);
  pool_.run_ranges(selection_.rows, kFewRows, [&](int64_t first, int64_t end, int) {
    for (int64_t row = first; row < end; ++row) {
      input_scales_[row] = kernels_.round_to_int8(inputs + row * hidden, hidden, rounded + row * row_stride_);
      widen_inputs(coded_->layout(), rounded + row * row_stride_);
    }
  });
}

// Computes gate and up of every span. Whichever thread finishes a span's last part calls on_span(span).
template <class OnSpan>
void ExpertPass::project_all(GateUpTarget target, const OnSpan& on_span) {
  between_pauses([&](Range spans) {
    const int parts = tasks_per_span(spans, kMostPartsPerSpan);
    pool_.run(spans.size() * parts, [&](int task, int thread) {
      const int index = spans.first + task / parts;
      project(index, task % parts, parts, thread, target);
      if (parts == 1 || ++std::atomic_ref(spans_[index].finished_parts) == parts) on_span(spans_[index]);
    });
  });
}

// Computes gate and up for one of `parts` parts of a span's selected neurons.
void ExpertPass::project(int span_index, int part, int parts, int thread, GateUpTarget target) {
  const Span& span = spans_[span_index];
  const auto pieces = pieces_of(span);
  const int hidden = coded_->hidden;
  const int uses_stride = span.pieces | 1;  // It is odd, or the neurons' lists would collide in the cache.
  const size_t bytes_per_piece = sizeof(int8_t*) + kSpan * (2 * sizeof(int32_t) + sizeof(Use));
  const int64_t scratch_bytes = project_scratch(coded_->layout().columns());
  ScratchArena arena(pool_, thread, scratch_bytes + uses_stride * bytes_per_piece);
  auto* scratch = arena.take<uint8_t>(scratch_bytes);
  auto* inputs = arena.take<const int8_t*>(pieces.size());
  auto* products = arena.take<int32_t>(pieces.size() * kSpan * 2);
  auto* uses = arena.take<Use>(uses_stride * kSpan);

  // `offsets` lists the neurons that any piece selects.
  const bool same_neurons = span.pieces == 1 || span.entries == span.neurons * span.pieces;
  int offsets[kSpan];
  int use_counts[kSpan];
  int count = 0;
  if (same_neurons) {
    for (; count < pieces[0].entries; ++count) offsets[count] = offset_in(span, pieces[0], count);
  } else {
    count = list_uses(span, target, uses_stride, uses, use_counts, offsets);
  }
  const Range mine = part_of(count, part, parts);

  const uint8_t* vectors[2 * kSpan];
  const int lookahead = list_gate_up(span_index, offsets, count, vectors);
  const float* scales = coded_->gate_up_scales + 2 * span.start;
  prefetch_floats(scales, 2 * span.neurons);
  prefetch_floats(coded_->down_scales + span.start, span.neurons);

  const auto input_of = [&](int row) { return inputs_.data() + row * row_stride_; };
  const auto multiply = [&](Range listed, int input_count) {
    const VectorList neurons{.at = vectors + listed.first,
                             .count = listed.size(),
                             .ahead = vectors + listed.first + lookahead,
                             .ahead_count = listed.size()};
    kernels_.codes(coded_->book).project(coded_->book, neurons, hidden, inputs, input_count, products, scratch);
  };

  if (same_neurons) {  // One product of all the neurons with all the rows does it.
    for (int index = 0; index < span.pieces; ++index) inputs[index] = input_of(pieces[index].row);
    multiply(mine, span.pieces);
    float my_scales[2 * kSpan];
    for (int i = 0; i < mine.size(); ++i) std::copy_n(scales + 2 * offsets[mine.first + i], 2, my_scales + 2 * i);
    for (int index = 0; index < span.pieces; ++index) {
      if (index + 2 < span.pieces) {
        const Piece& later = pieces[index + 2];
        prefetch_floats(target.gate + later.first_entry, later.entries);
        prefetch_floats(target.up + later.first_entry, later.entries);
      }
      const Piece& piece = pieces[index];
      const int entry = piece.first_entry + mine.first;
      write_products(products + 2 * index * mine.size(), my_scales, input_scales_[piece.row], mine.size(), target.add,
                     target.gate + entry, target.up + entry);
    }
    return;
  }

  // Otherwise each neuron is multiplied by the rows that selected it.
  for (int i = mine.first; i < mine.end; ++i) {
    const int offset = offsets[i];
    const std::span<const Use> neuron_uses(uses + offset * uses_stride, use_counts[offset]);
    std::ranges::transform(neuron_uses, inputs, input_of, &Use::row);
    multiply({i, i + 1}, neuron_uses.size());
    const int32_t* product = products;
    for (const auto [row, entry] : neuron_uses) {
      write_products(product, scales + 2 * offset, input_scales_[row], 1, target.add, target.gate + entry,
                     target.up + entry);
      product += 2;
    }
  }
}

// Turns the pieces' lists of neurons into each neuron's list of uses, so that a neuron is unpacked only once for all
// the rows that selected it. Writes the neurons that have any use to `offsets`, and returns their number.
int ExpertPass::list_uses(const Span& span, GateUpTarget target, int uses_stride, Use* __restrict uses,
                          int* __restrict use_counts, int* __restrict offsets) {
  const auto pieces = pieces_of(span);
  std::fill_n(use_counts, kSpan, 0);
  for (int index = 0; index < span.pieces; ++index) {
    if (index + 4 < span.pieces) __builtin_prefetch(selection_.neurons + pieces[index + 4].first_entry);
    const Piece& piece = pieces[index];
    prefetch_floats(target.gate + piece.first_entry, piece.entries);
    prefetch_floats(target.up + piece.first_entry, piece.entries);
    for (int i = 0; i < piece.entries; ++i) {
      const int offset = offset_in(span, piece, i);
      uses[offset * uses_stride + use_counts[offset]++] = {.row = piece.row, .entry = piece.first_entry + i};
    }
  }
  int count = 0;
  for (int offset = 0; offset < span.neurons; ++offset) {
    offsets[count] = offset;  // Storing every offset and counting only some avoids an unpredictable branch.
    count += use_counts[offset] > 0;
  }
  return count;
}

// Lists the addresses of `count` neurons of a span. Then appends some for prefetching, from the following spans, which
// this thread will most likely take too. Returns the number appended.
int ExpertPass::list_gate_up(int span_index, const int* offsets, int count, const uint8_t** __restrict vectors) const {
  const int64_t stride = 2 * coded_->vector_bytes();
  const int lookahead = std::min(divide_up(selection_.neurons ? kScatteredAhead : kStreamAhead, stride), kSpan);
  const int wanted = count + lookahead;
  const uint8_t* first = coded_->gate_up + spans_[span_index].start * stride;
  int listed = 0;
  for (; listed < count; ++listed) vectors[listed] = first + offsets[listed] * stride;
  for (auto next = spans_.begin() + span_index + 1; next < spans_.end() && listed < wanted; ++next) {
    const Piece& piece = pieces_[next->first_piece];
    for (int i = 0; i < piece.entries && listed < wanted; ++i)
      vectors[listed++] = coded_->gate_up + (next->start + offset_in(*next, piece, i)) * stride;
  }
  std::fill(vectors + listed, vectors + wanted, vectors[0]);
  return lookahead;
}

}  // namespace rapidmoe
