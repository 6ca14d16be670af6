// Runs whole experts in GGUF's block types over a set of records on a thread pool.
#pragma once

#include "experts.hpp"

namespace rapidmoe {

// The bases or the residuals of one layer, as three matrices an expert.
struct BlockExperts {
  int experts, width, hidden;
  BlockMatrices gate, up, down;
};

// It does what `ExpertPass` does, for records that have all their expert's neurons or none.
class BlockPass {
 public:
  BlockPass(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  void gate_up(const BlockExperts&, const Selection&, const float* inputs, float* gate, float* up, const Pause& = {});
  void down(const BlockExperts&, const Selection&, const float* activations, float* outputs, const Pause& = {});
  void refine(const BlockExperts&, const Selection&, const float* inputs, float* gate, float* up, float* activations,
              float* outputs, const Pause&);

 private:
  // The records of one expert: [first, first + count) of `records_`.
  struct Run {
    int expert, first, count;
  };

  void plan(const BlockExperts&, const Selection&);
  template <class Body>
  void in_slices(const Pause&, const Body& body);
  void round_inputs(int rows, const float* inputs);
  void round_activations(int record, int panel, const float* activations);
  template <class Then>
  void project(std::span<const Run>, bool add, float* gate, float* up, const Then& then);
  void add_down(std::span<const Run>, float* outputs);

  Pool& pool_;
  const Kernels& kernels_;

  const BlockExperts* experts_ = nullptr;
  std::vector<Record> records_;
  std::vector<Run> runs_;
  Buffer<InputGroup> inputs_, activations_;
  std::vector<const InputGroup*> input_of_, activations_of_;  // by record
};

}  // namespace rapidmoe
