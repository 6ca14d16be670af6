// Computes gate and up of coded experts, as dot products of their vectors with the rows that chose them.
#include "experts.hpp"

namespace rapidmoe {
namespace {

// The hardware's own prefetching is no help with scattered vectors, so those are fetched from further ahead.
constexpr int kScatteredAhead = 4 * kStreamAhead;
constexpr int kMostVectorsAhead = 16;
constexpr int kVectorsAtOnce = 4;
constexpr int kMostSpansAhead = 4;
constexpr int kMostPartsPerSpan = 8;
// `project_uses` takes at most this many rows, so that a strip of their inputs stays in L1.
constexpr int kRowsAtOnce = 32;
// It keeps a sum for each use. This many take 64 KB, which leaves L2 to the codes and the inputs.
constexpr int kUsesAtOnce = 1024;
// A neuron's gate and up lie side by side. So within a span, vector 2 n is neuron n's gate, and the next is its up.
constexpr int kSpanVectors = 2 * kSpan;

// This is the distance between two vectors' lists of uses. It is odd, or the lists would collide in the cache.
constexpr int kUseStride = kRowsAtOnce | 1;

}  // namespace

// Computes gate and up of every span. Whichever thread finishes a span's last part calls `on_span`. A part takes some
// neurons through all the stages, so no two threads add to one entry.
void ExpertPass::project_all(GateUpTarget target, const std::function<void(int span_index)>& on_span) {
  between_pauses([&](Range spans) {
    const int parts = tasks_per_span(spans, kMostPartsPerSpan);
    pool_.run(spans.size() * parts, [&](int task, int thread) {
      const int index = spans.first + task / parts;
      Span& span = spans_[index];
      const Range offsets = part_of(span.neurons, task % parts, parts);
      if (selection_.depths && index + 2 < spans.end) prefetch_entries(pieces_[spans_[index + 2].first_piece], target);
      for (int stage = 0; stage < stage_count(); ++stage) {
        prefetch_floats(stages_[stage]->gate_up_scales + 2 * span.start, 2 * span.neurons);
        prefetch_floats(stages_[stage]->down_scales + span.start, span.neurons);
      }
      for (int stage = 0; stage < stage_count(); ++stage) {
        if (reads_every_gate_and_up(span, stage)) {
          project_whole(index, stage, offsets, thread, target);
        } else if (span.pieces == 1) {
          project_piece(index, stage, offsets, target);
        } else {
          project_shared(index, stage, offsets, thread, target);
        }
      }
      if (parts == 1 || ++std::atomic_ref(span.finished_parts) == parts) on_span(index);
    });
  });
}

// Prefetches what a piece has by entry, which another core may have written.
void ExpertPass::prefetch_entries(const Piece& piece, GateUpTarget target) const {
  for (int i = piece.first_entry; i < piece.first_entry + piece.entries; i += kCacheLineBytes / sizeof(float)) {
    __builtin_prefetch(selection_.neurons + i);
    __builtin_prefetch(selection_.depths + i);
    __builtin_prefetch(target.gate + i, /*write=*/1);
    __builtin_prefetch(target.up + i, /*write=*/1);
  }
}

// Tells whether each piece of a span reads this stage of gate and up in all of the span's neurons.
bool ExpertPass::reads_every_gate_and_up(const Span& span, int stage) const {
  if (!selection_.depths) return true;
  if (span.entries < span.neurons * span.pieces) return false;
  for (const Piece& piece : pieces_of(span))
    for (const uint8_t depths : std::span(selection_.depths + piece.first_entry, piece.entries))
      if (depth_of(depths, kGate) <= stage || depth_of(depths, kUp) <= stage) return false;
  return true;
}

// Computes a stage of the neurons at these `offsets` of a span, as one product of all of them with all its rows.
void ExpertPass::project_whole(int span_index, int stage, Range offsets, int thread, GateUpTarget target) {
  const CodedExperts& coded = *stages_[stage];
  const Span& span = spans_[span_index];
  const auto pieces = pieces_of(span);
  const int64_t scratch_bytes = project_scratch(layout_.columns());
  ScratchArena arena(pool_, thread, scratch_bytes + pieces.size() * (sizeof(int8_t*) + kSpanVectors * sizeof(int32_t)));
  auto* scratch = arena.take<uint8_t>(scratch_bytes);
  auto* inputs = arena.take<const int8_t*>(pieces.size());
  auto* products = arena.take<int32_t>(pieces.size() * kSpanVectors);

  const int count = offsets.size();
  for (int index = 0; index < span.pieces; ++index) inputs[index] = inputs_.data() + pieces[index].row * row_stride_;
  const uint8_t* codes = coded.gate_up + 2 * (span.start + offsets.first) * coded.vector_bytes();
  kernels_.codes(coded.book).project(coded.book, codes, count, coded.hidden, inputs, span.pieces, products, scratch);

  const float* scales = coded.gate_up_scales + 2 * (span.start + offsets.first);
  for (int index = 0; index < span.pieces; ++index) {
    if (index + 2 < span.pieces) {
      const Piece& later = pieces[index + 2];
      prefetch_floats(target.gate + later.first_entry, later.entries);
      prefetch_floats(target.up + later.first_entry, later.entries);
    }
    const Piece& piece = pieces[index];
    const int entry = piece.first_entry + offsets.first;
    kernels_.write_products(products + 2 * index * count, scales, input_scales_[piece.row], count, target.add,
                            target.gate + entry, target.up + entry);
  }
}

// Adds a stage of the neurons at these `offsets` of a span that only one row reads, as is usual in decode.
void ExpertPass::project_piece(int span_index, int stage, Range offsets, GateUpTarget target) {
  const CodedExperts& coded = *stages_[stage];
  const Span span = spans_[span_index];
  const Piece piece = pieces_[span.first_piece];
  const int64_t vector_bytes = coded.vector_bytes();
  const uint8_t* codes = coded.gate_up + 2 * span.start * vector_bytes;
  const float* scales = coded.gate_up_scales + 2 * span.start;
  float* const gate_and_up[] = {target.gate + piece.first_entry, target.up + piece.first_entry};

  const uint8_t* vectors[kSpanVectors + kMostVectorsAhead + kVectorsAtOnce];
  int numbers[kSpanVectors];  // These count the vectors within the span.
  float* outputs[kSpanVectors];
  int count = 0;
  for (const unsigned reader : readers_of(piece, stage, Projection::gate_up)) {
    const int offset = offset_in(span, piece, reader / 2);
    if (offset < offsets.first || offset >= offsets.end) continue;
    numbers[count] = 2 * offset + reader % 2;
    vectors[count] = codes + numbers[count] * vector_bytes;
    outputs[count] = gate_and_up[reader % 2] + reader / 2;
    ++count;
  }
  if (count == 0) return;
  const int lookahead = std::min(divide_up(kScatteredAhead, vector_bytes), kMostVectorsAhead);
  list_ahead(span_index, stage, offsets.end, std::span(vectors + count, lookahead + kVectorsAtOnce - 1));

  int32_t products[kSpanVectors];
  const VectorList list{.at = vectors, .count = count, .ahead = vectors + lookahead, .ahead_count = count};
  const int8_t* input = inputs_.data() + piece.row * row_stride_;
  kernels_.codes(coded.book).project_row(coded.book, list, coded.hidden, input, products);

  const Rounded rounded = input_scales_[piece.row];
  for (int i = 0; i < count; ++i) *outputs[i] += coded_product(products[i], scales[numbers[i]], rounded);
}

// Does the same for a span that several rows read. Each vector is fetched and decoded once for all of them.
void ExpertPass::project_shared(int span_index, int stage, Range offsets, int thread, GateUpTarget target) {
  const CodedExperts& coded = *stages_[stage];
  const Span& span = spans_[span_index];
  constexpr int kMostUses = kSpanVectors * kUseStride;
  constexpr int kScratchBytes = (kUsesAtOnce + kRowsAtOnce) * kUseScratch;
  ScratchArena arena(pool_, thread, kMostUses * sizeof(Use) + kScratchBytes);
  auto* uses = arena.take<Use>(kMostUses);
  auto* scratch = arena.take<uint8_t>(kScratchBytes);
  const RoundedRows rows{.values = inputs_.data(), .stride = row_stride_, .rounded = input_scales_.data()};
  const int groups = divide_up(span.pieces, kRowsAtOnce);
  for (int group = 0; group < groups; ++group) {
    const Range pieces = part_of(span.pieces, group, groups);
    UsedVector vectors[kSpanVectors];
    const int count = list_uses(span, pieces, stage, offsets, target, uses, vectors);
    int end = 0;
    while (end < count) {
      const int first = end;
      for (int use_count = 0; end < count && use_count < kUsesAtOnce; ++end) use_count += vectors[end].use_count;
      kernels_.codes(coded.book).project_uses(coded.book, vectors + first, end - first, coded.hidden, rows, scratch);
    }
  }
}

// Turns some pieces' lists of neurons into each vector's list of uses, so that a vector is fetched only once for all
// the rows that read it. Writes the `vectors` at these offsets that have any use, and returns their number.
int ExpertPass::list_uses(const Span& span, Range listed, int stage, Range offsets, GateUpTarget target,
                          Use* __restrict uses, UsedVector* __restrict vectors) const {
  const auto pieces = pieces_of(span);
  const int first_neuron = selection_.first_neuron + span.first_neuron;
  int use_counts[kSpanVectors] = {};
  for (int index = listed.first; index < listed.end; ++index) {
    const Piece piece = pieces[index];
    if (stage == 0) prefetch_entries(pieces[std::min(index + 4, span.pieces - 1)], target);
    const int32_t* neurons = selection_.neurons + piece.first_entry;
    for (const int reader : readers_of(piece, stage, Projection::gate_up)) {
      const int vector = 2 * (neurons[reader / 2] - first_neuron) + reader % 2;
      uses[vector * kUseStride + use_counts[vector]++] = {.row = piece.row, .entry = piece.first_entry + reader / 2};
    }
  }

  const CodedExperts& coded = *stages_[stage];
  const int64_t vector_bytes = coded.vector_bytes();
  int count = 0;
  for (int vector = 2 * offsets.first; vector < 2 * offsets.end; ++vector) {
    vectors[count] = {.codes = coded.gate_up + (2 * span.start + vector) * vector_bytes,
                      .scale = coded.gate_up_scales + 2 * span.start + vector,
                      .use_count = use_counts[vector],
                      .uses = uses + vector * kUseStride,
                      .out = vector % 2 == kGate ? target.gate : target.up};
    count += use_counts[vector] > 0;
  }
  return count;
}

// Fills `vectors` with the addresses that this thread will most likely read next, for prefetching. They are what
// each span's first piece reads, from `first_offset` of this span on.
void ExpertPass::list_ahead(int span_index, int stage, int first_offset, std::span<const uint8_t*> vectors) const {
  const CodedExperts& coded = *stages_[stage];
  const int64_t vector_bytes = coded.vector_bytes();
  const int end_index = std::min<int>(span_index + kMostSpansAhead + 1, spans_.size());
  size_t listed = 0;
  for (int index = span_index; index < end_index; ++index, first_offset = 0) {
    const Span& span = spans_[index];
    if (first_offset == span.neurons) continue;
    const Piece& piece = pieces_[span.first_piece];
    for (const int reader : readers_of(piece, stage, Projection::gate_up)) {
      const int offset = offset_in(span, piece, reader / 2);
      if (offset < first_offset) continue;
      vectors[listed++] = coded.gate_up + (2 * (span.start + offset) + reader % 2) * vector_bytes;
      if (listed == vectors.size()) return;
    }
  }
  std::ranges::fill(vectors.subspan(listed), coded.gate_up);
}

}  // namespace rapidmoe
