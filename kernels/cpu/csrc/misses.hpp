// Computes experts whose bases the device lacks: the base, and then the residuals that the device would have asked for.
#pragma once

#include "stream.hpp"

namespace rapidmoe {

// What a CPU worker holds of one layer: the same neurons of every expert.
template <class Experts>
struct HeldLayer {
  const Experts* residuals;  // none under the `exact` recipe
  const Experts* bases;      // none if the device holds them all
  float noise, gain;         // as in `Device.score_neurons`
};

class MissPass {
 public:
  explicit MissPass(Stream& stream) : pool_(stream.pool), kernels_(stream.kernels) {}

  // Writes each row's output, and how many of its neurons were refined.
  template <class Experts>
  void run(Passes&, const HeldLayer<Experts>&, const Selection& asked, const float* inputs, float* outputs,
           int32_t* refined, const Pause&);

 private:
  void choose(const HeldLayer<CodedExperts>&, int miss, int thread);
  void choose(const HeldLayer<BlockExperts>&, int miss, int thread);

  Pool& pool_;
  const Kernels& kernels_;

  std::vector<Record> whole_, chosen_;  // of each miss: what the base's down takes, and what is refined
  Buffer<int32_t> neurons_;
  Buffer<float> gate_, up_, activations_, corrected_, from_residuals_;
};

}  // namespace rapidmoe
