// Runs coded experts over a set of records on a thread pool. Bases and residuals take the same path, because a base is
// a selection of every neuron.
//
// An *entry* is one selected neuron of one record. Arrays that are "by entry" are indexed as `Record::first` says.
// A *span* is kSpan consecutive neurons of one expert, and a *piece* is the part of one record that lies in one span.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "kernels.hpp"
#include "pool.hpp"
#include "readers.hpp"
#include "shm/mailbox.hpp"
#include "stages.hpp"

namespace rapidmoe {

// Points to the bases of one layer or to a stage of its residuals. The layer has E experts of I neurons.
struct CodedExperts {
  Codebook book;
  int experts, width, hidden;
  const uint8_t* gate_up;       // [E, I, 2, vector_bytes()]
  const uint8_t* down;          // [E, I, vector_bytes()]
  const float* gate_up_scales;  // [E, I, 2]
  const float* down_scales;     // [E, I]

  VectorLayout layout() const { return {.code = book.code, .hidden = hidden}; }
  int64_t vector_bytes() const { return layout().bytes(); }
};

// Points to the stages of one layer's residuals, first to last. Two have kFirstStageCode and kSecondStageCode.
using Stages = std::span<const CodedExperts* const>;

// Lists the neurons that a pass computes.
struct Selection {
  int rows;
  std::span<const Record> records;
  // This gives each entry's neuron. It is null if every record has either all of its expert's neurons or none.
  const int32_t* neurons = nullptr;
  // This is the number by which `neurons` knows the first of the neurons that this process holds.
  int first_neuron = 0;
  // This goes with `neurons`, and gives each entry's depths (stages.hpp).
  const uint8_t* depths = nullptr;
  // An entry's activation is multiplied by this for each of its vectors that reads no stage.
  float vector_gain = 1;
};

// Stands for the integers in [first, end).
struct Range {
  int first, end;
  int size() const { return end - first; }
};

inline void prefetch_floats(const float* values, int count) {
  for (int i = 0; i < count; i += kCacheLineBytes / sizeof(float)) __builtin_prefetch(values + i, 0, 2);
}

// If it is set, a pass calls this between groups of experts so that a more urgent request can run. It may use the pool.
using Pause = std::function<void()>;

// Computes gate, up and down of the selected neurons. It keeps its buffers from one call to the next.
class ExpertPass {
 public:
  ExpertPass(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  // Writes the products of the gate and up vectors with inputs [rows, hidden] to `gate` and `up`, by entry.
  void gate_up(const CodedExperts&, const Selection&, const float* inputs, float* gate, float* up, const Pause& = {});

  // Writes each row's sum of routing weight x activation x down vector to outputs [rows, hidden].
  void down(const CodedExperts&, const Selection&, const float* activations, float* outputs, const Pause& = {});

  // Adds the products to `gate` and `up`, activates them, and applies down. Each vector reads as many of the stages as
  // its depth says. Unless it pauses, it has three barriers.
  void refine(Stages, const Selection&, Activation, const float* inputs, float* gate, float* up, float* activations,
              float* outputs, const Pause&);

 private:
  // Up to this many rows, each thread sums its own neurons into a private output. Beyond it, threads own columns.
  static constexpr int kFewRows = 8;
  // With fewer tasks than this, a thread that is late or slow keeps the others waiting.
  static constexpr int kTasksPerThread = 4;

  struct Piece {
    int row;
    int first_entry, entries;
    float weight;
  };

  // Describes the unit of work, which is one span with every piece in it.
  struct Span {
    int64_t start;  // This counts neurons across all experts.
    int first_neuron, neurons;
    int first_piece, pieces;
    int entries;
    int finished_parts;  // Its gate and up may be cut into several tasks, which count themselves here.
  };

  // Says where gate and up go, and whether they are added to what is there.
  struct GateUpTarget {
    float* gate;
    float* up;
    bool add;
  };

  // Lists some of a span's down vectors, one stage after the other. A vector's *slot* is its stage x kSpan + its
  // position within the span. The kernels take four at a time, so each stage is padded with repeats.
  struct Slots {
    int ends[kMostStages];
    uint8_t at[kMostStages * kSpan + kListSlack];

    int count() const { return ends[kMostStages - 1]; }
    Range of_stage(int stage) const { return {stage > 0 ? ends[stage - 1] : 0, ends[stage]}; }

    // Ends a stage, and any later ones, once `count` slots have been written in all. Returns that with the padding.
    int end_stage(int stage, int count) {
      for (; count % 4 != 0; ++count) at[count] = at[count - 1];
      std::fill(ends + stage, ends + kMostStages, count);
      return count;
    }
  };

  // Holds what one piece reads of the down vectors.
  struct PieceDown {
    // These go with the piece's own slots or, if the span's sharing is `dense`, with the span's.
    alignas(kCacheLineBytes) int8_t coefficients[kMostStages * kSpan];
    Rounded rounded;
    Slots slots;
  };

  // Says how the pieces of a span share the work of decoding its down vectors. Each way gives the same sums.
  enum class Sharing {
    none,    // Each piece decodes its own vectors.
    picked,  // All are decoded once, and each piece picks its own from them.
    dense,   // All are decoded once, and each piece multiplies by all, with zeros for those that it lacks.
  };

  // Holds what all of a span's pieces read of the down vectors.
  struct SpanDown {
    Slots slots;
    Sharing sharing;
  };

  // experts.cpp defines the following methods.
  void plan(Stages, const Selection&, const Pause&);
  void sort_records(int experts);
  void find_span_ends(int record);
  void plan_expert(int expert, Range sorted_records);
  void round_inputs(const float* inputs);

  // experts_gate_up.cpp defines the following methods.
  void project_all(GateUpTarget, const std::function<void(int span_index)>& on_span);
  void prefetch_entries(const Piece&, GateUpTarget) const;
  bool reads_every_gate_and_up(const Span&, int stage) const;
  void project_whole(int span_index, int stage, Range offsets, int thread, GateUpTarget);
  void project_piece(int span_index, int stage, Range offsets, GateUpTarget);
  void project_shared(int span_index, int stage, Range offsets, int thread, GateUpTarget);
  int list_uses(const Span&, Range pieces, int stage, Range offsets, GateUpTarget, Use* uses,
                UsedVector* vectors) const;
  void list_ahead(int span_index, int stage, int first_offset, std::span<const uint8_t*> vectors) const;

  // experts_down.cpp defines the following methods.
  void round_coefficients(int span_index, const float* activations);
  void round_piece(const Span&, int piece_index, const float* activations);
  void share_down(int span_index);
  void spread_coefficients(const Span&, const Slots& all);
  int find_down(const Span&, const Slots&, int stage, const uint8_t** vectors) const;
  void add_span(int span_index, int prefetch_end, int thread, Range tiles, Range rows, int32_t* sums);
  void sum_down(float* outputs);
  void sum_by_neurons(float* outputs);
  void sum_by_columns(float* outputs);
  void collect(int row, Range columns, int copies, int64_t copy_stride, float* outputs);

  static int divide_up(int count, int size) { return (count + size - 1) / size; }

  // Returns one of `parts` nearly equal parts of [0, count).
  static Range part_of(int count, int part, int parts) { return {count * part / parts, count * (part + 1) / parts}; }

  // Calls body(spans) once for all spans, even if there are none. If the pass pauses, calls it for a few spans per
  // thread at a time, and pauses after each call.
  template <class Body>
  void between_pauses(const Body& body) {
    const Pause& pause = *pause_;
    const int spans = spans_.size();
    const int spans_at_once = pause ? kTasksPerThread * pool_.threads() : spans;
    int first = 0;
    do {
      body(Range{first, std::min(first + spans_at_once, spans)});
      if (pause) pause();
      first += spans_at_once;
    } while (first < spans);
  }

  // Returns the number of tasks into which each of these spans is cut, so that every thread gets a few.
  int tasks_per_span(Range spans, int most) const {
    return std::min(most, divide_up(kTasksPerThread * pool_.threads(), std::max(1, spans.size())));
  }

  // Returns the position within its span of a piece's i-th neuron.
  int offset_in(const Span& span, const Piece& piece, int i) const {
    if (!selection_.neurons) return i;
    return selection_.neurons[piece.first_entry + i] - selection_.first_neuron - span.first_neuron;
  }

  // Lists the vectors of a piece that read a stage. Here the first stage is 0.
  Readers readers_of(const Piece& piece, int stage, Projection projection) const {
    return Readers(selection_.depths + piece.first_entry, piece.entries, stage, projection);
  }

  std::span<const Piece> pieces_of(const Span& span) const {
    return {pieces_.data() + span.first_piece, size_t(span.pieces)};
  }
  int spans_per_expert() const { return divide_up(stages_.front()->width, kSpan); }
  int stage_count() const { return stages_.size(); }
  PieceDown& piece_down(int piece) { return piece_downs_.data()[piece]; }
  SpanDown& span_down(int span) { return span_downs_.data()[span]; }

  Pool& pool_;
  const Kernels& kernels_;

  // `plan` sets the following members for each call.
  std::vector<const CodedExperts*> stages_;  // A pass over bases has those as its only stage.
  VectorLayout layout_{};                    // This is the first stage's. The others' columns are the same.
  Selection selection_{};
  int64_t row_stride_ = 0;  // This is the distance between rows in `inputs_` and `sums_`.
  const Pause* pause_ = nullptr;
  std::vector<int> sorted_records_;  // These are the records' indices, in order of expert.
  std::vector<int> expert_starts_;   // Each expert's sorted records begin here, and end where the next one's begin.
  std::vector<int> span_ends_;       // [record][span of its expert]: so many of its entries lie up to that span's end
  std::vector<Piece> pieces_;
  std::vector<Span> spans_;

  Buffer<int8_t> inputs_;
  std::vector<Rounded> input_scales_;
  Buffer<PieceDown> piece_downs_;
  Buffer<SpanDown> span_downs_;
  std::vector<double> units_;  // Each row's sums are multiples of its unit.
  Buffer<int32_t> sums_;       // These are all zero between passes.
};

// Hands out consecutive parts of one thread's scratch memory, each starting on a cache line.
class ScratchArena {
 public:
  // `bytes` is the parts' total size. It reserves more, to align as many as kMostParts of them.
  ScratchArena(Pool& pool, int thread, size_t bytes)
      : next_(pool.scratch<uint8_t>(thread, bytes + kMostParts * kCacheLineBytes)) {}

  template <class T>
  T* take(size_t count) {
    T* part = reinterpret_cast<T*>(next_);
    next_ += (count * sizeof(T) + kCacheLineBytes - 1) / kCacheLineBytes * kCacheLineBytes;
    return part;
  }

 private:
  static constexpr int kMostParts = 8;

  uint8_t* next_;
};

}  // namespace rapidmoe
