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
#include "shm/mailbox.hpp"

namespace rapidmoe {

// Points to the bases or the residuals of one layer, which has E experts of I neurons.
struct CodedExperts {
  Codebook book;
  int experts, width, hidden;
  const uint8_t* gate_up;       // [E, I, 2, vector_bytes()]
  const uint8_t* down;          // [E, I, vector_bytes()]
  const float* gate_up_scales;  // [E, I, 2]
  const float* down_scales;     // [E, I]

  VectorLayout layout() const { return {.dims = book.dims, .hidden = hidden}; }
  int tiles() const { return layout().tiles(); }
  int64_t vector_bytes() const { return layout().bytes(); }
};

// Lists the neurons that a pass computes.
struct Selection {
  int rows;
  std::span<const Record> records;
  // This gives each entry's neuron. It is null if every record has either all of its expert's neurons or none.
  const int32_t* neurons = nullptr;
  // This is the number by which `neurons` knows the first of the neurons that this process holds.
  int first_neuron = 0;
};

// Stands for the integers in [first, end).
struct Range {
  int first, end;
  int size() const { return end - first; }
};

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

  // Adds the products to `gate` and `up`, activates them, and applies down. Unless it pauses, it has three barriers.
  void refine(const CodedExperts&, const Selection&, Activation, const float* inputs, float* gate, float* up,
              float* activations, float* outputs, const Pause&);

 private:
  // Up to this many rows, each thread sums its own neurons into a private output. Beyond it, threads own columns.
  static constexpr int kFewRows = 8;
  // With fewer tasks than this, a thread that is late or slow keeps the others waiting.
  static constexpr int kTasksPerThread = 4;

  struct Piece {
    int row;
    int first_entry, entries;
    float weight;
    Rounded rounded;  // This describes its int8 down coefficients.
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

  // Identifies one row's selection of a neuron.
  struct Use {
    int row, entry;
  };

  // experts.cpp defines the following methods.
  void plan(const CodedExperts&, const Selection&, const Pause&);
  void plan_expert(int expert, Range sorted_records);
  void round_inputs(const float* inputs);
  template <class OnSpan>
  void project_all(GateUpTarget, const OnSpan& on_span);
  void project(int span_index, int part, int parts, int thread, GateUpTarget);
  int list_uses(const Span&, GateUpTarget, int uses_stride, Use* uses, int* use_counts, int* offsets);
  int list_gate_up(int span_index, const int* offsets, int count, const uint8_t** vectors) const;

  // experts_down.cpp defines the following methods.
  bool shares_vectors(const Span&) const;
  void round_coefficients(const Span&, const float* activations);
  int list_down(const Span&, const Piece* only, const uint8_t** vectors) const;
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

  std::span<Piece> pieces_of(const Span& span) { return {pieces_.data() + span.first_piece, size_t(span.pieces)}; }
  // Returns a piece's kSpan int8 factors of down vectors. The piece must be an element of `pieces_`, and not a copy.
  int8_t* coefficients_of(const Piece& piece) { return coefficients_.data() + (&piece - pieces_.data()) * kSpan; }

  Pool& pool_;
  const Kernels& kernels_;

  // `plan` sets the following members for each call.
  const CodedExperts* coded_ = nullptr;
  Selection selection_{};
  int64_t row_stride_ = 0;  // This is the distance between rows in `inputs_` and `sums_`.
  const Pause* pause_ = nullptr;
  std::vector<int> sorted_records_;   // These are the records' indices, in order of expert.
  std::vector<int> planned_entries_;  // Each sorted record has had this many of its entries put into pieces.
  std::vector<Piece> pieces_;
  std::vector<Span> spans_;

  Buffer<int8_t> inputs_;
  std::vector<Rounded> input_scales_;
  Buffer<int8_t> coefficients_;  // Each piece has kSpan of them.
  std::vector<double> units_;    // Each row's sums are multiples of its unit.
  Buffer<int32_t> sums_;         // These are all zero between passes.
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
