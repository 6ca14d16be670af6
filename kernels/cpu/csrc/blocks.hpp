// Runs whole experts in ggml's block types over a set of records on a thread pool.
#pragma once

#include "experts.hpp"
#include "input_rows.hpp"

namespace rapidmoe {

// Holds the bases or the residuals of one layer, as three matrices for each expert.
struct BlockExperts {
  int experts, width, hidden;
  BlockMatrices gate, up, down;
};

// Does what `ExpertPass` does, for records that have either all of their expert's neurons or none.
class BlockPass {
 public:
  BlockPass(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  void gate_up(const BlockExperts&, const Selection&, const float* inputs, float* gate, float* up, const Pause& = {});
  void down(const BlockExperts&, const Selection&, const float* activations, float* outputs, const Pause& = {});
  void refine(const BlockExperts&, const Selection&, Activation, const float* inputs, float* gate, float* up,
              float* activations, float* outputs, const Pause&);

 private:
  // The records of one expert, which are [first_record, first_record + records) of `records_`.
  struct ExpertBatch {
    int expert, first_record, records;
  };

  enum class Write { replace, add };

  void group_by_expert(const BlockExperts&, const Selection&);
  template <class Body>
  void for_each_slice(const Pause&, const Body& body);

  void set_inputs(int rows, const float* values);

  template <class OnNeurons>
  void multiply_gate_up(std::span<const ExpertBatch>, Write, float* gate, float* up, const OnNeurons& on_neurons);
  void multiply_neurons(const BlockMatrices&, const void* const* inputs, const ExpertBatch&, Range neurons, int thread,
                        Write, float* out);
  void add_down(std::span<const ExpertBatch>, float* outputs);

  Pool& pool_;
  const Kernels& kernels_;

  const BlockExperts* experts_ = nullptr;
  std::vector<Record> records_;  // in order of expert and row
  std::vector<ExpertBatch> batches_;
  SharedInputs inputs_;                               // by row
  std::vector<const void*> gate_inputs_, up_inputs_;  // by record: the address of its row in `inputs_`
  InputRows activations_;                             // by record
};

}  // namespace rapidmoe
