// Computes the down projection of coded experts, as a weighted sum of the selected neurons' down vectors.
#include <array>
#include <numeric>

#include "experts.hpp"

namespace rapidmoe {
namespace {

// The sums of this many columns, for the rows of one expert, stay in L2 from one span to the next.
constexpr int kStripColumns = 1024;
// Unpacking a vector costs about as much as this many multiplications by it.
constexpr int kUnpackingCost = 4;

}  // namespace

// Writes each row's sum of routing weight x activation x down vector to outputs [rows, hidden].
void ExpertPass::down(const CodedExperts& coded, const Selection& selection, const float* activations, float* outputs,
                      const Pause& pause) {
  plan(std::array{&coded}, selection, pause);
  pool_.run(spans_.size(), [&](int span_index, int) { round_coefficients(span_index, activations); });
  sum_down(outputs);
}

// Finds the down vectors that each piece of a span reads in each stage, and rounds their coefficients to int8.
void ExpertPass::round_coefficients(int span_index, const float* activations) {
  const Span& span = spans_[span_index];
  for (int stage = 0; stage < stage_count(); ++stage) {
    list_down(span_index, stage);
    const Offsets& all = span_down(span_index, stage).offsets;
    uint8_t positions[kSpan] = {};
    for (int i = 0; i < all.count; ++i) positions[all.at[i]] = i;
    for (int piece = span.first_piece; piece < span.first_piece + span.pieces; ++piece)
      round_piece(span_index, piece, stage, positions, activations);
  }
}

// Lists the down vectors of a stage that each piece of a span reads, and those that any of them reads. Its loops store
// every offset and count only some, which avoids unpredictable branches.
void ExpertPass::list_down(int span_index, int stage) {
  const Span& span = spans_[span_index];
  uint8_t is_read[kSpan] = {};
  int total = 0;
  for (int index = span.first_piece; index < span.first_piece + span.pieces; ++index) {
    const Piece piece = pieces_[index];
    Offsets& own = piece_down(index, stage).offsets;
    int count = 0;
    if (selection_.depths) {
      for (int i = 0; i < piece.entries; ++i) {
        own.at[count] = offset_in(span, piece, i);
        count += reads(piece.first_entry + i, kDown, stage);
      }
      for (int i = 0; i < count; ++i) is_read[own.at[i]] = true;
    } else {
      count = span.neurons;
      std::iota(own.at, own.at + kSpan, uint8_t(0));
      std::fill_n(is_read, kSpan, true);
    }
    own.count = count;
    total += count;
  }

  SpanDown& all = span_down(span_index, stage);
  int count = 0;
  for (int offset = 0; offset < span.neurons; ++offset) {
    all.offsets.at[count] = offset;
    count += is_read[offset];
  }
  all.offsets.count = count;
  all.shared = count * (kUnpackingCost + span.pieces) < total * (kUnpackingCost + 1);
}

// Rounds a piece's coefficients for one stage, in the order in which `add_stage` will list the vectors. A coefficient
// is an activation times the scale of its down vector and the routing weight. `positions` gives each offset's place
// among the span's.
void ExpertPass::round_piece(int span_index, int piece_index, int stage, const uint8_t* positions,
                             const float* activations) {
  const Span& span = spans_[span_index];
  const Piece piece = pieces_[piece_index];
  PieceDown& down = piece_down(piece_index, stage);
  const float* scales = stages_[stage]->down_scales + span.start;
  const float* values = activations + piece.first_entry;
  alignas(kCacheLineBytes) float exact[kSpan] = {};
  if (down.offsets.count == span.neurons) {
    for (int i = 0; i < piece.entries; ++i) exact[i] = values[i] * scales[i] * piece.weight;
  } else {
    float by_offset[kSpan];
    for (int i = 0; i < piece.entries; ++i) by_offset[offset_in(span, piece, i)] = values[i];
    const bool shared = span_down(span_index, stage).shared;
    for (int i = 0; i < down.offsets.count; ++i) {
      const int offset = down.offsets.at[i];
      exact[shared ? positions[offset] : i] = by_offset[offset] * scales[offset] * piece.weight;
    }
  }
  down.rounded = kernels_.round_to_int8(exact, kSpan, down.coefficients);
}

// Writes the addresses of a stage's down vectors at these offsets of a span, and returns their number.
int ExpertPass::find_down(const Span& span, int stage, const Offsets& offsets,
                          const uint8_t** __restrict vectors) const {
  const int64_t stride = stages_[stage]->vector_bytes();
  const uint8_t* first = stages_[stage]->down + span.start * stride;
  for (int i = 0; i < offsets.count; ++i) vectors[i] = first + offsets.at[i] * stride;
  return offsets.count;
}

// Adds one span to some tiles and rows of `sums`. Meanwhile it prefetches the next, if that is before `prefetch_end`.
void ExpertPass::add_span(int span_index, int prefetch_end, int thread, Range tiles, Range rows, int32_t* sums) {
  const int next_index = std::min(span_index + 1, prefetch_end - 1);
  for (int stage = 0; stage < stage_count(); ++stage)
    add_stage(span_index, next_index, stage, thread, tiles, rows, sums);
}

// Does that for one stage.
void ExpertPass::add_stage(int span_index, int next_index, int stage, int thread, Range tiles, Range rows,
                           int32_t* sums) {
  const CodedExperts& coded = *stages_[stage];
  const Span& span = spans_[span_index];
  ScratchArena arena(pool_, thread, kCombineScratch + span.pieces * sizeof(Term));
  auto* scratch = arena.take<uint8_t>(kCombineScratch);
  auto* terms = arena.take<Term>(span.pieces);

  const uint8_t* vectors[kSpan];
  const uint8_t* ahead[kSpan];
  int unfetched = find_down(spans_[next_index], stage, span_down(next_index, stage).offsets, ahead);

  const auto combine = [&](const Offsets& offsets, int term_count) {
    const int count = find_down(span, stage, offsets, vectors);
    const int padded = divide_up(count, 4) * 4;  // The kernel takes four vectors at a time.
    const int ahead_count = std::max(padded, unfetched);
    std::fill(vectors + count, vectors + padded, vectors[0]);
    std::fill(ahead + unfetched, ahead + ahead_count, vectors[0]);
    unfetched = 0;  // Only the first call prefetches the next span.
    const VectorList list{.at = vectors, .count = padded, .ahead = ahead, .ahead_count = ahead_count};
    kernels_.codes(coded.book)
        .combine(coded.book, list, coded.hidden, tiles.first, tiles.end, terms, term_count, scratch);
  };

  const SpanDown& all = span_down(span_index, stage);
  int shared_terms = 0;
  for (int index = span.first_piece; index < span.first_piece + span.pieces; ++index) {
    const int row = pieces_[index].row;
    const PieceDown& down = piece_down(index, stage);
    if (row < rows.first || row >= rows.end || down.offsets.count == 0) continue;
    const double unit = units_[row];
    const Term term{.coefficients = down.coefficients,
                    .coefficient_sum = down.rounded.sum,
                    .scale = unit > 0 ? float(down.rounded.scale / unit) : 0,
                    .out = sums + row * row_stride_};
    if (all.shared) {
      terms[shared_terms++] = term;
    } else {
      terms[0] = term;
      combine(down.offsets, 1);
    }
  }
  if (shared_terms > 0) combine(all.offsets, shared_terms);
}

// Writes the down projection from the rounded coefficients. It adds up the pieces in fixed point, where order does not
// matter. A row's unit is 2^-30 of the largest sum that its coefficients could give, so no sum overflows an int32.
void ExpertPass::sum_down(float* outputs) {
  units_.assign(selection_.rows, 0);
  for (int piece = 0; piece < std::ssize(pieces_); ++piece) {
    for (int stage = 0; stage < stage_count(); ++stage) {
      const Rounded rounded = piece_down(piece, stage).rounded;
      units_[pieces_[piece].row] += double(rounded.scale) * (rounded.magnitude * kTopLevel) * 0x1p-30;
    }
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
