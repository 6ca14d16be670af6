// Runs coded experts over a set of records on a thread pool. Bases and residuals take the same path: a base is a
// selection of every neuron.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels.hpp"
#include "pool.hpp"
#include "shm/mailbox.hpp"

namespace rapidmoe {

// The bases or the residuals of one layer: E experts of I neurons.
struct CodedExperts {
  Codebook book;
  int experts, width, hidden;
  const uint8_t *gate_up, *down;              // [E, I, 2, vector], [E, I, vector]
  const float *gate_up_scales, *down_scales;  // [E, I, 2], [E, I]

  int tiles() const { return hidden / tile_weights(book.dims); }
  int64_t vector_bytes() const { return tiles() * tile_bytes(book.dims); }
};

struct Selection {
  int rows;
  std::span<const Record> records;
  const int32_t* neurons;  // by entry; null if every record has all its expert's neurons or none
  int first_neuron = 0;    // the number that `neurons` gives the first of those held
};

struct Range {
  int first, end;
  int size() const { return end - first; }
};

// If set, it is called between groups of experts, and may use the pool.
using Pause = std::function<void()>;

// Arrays "by entry" are indexed as the records say.
class ExpertPass {
 public:
  ExpertPass(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  // gate, up by entry = the vectors' products with inputs [rows, hidden]
  void gate_up(const CodedExperts&, const Selection&, const float* inputs, float* gate, float* up, const Pause& = {});

  // outputs [rows, hidden] = the sum of routing weight x activation x down vector
  void down(const CodedExperts&, const Selection&, const float* activations, float* outputs, const Pause& = {});

  // Both, with the products added to `gate` and `up` and activated in between: three barriers, unless it pauses.
  void refine(const CodedExperts&, const Selection&, const float* inputs, float* gate, float* up, float* activations,
              float* outputs, const Pause&);

 private:
  // The part of one record that lies in one span of neurons.
  struct Piece {
    int row, first, count;
    float weight;
    Rounded rounded;  // its down coefficients
  };

  // The unit of work: one span of one expert, with every piece in it.
  struct Block {
    int64_t start;  // of the span, counted across experts
    int first_neuron, neurons;
    int first_piece, pieces;
    int entries;
    int projected;  // how many of its parts
  };

  void plan(const CodedExperts&, const Selection&, const Pause&);
  template <class Body>
  void in_slices(const Body& body);
  int cuts(Range blocks, int most) const;

  void round_inputs(const float* inputs);
  template <class Then>
  void project_all(bool add, float* gate, float* up, const Then& then);
  void project(int index, int part, int parts, int thread, bool add, float* gate, float* up);
  void weigh(const Block&, const float* activations);
  void combine(int index, int end, int thread, Range tiles, Range rows, int32_t* sums);
  void sum_down(float* outputs);
  void sum_by_neurons(float* outputs);
  void sum_by_columns(float* outputs);

  std::span<Piece> pieces_of(const Block& block) { return {pieces_.data() + block.first_piece, size_t(block.pieces)}; }
  int8_t* coefficients_of(const Piece& piece) { return coefficients_.data() + (&piece - pieces_.data()) * kSpan; }
  int offset_in(const Block&, const Piece&, int i) const;
  bool shares_vectors(const Block&) const;
  int list_down(const Block&, const Piece* only, const uint8_t** out) const;
  int64_t row_stride() const { return coded_->hidden + 64; }  // off a power of two, or rows collide in the cache

  Pool& pool_;
  const Kernels& kernels_;

  const CodedExperts* coded_ = nullptr;
  Selection selection_{};
  const Pause* pause_ = nullptr;
  std::vector<int> order_, cursors_;
  std::vector<Piece> pieces_;
  std::vector<Block> blocks_;
  Buffer<int8_t> inputs_, coefficients_;
  std::vector<Rounded> input_scales_;
  std::vector<double> units_;
  Buffer<int32_t> sums_;  // all zero between passes
};

}  // namespace rapidmoe
