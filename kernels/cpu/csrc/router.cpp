// Defines the launch that chooses each row's experts. `Router` (kernels/router_config.py) describes the rule.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "operands.hpp"

namespace rapidmoe {
namespace {

constexpr int kRoutedRowsPerTask = 16;
constexpr int kExpertsPerTask = 4;

// Turns one row's logits into its experts and their weights.
struct Router {
  int experts, top_k;
  bool sigmoid, normalize;
  float scale;
  int groups, kept_groups;
  const float* bias;

  // Replaces the logits by their sigmoid or softmax.
  void score(float* logits) const {
    // A NaN in x is reported later. Until then, the row still needs experts that exist.
    std::replace_if(logits, logits + experts, [](float logit) { return !std::isfinite(logit); }, 0);
    if (sigmoid) {
      for (int e = 0; e < experts; ++e) logits[e] = 1 / (1 + std::exp(-logits[e]));
      return;
    }
    const float top = *std::max_element(logits, logits + experts);
    for (int e = 0; e < experts; ++e) logits[e] = std::exp(logits[e] - top);
    const float sum = std::accumulate(logits, logits + experts, 0.f);
    for (int e = 0; e < experts; ++e) logits[e] /= sum;
  }

  // Sets the biased scores of all but the best groups to minus infinity. `group_scores` is scratch memory.
  void drop_worst_groups(float* biased, float* group_scores) const {
    const int size = experts / groups;
    for (int group = 0; group < groups; ++group) {
      float best = -INFINITY;
      float second = -INFINITY;
      for (const float value : std::span(biased + group * size, size)) {
        second = std::max(second, std::min(best, value));
        best = std::max(best, value);
      }
      group_scores[group] = sigmoid && size > 1 ? best + second : best;
    }
    // The best groups are struck out one by one, so those that still have a score are the ones to drop.
    for (int kept = 0; kept < kept_groups; ++kept) *std::max_element(group_scores, group_scores + groups) = -INFINITY;
    for (int group = 0; group < groups; ++group)
      if (group_scores[group] != -INFINITY) std::fill_n(biased + group * size, size, -INFINITY);
  }

  // Writes the `top_k` experts and their weights. It overwrites `logits`, and needs `experts + groups` scratch floats.
  void choose(float* logits, float* scratch, int32_t* chosen, float* weights) const {
    score(logits);
    const float* scores = logits;
    float* biased = scratch;
    for (int e = 0; e < experts; ++e) biased[e] = scores[e] + bias[e];
    if (kept_groups < groups) drop_worst_groups(biased, scratch + experts);

    float sum = 1e-20f;
    for (int rank = 0; rank < top_k; ++rank) {
      const int best = std::max_element(biased, biased + experts) - biased;
      biased[best] = -INFINITY;
      chosen[rank] = best;
      weights[rank] = scores[best];
      sum += scores[best];
    }
    for (int rank = 0; rank < top_k; ++rank) weights[rank] *= normalize ? scale / sum : scale;
  }
};

// Writes logits [rows, experts] = x . matrix.
void compute_logits(Stream& stream, const float* x, const float* matrix, int64_t rows, int experts, int64_t hidden,
                    float* logits) {
  const int expert_tasks = (experts + kExpertsPerTask - 1) / kExpertsPerTask;
  const int64_t row_tasks = (rows + kRoutedRowsPerTask - 1) / kRoutedRowsPerTask;
  stream.pool.run(row_tasks * expert_tasks, [&](int64_t task, int) {
    const int64_t first_expert = task % expert_tasks * kExpertsPerTask;
    const int64_t first_row = task / expert_tasks * kRoutedRowsPerTask;
    const int count = std::min<int>(kExpertsPerTask, experts - first_expert);
    for (int64_t row = first_row; row < std::min(rows, first_row + kRoutedRowsPerTask); ++row)
      stream.kernels.dots(x + row * hidden, matrix + first_expert * hidden, count, hidden,
                          logits + row * experts + first_expert);
  });
}

// Writes the experts and routing weights [rows, top_k] for x [rows, hidden]. The scalars are the fields of `Router`.
void route(Stream& stream, Array x_array, Array matrix_array, Array bias_array, bool sigmoid, bool normalize,
           float scale, int groups, int kept_groups, Array expert_array, Array weight_array) {
  const int64_t rows = x_array.shape(0);
  const int64_t hidden = x_array.shape(1);
  const int count = matrix_array.shape(0);
  const int top_k = expert_array.shape(1);
  require(kept_groups >= 1 && kept_groups <= groups && count % groups == 0, "the groups must divide the experts");
  require(top_k >= 1 && top_k <= count / groups * kept_groups, "top-k must be between 1 and the experts on offer");
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const float* matrix = operands.weights<float>(matrix_array, "router", {count, hidden});
  const float* bias = operands.in<float>(bias_array, "bias", {count});
  const Router router{.experts = count,
                      .top_k = top_k,
                      .sigmoid = sigmoid,
                      .normalize = normalize,
                      .scale = scale,
                      .groups = groups,
                      .kept_groups = kept_groups,
                      .bias = bias};
  int32_t* experts = operands.out<int32_t>(expert_array, "experts", {rows, top_k});
  float* weights = operands.out<float>(weight_array, "routing weights", {rows, top_k});
  operands.launch(stream, [=, &stream] {
    float* logits = stream.floats.reserve(rows * count);
    compute_logits(stream, x, matrix, rows, count, hidden, logits);
    stream.pool.run_ranges(rows, kRoutedRowsPerTask, [&](int64_t first, int64_t end, int thread) {
      float* scratch = stream.pool.scratch<float>(thread, count + groups);
      for (int64_t row = first; row < end; ++row)
        router.choose(logits + row * count, scratch, experts + row * top_k, weights + row * top_k);
    });
  });
}

}  // namespace

void bind_router(py::module_& module) { module.def("route", &route); }

}  // namespace rapidmoe
