// Computes the down projection of coded experts, as a weighted sum of the selected neurons' down vectors.
#include <utility>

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
  plan(coded, selection, pause);
  pool_.run(spans_.size(), [&](int span, int) { round_coefficients(spans_[span], activations); });
  sum_down(outputs);
}

// Tells whether it is cheaper to unpack the whole span once for all its pieces, and to multiply by zero where a piece
// lacks a neuron, than to unpack each piece's own neurons.
bool ExpertPass::shares_vectors(const Span& span) const {
  return span.neurons * (kUnpackingCost + span.pieces) < span.entries * (kUnpackingCost + 1);
}

// Rounds each piece's coefficients to int8, in the order in which `add_span` will list the vectors. A neuron's
// coefficient is its activation times the scale of its down vector and its routing weight.
void ExpertPass::round_coefficients(const Span& span, const float* activations) {
  const bool shared = shares_vectors(span);
  const float* scales = coded_->down_scales + span.start;
  for (Piece& piece : pieces_of(span)) {
    const float* values = activations + piece.first_entry;
    alignas(kCacheLineBytes) float exact[kSpan] = {};
    if (piece.entries == span.neurons) {
      for (int i = 0; i < piece.entries; ++i) exact[i] = values[i] * scales[i] * piece.weight;
    } else {
      for (int i = 0; i < piece.entries; ++i) {
        const int offset = offset_in(span, piece, i);
        exact[shared ? offset : i] = values[i] * scales[offset] * piece.weight;
      }
    }
    piece.rounded = kernels_.round_to_int8(exact, kSpan, coefficients_of(piece));
  }
}

// Lists the addresses of the down vectors of `only` one piece, or if that is null, of the whole span. Returns how many.
int ExpertPass::list_down(const Span& span, const Piece* only, const uint8_t** __restrict vectors) const {
  const int64_t stride = coded_->vector_bytes();
  const uint8_t* first = coded_->down + span.start * stride;
  if (!only || only->entries == span.neurons) {
    for (int i = 0; i < span.neurons; ++i) vectors[i] = first + i * stride;
    return span.neurons;
  }
  for (int i = 0; i < only->entries; ++i) vectors[i] = first + offset_in(span, *only, i) * stride;
  return only->entries;
}

// Adds one span to some tiles and rows of `sums`. Meanwhile it prefetches the next, if that is before `prefetch_end`.
void ExpertPass::add_span(int span_index, int prefetch_end, int thread, Range tiles, Range rows, int32_t* sums) {
  const Span& span = spans_[span_index];
  ScratchArena arena(pool_, thread, kCombineScratch + span.pieces * sizeof(Term));
  auto* scratch = arena.take<uint8_t>(kCombineScratch);
  auto* terms = arena.take<Term>(span.pieces);

  const uint8_t* vectors[kSpan];
  const uint8_t* ahead[kSpan];
  const Span& next = spans_[std::min(span_index + 1, prefetch_end - 1)];
  int unfetched = list_down(next, next.pieces == 1 ? &pieces_[next.first_piece] : nullptr, ahead);

  const auto combine = [&](const Piece* only, int term_count) {
    const int count = list_down(span, only, vectors);
    const int padded = divide_up(count, 4) * 4;  // The kernel takes four vectors at a time.
    const int ahead_count = std::max(padded, unfetched);
    std::fill(vectors + count, vectors + padded, vectors[0]);
    std::fill(ahead + unfetched, ahead + ahead_count, vectors[0]);
    unfetched = 0;  // Only the first call prefetches the next span.
    const VectorList list{.at = vectors, .count = padded, .ahead = ahead, .ahead_count = ahead_count};
    kernels_.codes(coded_->book)
        .combine(coded_->book, list, coded_->hidden, tiles.first, tiles.end, terms, term_count, scratch);
  };

  const bool shared = shares_vectors(span);
  int shared_terms = 0;
  for (const Piece& piece : pieces_of(span)) {
    if (piece.row < rows.first || piece.row >= rows.end) continue;
    const double unit = units_[piece.row];
    const Term term{.coefficients = coefficients_of(piece),
                    .coefficient_sum = piece.rounded.sum,
                    .scale = unit > 0 ? float(piece.rounded.scale / unit) : 0,
                    .out = sums + piece.row * row_stride_};
    if (shared) {
      terms[shared_terms++] = term;
    } else {
      terms[0] = term;
      combine(&piece, 1);
    }
  }
  if (shared_terms > 0) combine(nullptr, shared_terms);
}

// Writes the down projection from the rounded coefficients. It adds up the pieces in fixed point, where order does not
// matter. A row's unit is 2^-30 of the largest sum that its coefficients could give, so no sum overflows an int32.
void ExpertPass::sum_down(float* outputs) {
  units_.assign(selection_.rows, 0);
  for (const Piece& piece : pieces_)
    units_[piece.row] += double(piece.rounded.scale) * (piece.rounded.magnitude * kTopLevel) * 0x1p-30;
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
  const int hidden = coded_->hidden;
  const int copies = pool_.threads();
  const int64_t copy_stride = rows * row_stride_;
  int32_t* sums = sums_.reserve(copies * copy_stride);
  between_pauses([&](Range spans) {
    const int strips = tasks_per_span(spans, divide_up(hidden, kStripColumns));
    pool_.run(strips * spans.size(), [&](int task, int thread) {
      const Range tiles = part_of(coded_->tiles(), task / spans.size(), strips);
      add_span(spans.first + task % spans.size(), spans.end, thread, tiles, {0, rows}, sums + thread * copy_stride);
    });
  });

  const int chunks_per_row = coded_->layout().columns() / kTileCodes;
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
  const int hidden = coded_->hidden;
  const int threads = pool_.threads();
  const int tile_columns = tile_weights(coded_->book.dims);
  const int column_parts = std::min(coded_->tiles(), divide_up(hidden, kStripColumns * threads) * threads);
  const int row_parts = divide_up(threads, column_parts);
  int32_t* sums = sums_.reserve(selection_.rows * row_stride_);
  between_pauses([&](Range spans) {
    pool_.run(column_parts * row_parts, [&](int task, int thread) {
      const Range tiles = part_of(coded_->tiles(), task % column_parts, column_parts);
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
  const VectorLayout layout = coded_->layout();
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
