// Computes *misses*, which are routed experts whose bases the device lacks. The CPU computes such a base itself, and
// then adds the residuals that the device would have asked for.
#pragma once

#include "stream.hpp"

namespace rapidmoe {

// Points to what a CPU worker holds of one layer, which is the same neurons of every expert.
template <class Experts>
struct HeldLayer {
  const Experts* residuals;  // This is null under the `exact` recipe.
  const Experts* bases;      // This is null if the device holds them all.
  float noise, gain;         // `ExpertOps.score_neurons` explains these.
  Activation activation;
  std::vector<float> biases;  // [experts, 2, width]: those of the bases' gate and up, if they have any
};

// Answers requests for misses. It keeps its buffers from one to the next.
class MissPass {
 public:
  explicit MissPass(Stream& stream) : pool_(stream.pool), kernels_(stream.kernels) {}

  // Writes each row's output, and the number of its neurons that were refined.
  template <class Experts>
  void run(Passes&, const HeldLayer<Experts>&, const Selection& requested, const float* inputs, float* outputs,
           int32_t* refined, const Pause&);

 private:
  void list_misses(const Selection& requested, int width);
  void add_biases(const float* biases, const Record&);
  void select(const HeldLayer<CodedExperts>&, int miss, int thread);
  void select(const HeldLayer<BlockExperts>&, int miss, int thread);
  void correct_activations();

  Pool& pool_;
  const Kernels& kernels_;

  // Each of these has one record per miss.
  std::vector<Record> from_base_;  // These neurons go through the base.
  std::vector<Record> to_refine_;  // These neurons go through the residual.

  // These are by entry. A miss's selected neurons are moved to the front of its entries in all but `activations_`.
  Buffer<int32_t> neurons_;
  Buffer<float> gate_, up_, activations_, refined_activations_;

  Buffer<float> residual_outputs_;  // [rows, hidden]
};

}  // namespace rapidmoe
