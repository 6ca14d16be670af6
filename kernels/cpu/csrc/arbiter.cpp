// Defines the kernel launches that decide what is refined. `ExpertOps` (kernels/device.py) says what each returns.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "routing.hpp"

namespace rapidmoe {
namespace {

// Writes each neuron's rough activation, and the error that each of its vectors is expected to add if it stays rough.
void score_vectors(Stream& stream, Array gate_array, Array up_array, Array expert_array, Array weight_array,
                   const CodedExperts& base, float noise, float gain, Activation activation, Array activation_array,
                   Array score_array) {
  Operands operands;
  operands.keep(py::cast(&base));
  const Routing routing(operands, expert_array, weight_array);
  const int64_t rows = routing.rows;
  const int64_t top_k = routing.top_k;
  const int64_t width = base.width;
  const float* gate = operands.in<float>(gate_array, "gate", {rows, top_k, width});
  const float* up = operands.in<float>(up_array, "up", {rows, top_k, width});
  float* activations = operands.out<float>(activation_array, "activations", {rows, top_k, width});
  float* scores = operands.out<float>(score_array, "scores", {rows, top_k, kNeuronVectors, width});
  operands.launch(stream, [=, &stream, &base] {
    routing.check(base.experts);
    stream.pool.run(routing.pairs(), [&](int64_t pair, int) {
      const int64_t start = pair * width;
      float* own_scores = scores + kNeuronVectors * start;
      if (routing.weights[pair] == 0) {  // Another thread may be writing this expert's slot, so it is not read.
        std::fill_n(activations + start, width, 0.f);
        std::fill_n(own_scores, kNeuronVectors * width, 0.f);
        return;
      }
      const int64_t expert_start = routing.experts[pair] * width;
      const Roughness roughness{.gate_up_scales = base.gate_up_scales + 2 * expert_start,
                                .down_scales = base.down_scales + expert_start,
                                .weight = routing.weights[pair],
                                .noise = noise,
                                .gain = gain,
                                .activation = activation};
      stream.kernels.score(gate + start, up + start, roughness, width, activations + start, own_scores + kGate * width,
                           own_scores + kUp * width, own_scores + kDown * width);
    });
  });
}

// Writes a threshold for each row, at which it passes as many scores as the mean of the sorted rows would at the row's
// own threshold. A row that may pass none gets infinity, and a threshold of 0 stays.
void averaged_thresholds(Stream& stream, Array score_array, Array threshold_array, Array out_array) {
  const int64_t rows = score_array.shape(0);
  const int64_t columns = score_array.shape(1);
  Operands operands;
  const float* scores = operands.in<float>(score_array, "scores", {rows, columns});
  const float* thresholds = operands.in<float>(threshold_array, "thresholds", {rows});
  float* out = operands.out<float>(out_array, "out", {rows});
  operands.launch(stream, [=, &stream] {
    if (rows == 1) {  // A single row is its own mean.
      *out = *thresholds;
      return;
    }
    float* sorted = stream.floats.reserve((rows + 1) * columns);
    float* means = sorted + rows * columns;
    // A row that is not finite fails later, and must not sway the others.
    const auto finite_or_zero = [](float score) { return std::isfinite(score) ? score : 0; };
    stream.pool.run(rows, [&](int64_t row, int) {
      float* sorted_row = sorted + row * columns;
      std::transform(scores + row * columns, scores + (row + 1) * columns, sorted_row, finite_or_zero);
      std::sort(sorted_row, sorted_row + columns, std::greater());
    });
    std::fill_n(means, columns, 0.f);
    for (int64_t row = 0; row < rows; ++row)
      stream.kernels.add_scaled(means, sorted + row * columns, 1.f / float(rows), columns, means);
    for (int64_t row = 0; row < rows; ++row) {
      const auto passing = std::upper_bound(means, means + columns, thresholds[row], std::greater()) - means;
      out[row] = passing == 0 ? INFINITY : sorted[row * columns + passing - 1];
      if (thresholds[row] == 0) out[row] = 0;
    }
  });
}

// Does the part of `arbitrate` that follows routing. An expert's score is its share of the row's weights. Its weight
// goes to `critical` if that reaches the row's threshold, and otherwise to `rest`. The other of the two gets 0.
void judge_experts(Stream& stream, Array weight_array, Array threshold_array, Array score_array, Array critical_array,
                   Array rest_array) {
  const int64_t rows = weight_array.shape(0);
  const int64_t top_k = weight_array.shape(1);
  Operands operands;
  const float* weights = operands.in<float>(weight_array, "routing weights", {rows, top_k});
  const float* thresholds = operands.in<float>(threshold_array, "thresholds", {rows});
  float* scores = operands.out<float>(score_array, "scores", {rows, top_k});
  float* critical = operands.out<float>(critical_array, "critical", {rows, top_k});
  float* rest = operands.out<float>(rest_array, "rest", {rows, top_k});
  operands.launch(stream, [=] {
    for (int64_t row = 0; row < rows; ++row) {
      const float sum = std::accumulate(weights + row * top_k, weights + (row + 1) * top_k, 1e-20f);
      for (int64_t pair = row * top_k; pair < (row + 1) * top_k; ++pair) {
        scores[pair] = weights[pair] / sum;
        critical[pair] = scores[pair] >= thresholds[row] ? weights[pair] : 0;
        rest[pair] = weights[pair] - critical[pair];
      }
    }
  });
}

}  // namespace

void bind_arbiter(py::module_& module) {
  module.def("score_vectors", &score_vectors);
  module.def("averaged_thresholds", &averaged_thresholds);
  module.def("judge_experts", &judge_experts);
}

}  // namespace rapidmoe
