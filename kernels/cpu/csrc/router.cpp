// Launches that choose each row's experts. `Router` (layers/config.py) describes the rule.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "operands.hpp"

namespace rapidmoe {
namespace {

constexpr int kRowsPerTask = 16, kExpertsPerTask = 4;

struct Router {
  int count, top_k;
  bool sigmoid, normalize;
  float scale;
  int groups, kept_groups;
  const float* bias;

  void score(float* logits) const {
    // The NaN in x is reported later; the experts must be real.
    std::replace_if(logits, logits + count, [](float logit) { return !std::isfinite(logit); }, 0);
    const float top = *std::max_element(logits, logits + count);
    for (int e = 0; e < count; ++e) logits[e] = sigmoid ? 1 / (1 + std::exp(-logits[e])) : std::exp(logits[e] - top);
    if (sigmoid) return;
    const float sum = std::accumulate(logits, logits + count, 0.f);
    for (int e = 0; e < count; ++e) logits[e] /= sum;
  }

  void drop_worst_groups(float* ranks, float* group_ranks) const {
    const int size = count / groups;
    for (int group = 0; group < groups; ++group) {
      float best = -INFINITY, second = -INFINITY;
      for (const float rank : std::span(ranks + group * size, size))
        second = std::max(second, std::min(best, rank)), best = std::max(best, rank);
      group_ranks[group] = sigmoid && size > 1 ? best + second : best;
    }
    for (int kept = 0; kept < kept_groups; ++kept) *std::max_element(group_ranks, group_ranks + groups) = -INFINITY;
    for (int group = 0; group < groups; ++group)
      if (group_ranks[group] != -INFINITY) std::fill_n(ranks + group * size, size, -INFINITY);
  }

  // Scratch: `count + groups` floats.
  void choose(float* scores, float* ranks, int32_t* experts, float* weights) const {
    score(scores);
    for (int e = 0; e < count; ++e) ranks[e] = scores[e] + bias[e];
    if (kept_groups < groups) drop_worst_groups(ranks, ranks + count);
    float sum = 1e-20f;
    for (int slot = 0; slot < top_k; ++slot) {
      experts[slot] = std::max_element(ranks, ranks + count) - ranks;
      ranks[experts[slot]] = -INFINITY;
      sum += weights[slot] = scores[experts[slot]];
    }
    for (int slot = 0; slot < top_k; ++slot) weights[slot] *= normalize ? scale / sum : scale;
  }
};

void route(Stream& stream, Array x_array, Array matrix_array, Array bias_array, bool sigmoid, bool normalize,
           float scale, int groups, int kept_groups, Array expert_array, Array weight_array) {
  const int64_t rows = x_array.shape(0), hidden = x_array.shape(1);
  const int count = matrix_array.shape(0), top_k = expert_array.shape(1);
  require(kept_groups >= 1 && kept_groups <= groups && count % groups == 0, "the groups must divide the experts");
  require(top_k >= 1 && top_k <= count / groups * kept_groups, "top-k must be between 1 and the experts on offer");
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const float* matrix = operands.weights<float>(matrix_array, "router", {count, hidden});
  const float* bias = operands.in<float>(bias_array, "bias", {count});
  const Router router{count, top_k, sigmoid, normalize, scale, groups, kept_groups, bias};
  int32_t* experts = operands.out<int32_t>(expert_array, "experts", {rows, top_k});
  float* weights = operands.out<float>(weight_array, "routing weights", {rows, top_k});
  operands.launch(stream, [=, &stream] {
    float* logits = stream.floats.reserve(rows * count);
    const int groups_of_experts = (count + kExpertsPerTask - 1) / kExpertsPerTask;
    const int64_t bands = (rows + kRowsPerTask - 1) / kRowsPerTask;
    stream.pool.run(bands * groups_of_experts, [&](int64_t task, int) {
      const int64_t first = task % groups_of_experts * kExpertsPerTask, band = task / groups_of_experts * kRowsPerTask;
      for (int64_t row = band; row < std::min(rows, band + kRowsPerTask); ++row)
        stream.kernels.dots(x + row * hidden, matrix + first * hidden, std::min<int>(kExpertsPerTask, count - first),
                            hidden, logits + row * count + first);
    });
    stream.pool.run_ranges(rows, kRowsPerTask, [&](int64_t first, int64_t last, int thread) {
      float* scratch = stream.pool.scratch<float>(thread, count + groups);
      for (int64_t row = first; row < last; ++row)
        router.choose(logits + row * count, scratch, experts + row * top_k, weights + row * top_k);
    });
  });
}

}  // namespace

void bind_router(py::module_& module) { module.def("route", &route); }

}  // namespace rapidmoe
