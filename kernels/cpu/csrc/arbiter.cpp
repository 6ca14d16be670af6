// Launches that decide what is refined. `Device` says what each returns.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "routing.hpp"

namespace rapidmoe {
namespace {

void score_neurons(Stream& stream, Array gate_array, Array up_array, Array expert_array, Array weight_array,
                   const CodedExperts& base, float noise, float gain, Array activation_array, Array score_array) {
  Operands operands;
  operands.keep(py::cast(&base));
  const Routing routing(operands, expert_array, weight_array);
  const int64_t rows = routing.rows, top_k = routing.top_k, width = base.width;
  const float* gate = operands.in<float>(gate_array, "gate", {rows, top_k, width});
  const float* up = operands.in<float>(up_array, "up", {rows, top_k, width});
  float* activations = operands.out<float>(activation_array, "activations", {rows, top_k, width});
  float* scores = operands.out<float>(score_array, "scores", {rows, top_k, width});
  operands.launch(stream, [=, &stream, &base] {
    routing.check(base.experts);
    stream.pool.run(routing.pairs(), [&](int64_t pair, int) {
      const int64_t start = pair * width, stored = routing.experts[pair] * width;
      if (routing.weights[pair] == 0) {  // its slot may be in the middle of being written
        std::fill_n(activations + start, width, 0.f), std::fill_n(scores + start, width, 0.f);
        return;
      }
      const Roughness of{base.gate_up_scales + 2 * stored, base.down_scales + stored, routing.weights[pair], noise,
                         gain};
      stream.kernels.score(gate + start, up + start, of, width, activations + start, scores + start);
    });
  });
}

void averaged_thresholds(Stream& stream, Array score_array, Array threshold_array, Array out_array) {
  const int64_t rows = score_array.shape(0), units = score_array.shape(1);
  Operands operands;
  const float* scores = operands.in<float>(score_array, "scores", {rows, units});
  const float* thresholds = operands.in<float>(threshold_array, "thresholds", {rows});
  float* out = operands.out<float>(out_array, "out", {rows});
  operands.launch(stream, [=, &stream] {
    if (rows == 1) return void(*out = *thresholds);
    float *sorted = stream.floats.reserve((rows + 1) * units), *means = sorted + rows * units;
    stream.pool.run(rows, [&](int64_t row, int) {
      float* mine = sorted + row * units;  // a row that is not finite fails later, and must not sway the others
      std::transform(scores + row * units, scores + (row + 1) * units, mine,
                     [](float score) { return std::isfinite(score) ? score : 0; });
      std::sort(mine, mine + units, std::greater());
    });
    std::fill_n(means, units, 0.f);
    for (int64_t row = 0; row < rows; ++row)
      stream.kernels.add_scaled(means, sorted + row * units, 1.f / float(rows), units, means);
    for (int64_t row = 0; row < rows; ++row) {
      const auto count = std::upper_bound(means, means + units, thresholds[row], std::greater()) - means;
      out[row] = count == 0 ? INFINITY : sorted[row * units + count - 1];
    }
  });
}

void judge_experts(Stream& stream, Array weight_array, Array threshold_array, Array share_array, Array critical_array,
                   Array rest_array) {
  const int64_t rows = weight_array.shape(0), top_k = weight_array.shape(1);
  Operands operands;
  const float* weights = operands.in<float>(weight_array, "routing weights", {rows, top_k});
  const float* thresholds = operands.in<float>(threshold_array, "thresholds", {rows});
  float* shares = operands.out<float>(share_array, "shares", {rows, top_k});
  float* critical = operands.out<float>(critical_array, "critical", {rows, top_k});
  float* rest = operands.out<float>(rest_array, "rest", {rows, top_k});
  operands.launch(stream, [=] {
    for (int64_t row = 0; row < rows; ++row) {
      const float sum = std::accumulate(weights + row * top_k, weights + (row + 1) * top_k, 1e-20f);
      for (int64_t pair = row * top_k; pair < (row + 1) * top_k; ++pair) {
        shares[pair] = weights[pair] / sum;
        critical[pair] = shares[pair] >= thresholds[row] ? weights[pair] : 0;
        rest[pair] = weights[pair] - critical[pair];
      }
    }
  });
}

}  // namespace

void bind_arbiter(py::module_& module) {
  module.def("score_neurons", &score_neurons);
  module.def("averaged_thresholds", &averaged_thresholds);
  module.def("judge_experts", &judge_experts);
}

}  // namespace rapidmoe
