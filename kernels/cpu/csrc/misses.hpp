// Computes *misses*, which are routed experts whose bases the device lacks. The CPU computes such a base itself, and
// then adds the residuals that the device would have asked for.
#pragma once

#include "stream.hpp"

namespace rapidmoe {

// Points to what a CPU worker holds of one layer, which is the same neurons of every expert.
template <class Experts>
struct HeldLayer {
  std::vector<const Experts*> residuals;  // These are the stages. The `exact` recipe has none.
  const Experts* bases;                   // This is null if the device holds them all.
  float noise, gain;                      // `ExpertOps.score_vectors` explains these.
  Activation activation;
  std::vector<float> biases;  // [experts, 2, width]: those of the bases' gate and up, if they have any
};

// These two return a layer's residuals as its pass takes them. Those in blocks have only one stage.
inline Stages residuals_of(const HeldLayer<CodedExperts>& layer) { return layer.residuals; }
inline const BlockExperts& residuals_of(const HeldLayer<BlockExperts>& layer) { return *layer.residuals.front(); }

// Answers requests for misses. It keeps its buffers from one to the next.
class MissPass {
 public:
  explicit MissPass(Stream& stream) : pool_(stream.pool), kernels_(stream.kernels) {}

  // Writes each row's output, and the cost of what was refined for it.
  template <class Experts>
  void run(Passes&, const HeldLayer<Experts>&, const Selection& requested, const float* inputs, float* outputs,
           int32_t* refined, const Pause&);

 private:
  void list_misses(const Selection& requested, int width);
  void add_biases(const float* biases, const Record&);
  int select(const HeldLayer<CodedExperts>&, int miss, int thread);
  int select(const HeldLayer<BlockExperts>&, int miss, int thread);
  void correct_activations();

  Pool& pool_;
  const Kernels& kernels_;

  // Each of these has one item per miss.
  std::vector<Record> from_base_;  // These neurons go through the base.
  std::vector<Record> to_refine_;  // These neurons go through the residual.
  std::vector<int> costs_;

  // These are by entry. A miss's selected neurons are moved to the front of its entries in all but `activations_`.
  Buffer<int32_t> neurons_;
  Buffer<uint8_t> depths_;
  Buffer<float> gate_, up_, activations_, refined_activations_;

  Buffer<float> residual_outputs_;  // [rows, hidden]
};

}  // namespace rapidmoe
