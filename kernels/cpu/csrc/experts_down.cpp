// Computes the down projection of coded experts, as a weighted sum of the selected neurons' down vectors.
#include <array>
#include <numeric>

#include "experts.hpp"

namespace rapidmoe {
namespace {

// The sums of this many columns, for the rows of one expert, stay in L2 from one span to the next.
constexpr int kStripColumns = 1024;
// Coefficients are padded with zeros to a multiple of this, so that rounding them takes only whole registers.
constexpr int kRoundedAtOnce = 32;
constexpr int kPiecesAhead = 3;
// These count the vector instructions that a register of levels takes, roughly.
constexpr int kDecodingCost = 5;
constexpr int kPickingCost = 2;
constexpr int kMultiplyingCost = 2;

}  // namespace

// Writes each row's sum of routing weight x activation x down vector to outputs [rows, hidden].
void ExpertPass::down(const CodedExperts& coded, const Selection& selection, const float* activations, float* outputs,
                      const Pause& pause) {
  plan(std::array{&coded}, selection, pause);
  pool_.run(spans_.size(), [&](int span_index, int) {
    prefetch_floats(coded.down_scales + spans_[std::min<size_t>(span_index + 2, spans_.size() - 1)].start, kSpan);
    round_coefficients(span_index, activations);
  });
  sum_down(outputs);
}

// Finds the down vectors that each piece of a span reads, and rounds their coefficients to int8.
void ExpertPass::round_coefficients(int span_index, const float* activations) {
  const Span& span = spans_[span_index];
  const int end = span.first_piece + span.pieces;
  for (int piece = span.first_piece; piece < end; ++piece) {
    const int later = std::min(piece + kPiecesAhead, end - 1);
    prefetch_floats(activations + pieces_[later].first_entry, pieces_[later].entries);
    __builtin_prefetch(piece_down(later).coefficients, /*write=*/1);
    __builtin_prefetch(piece_down(later).coefficients + kCacheLineBytes, /*write=*/1);
    __builtin_prefetch(&piece_down(later).rounded, /*write=*/1);
    round_piece(span, piece, activations);
  }
  share_down(span_index);
}

// Does that for one piece. A coefficient is an activation times the scale of its down vector and the routing weight.
void ExpertPass::round_piece(const Span& span, int piece_index, const float* activations) {
  const Piece piece = pieces_[piece_index];
  PieceDown& down = piece_down(piece_index);
  const DownPiece entries{.activations = activations + piece.first_entry,
                          .neurons = selection_.neurons ? selection_.neurons + piece.first_entry : nullptr,
                          .depths = selection_.depths ? selection_.depths + piece.first_entry : nullptr,
                          .entries = piece.entries,
                          .first_neuron = selection_.first_neuron + span.first_neuron,
                          .weight = piece.weight};
  alignas(kCacheLineBytes) float exact[kMostStages * kSpan + kRoundedAtOnce];
  int count = 0;
  for (int stage = 0; stage < stage_count(); ++stage) {
    const float* scales = stages_[stage]->down_scales + span.start;
    count += kernels_.list_down(entries, stage, scales, down.slots.at + count, exact + count);
    std::fill_n(exact + count, kRoundedAtOnce, 0);
    count = down.slots.end_stage(stage, count);
  }
  down.rounded = kernels_.round_to_int8(exact, divide_up(count, kRoundedAtOnce) * kRoundedAtOnce, down.coefficients);
}

// Lists the down vectors that any piece of a span reads, and chooses the cheapest way to share them.
void ExpertPass::share_down(int span_index) {
  const Span& span = spans_[span_index];
  SpanDown& all = span_down(span_index);
  if (span.pieces == 1 || !selection_.depths) {  // Every piece has the same vectors.
    all = {.slots = piece_down(span.first_piece).slots, .sharing = Sharing::dense};
    return;
  }

  uint8_t is_read[kMostStages * kSpan] = {};
  int total = 0;
  for (int piece = span.first_piece; piece < span.first_piece + span.pieces; ++piece) {
    const Slots& own = piece_down(piece).slots;
    for (const uint8_t slot : std::span(own.at, own.count())) is_read[slot] = true;
    total += own.count();
  }
  int count = 0;
  for (int stage = 0; stage < stage_count(); ++stage) {
    for (int slot = stage * kSpan; slot < stage * kSpan + span.neurons; ++slot) {
      all.slots.at[count] = slot;
      count += is_read[slot];
    }
    count = all.slots.end_stage(stage, count);
  }

  const int unshared_cost = total * (kDecodingCost + kMultiplyingCost);
  const int picked_cost = count * kDecodingCost + total * (kPickingCost + kMultiplyingCost);
  const int dense_cost = count * (kDecodingCost + span.pieces * kMultiplyingCost);
  if (dense_cost < std::min(unshared_cost, picked_cost)) {
    all.sharing = Sharing::dense;
    spread_coefficients(span, all.slots);
  } else {
    all.sharing = picked_cost < unshared_cost ? Sharing::picked : Sharing::none;
  }
}

// Moves each piece's coefficients to the places that their vectors have among `all` of the span's.
void ExpertPass::spread_coefficients(const Span& span, const Slots& all) {
  uint8_t places[kMostStages * kSpan];
  for (int i = 0; i < all.count(); ++i) places[all.at[i]] = i;
  for (int piece = span.first_piece; piece < span.first_piece + span.pieces; ++piece) {
    PieceDown& down = piece_down(piece);
    int8_t spread[kMostStages * kSpan] = {};
    // Padding repeats a slot with a zero, which must not replace its coefficient.
    for (int i = 0; i < down.slots.count(); ++i) spread[places[down.slots.at[i]]] += down.coefficients[i];
    std::copy_n(spread, all.count(), down.coefficients);
  }
}

// Writes the addresses of the down vectors that a span has in these slots of one stage, and returns their number.
int ExpertPass::find_down(const Span& span, const Slots& slots, int stage, const uint8_t** __restrict vectors) const {
  const uint32_t stride = stages_[stage]->vector_bytes();
  const uint8_t* first = stages_[stage]->down + span.start * stride;
  const Range listed = slots.of_stage(stage);
  const uint8_t* __restrict at = slots.at + listed.first;
  for (int i = 0; i < listed.size(); ++i) vectors[i] = first + uint32_t(at[i] % kSpan * stride);
  return listed.size();
}

// Adds one span to some tiles and rows of `sums`. Meanwhile it prefetches the next, if that is before `prefetch_end`.
void ExpertPass::add_span(int span_index, int prefetch_end, int thread, Range tiles, Range rows, int32_t* sums) {
  const Span& span = spans_[span_index];
  ScratchArena arena(pool_, thread, kCombineScratch + span.pieces * sizeof(Term));
  auto* scratch = arena.take<uint8_t>(kCombineScratch);
  auto* terms = arena.take<Term>(span.pieces);

  const uint8_t* vectors[kMostStages][kSpan];
  const uint8_t* ahead[kMostStages][kSpan];
  int unfetched[kMostStages];
  const int next_index = std::min(span_index + 1, prefetch_end - 1);
  for (int stage = 0; stage < stage_count(); ++stage)
    unfetched[stage] = find_down(spans_[next_index], span_down(next_index).slots, stage, ahead[stage]);

  const auto list = [&](const Slots& slots) {
    DownVectors down{.stages = {}, .hidden = layout_.hidden};
    down.stages[kMostStages - 1].book = &stages_.back()->book;  // Even an empty list has one.
    for (int stage = 0; stage < stage_count(); ++stage) {
      const int count = find_down(span, slots, stage, vectors[stage]);
      const int ahead_count = std::max(count, unfetched[stage]);
      for (int i = unfetched[stage]; i < ahead_count; ++i) ahead[stage][i] = vectors[stage][0];
      unfetched[stage] = 0;  // Only the first list prefetches the next span.
      down.stages[stage] = {
          .book = &stages_[stage]->book,
          .vectors = {.at = vectors[stage], .count = count, .ahead = ahead[stage], .ahead_count = ahead_count},
          .slots = slots.at + slots.of_stage(stage).first};
    }
    return down;
  };

  const CodeKernels& kernels = kernels_.codes(stages_.front()->book);
  const SpanDown& all = span_down(span_index);
  int term_count = 0;
  for (int index = span.first_piece; index < span.first_piece + span.pieces; ++index) {
    const int row = pieces_[index].row;
    const PieceDown& down = piece_down(index);
    if (row < rows.first || row >= rows.end || down.slots.count() == 0) continue;
    const double unit = units_[row];
    const Term term{.coefficients = down.coefficients,
                    .coefficient_sum = down.rounded.sum,
                    .scale = unit > 0 ? float(down.rounded.scale / unit) : 0,
                    .out = sums + row * row_stride_,
                    .picks = down.slots.at,
                    .pick_count = down.slots.count()};
    if (all.sharing == Sharing::none) {
      kernels.combine(list(down.slots), tiles.first, tiles.end, &term, 1, scratch);
    } else {
      terms[term_count++] = term;
    }
  }
  const auto combine_shared = all.sharing == Sharing::dense ? kernels.combine : kernels.combine_picks;
  if (term_count > 0) combine_shared(list(all.slots), tiles.first, tiles.end, terms, term_count, scratch);
}

// Writes the down projection from the rounded coefficients. It adds up the pieces in fixed point, where order does not
// matter. A row's unit is 2^-30 of the largest sum that its coefficients could give, so no sum overflows an int32.
void ExpertPass::sum_down(float* outputs) {
  units_.assign(selection_.rows, 0);
  for (int piece = 0; piece < std::ssize(pieces_); ++piece) {
    const Rounded rounded = piece_down(piece).rounded;
    units_[pieces_[piece].row] += double(rounded.scale) * (rounded.magnitude * kTopLevel) * 0x1p-30;
  }
  if (selection_.rows <= kFewRows) {
    sum_by_neurons(outputs);
  } else {
    sum_by_columns(outputs);
  }
}

// Computes down for a few rows. The threads divide the neurons, and each adds to a private copy of the sums. All the
// threads then add those copies up.
void ExpertPass::sum_by_neurons(float* outputs) {
  const int rows = selection_.rows;
  const int hidden = layout_.hidden;
  const int copies = pool_.threads();
  const int64_t copy_stride = rows * row_stride_;
  int32_t* sums = sums_.reserve(copies * copy_stride);
  between_pauses([&](Range spans) {
    const int strips = tasks_per_span(spans, divide_up(hidden, kStripColumns));
    pool_.run(strips * spans.size(), [&](int task, int thread) {
      const Range tiles = part_of(layout_.tiles(), task / spans.size(), strips);
      add_span(spans.first + task % spans.size(), spans.end, thread, tiles, {0, rows}, sums + thread * copy_stride);
    });
  });

  const int chunks_per_row = layout_.columns() / kTileCodes;
  const int chunks_per_task = std::max(1, 64 / copies);
  pool_.run_ranges(rows * chunks_per_row, chunks_per_task, [&](int first, int end, int) {
    for (int chunk = first; chunk < end; ++chunk) {
      const int column = chunk % chunks_per_row * kTileCodes;
      collect(chunk / chunks_per_row, {column, column + kTileCodes}, copies, copy_stride, outputs);
    }
  });
}

// Computes down for many rows. Each task has some columns to itself, and takes every span through them. The rows are
// divided too only if there are more threads than tiles.
void ExpertPass::sum_by_columns(float* outputs) {
  const int hidden = layout_.hidden;
  const int threads = pool_.threads();
  const int tile_columns = layout_.code.tile_weights();
  const int column_parts = std::min(layout_.tiles(), divide_up(hidden, kStripColumns * threads) * threads);
  const int row_parts = divide_up(threads, column_parts);
  int32_t* sums = sums_.reserve(selection_.rows * row_stride_);
  between_pauses([&](Range spans) {
    pool_.run(column_parts * row_parts, [&](int task, int thread) {
      const Range tiles = part_of(layout_.tiles(), task % column_parts, column_parts);
      const Range rows = part_of(selection_.rows, task / column_parts, row_parts);
      for (int span = spans.first; span < spans.end; ++span) add_span(span, spans.end, thread, tiles, rows, sums);
      if (spans.end < std::ssize(spans_)) return;  // More spans come after the pause.

      const Range columns{tiles.first * tile_columns, tiles.end * tile_columns};
      for (int row = rows.first; row < rows.end; ++row) collect(row, columns, /*copies=*/1, row_stride_, outputs);
    });
  });
}

// Adds up the copies of some of a row's sums, zeroes them, and writes the totals to outputs [rows, hidden]. The columns
// are whole runs of kTileCodes.
void ExpertPass::collect(int row, Range columns, int copies, int64_t copy_stride, float* outputs) {
  const VectorLayout layout = layout_;
  const float unit = float(units_[row]);
  int32_t* sums = sums_.data() + row * row_stride_;
  float* out = outputs + int64_t(row) * layout.hidden;
  const int tail_start = layout.tail_start();
  const int tail_first = std::clamp(tail_start, columns.first, columns.end);
  if (columns.first < tail_first)
    kernels_.collect_sums(sums + columns.first, copies, copy_stride, tail_first - columns.first, unit,
                          out + columns.first);

  // Each run of the widened tail has the same weight of every code.
  for (int column = tail_first; column < columns.end; column += kTileCodes) {
    float run[kTileCodes];
    kernels_.collect_sums(sums + column, copies, copy_stride, kTileCodes, unit, run);
    const int dim = (column - tail_start) / kTileCodes;
    for (int code = 0; code < layout.octets() * kOctetCodes; ++code)
      out[layout.tail_element(code, dim)] = run[layout.widened_code(code)];
  }
}

}  // namespace rapidmoe
