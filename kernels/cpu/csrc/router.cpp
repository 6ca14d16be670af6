// Defines the launch that chooses each row's experts. `Router` (kernels/router_config.py) describes the rule.
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "operands.hpp"

namespace rapidmoe {
namespace {

constexpr int kRoutedRowsPerTask = 16;
constexpr int kExpertsPerTask = 4;

enum class ScoreFunction { kSoftmax, kSigmoid, kSqrtSoftplus };

ScoreFunction score_function_named(const std::string& name) {
  if (name == "softmax") return ScoreFunction::kSoftmax;
  if (name == "sigmoid") return ScoreFunction::kSigmoid;
  require(name == "sqrtsoftplus", "the router's score function is unknown");
  return ScoreFunction::kSqrtSoftplus;
}

// Above 20, softplus(x) equals x in float32, and exp could overflow.
float sqrt_softplus(float x) { return std::sqrt(x > 20 ? x : std::log1p(std::exp(x))); }

// Turns one row's logits into its experts and their weights.
struct Router {
  int experts, top_k;
  ScoreFunction function;
  bool normalize, logit_bias;
  float scale;
  int groups, kept_groups;
  const float* bias;

  // Replaces the logits by their scores.
  void score(float* logits) const {
    // A NaN in x is reported later. Until then, the row still needs experts that exist.
    std::replace_if(logits, logits + experts, [](float logit) { return !std::isfinite(logit); }, 0);
    if (logit_bias)
      for (int e = 0; e < experts; ++e) logits[e] += bias[e];
    if (function == ScoreFunction::kSigmoid) {
      for (int e = 0; e < experts; ++e) logits[e] = 1 / (1 + std::exp(-logits[e]));
      return;
    }
    if (function == ScoreFunction::kSqrtSoftplus) {
      std::transform(logits, logits + experts, logits, sqrt_softplus);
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
      group_scores[group] = function != ScoreFunction::kSoftmax && size > 1 ? best + second : best;
    }
    // The best groups are struck out one by one, so those that still have a score are the ones to drop.
    for (int kept = 0; kept < kept_groups; ++kept) *std::max_element(group_scores, group_scores + groups) = -INFINITY;
    for (int group = 0; group < groups; ++group)
      if (group_scores[group] != -INFINITY) std::fill_n(biased + group * size, size, -INFINITY);
  }

  // Writes the best `top_k` experts and their scores. It needs `experts + groups` scratch floats.
  void choose(const float* scores, float* scratch, int32_t* chosen, float* weights) const {
    float* biased = scratch;
    for (int e = 0; e < experts; ++e) biased[e] = logit_bias ? scores[e] : scores[e] + bias[e];
    if (kept_groups < groups) drop_worst_groups(biased, scratch + experts);

    for (int rank = 0; rank < top_k; ++rank) {
      const int best = std::max_element(biased, biased + experts) - biased;
      biased[best] = -INFINITY;
      chosen[rank] = best;
      weights[rank] = scores[best];
    }
  }

  // Writes the `preset` experts and their scores. The score of a repeated expert goes to the first place that names it.
  void take_preset(const float* scores, const int32_t* preset, int32_t* chosen, float* weights) const {
    for (int rank = 0; rank < top_k; ++rank) {
      const int expert = preset[rank] >= 0 && preset[rank] < experts ? preset[rank] : 0;
      chosen[rank] = expert;
      weights[rank] = 0;
      weights[std::find(chosen, chosen + rank, expert) - chosen] += scores[expert];
    }
  }

  // Turns the chosen experts' scores into their weights.
  void weigh(float* weights) const {
    const float sum = std::accumulate(weights, weights + top_k, 1e-20f);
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

// Writes the experts and routing weights [rows, top_k] for x [rows, hidden]. `rule` is Python's `Router`.
void route(Stream& stream, Array x_array, Array matrix_array, Array bias_array,
           const std::optional<py::array>& preset_array, const py::object& rule, Array expert_array,
           Array weight_array) {
  const int64_t rows = x_array.shape(0);
  const int64_t hidden = x_array.shape(1);
  const int count = matrix_array.shape(0);
  const int top_k = expert_array.shape(1);
  const int groups = rule.attr("groups").cast<int>();
  const int kept_groups = rule.attr("kept_groups").cast<int>();
  require(kept_groups >= 1 && kept_groups <= groups && count % groups == 0, "the groups must divide the experts");
  require(top_k >= 1 && top_k <= count / groups * kept_groups, "top-k must be between 1 and the experts on offer");
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const float* matrix = operands.weights<float>(matrix_array, "router", {count, hidden});
  const float* bias = operands.in<float>(bias_array, "bias", {count});
  const int32_t* preset = preset_array ? operands.in<int32_t>(*preset_array, "preset experts", {rows, top_k}) : nullptr;
  const Router router{.experts = count,
                      .top_k = top_k,
                      .function = score_function_named(rule.attr("score_function").cast<std::string>()),
                      .normalize = rule.attr("normalize").cast<bool>(),
                      .logit_bias = rule.attr("logit_bias").cast<bool>(),
                      .scale = rule.attr("scale").cast<float>(),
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
      for (int64_t row = first; row < end; ++row) {
        float* scores = logits + row * count;
        const int64_t pair = row * top_k;
        router.score(scores);
        if (preset) {
          router.take_preset(scores, preset + pair, experts + pair, weights + pair);
        } else {
          router.choose(scores, scratch, experts + pair, weights + pair);
        }
        router.weigh(weights + pair);
      }
    });
  });
}

}  // namespace

void bind_router(py::module_& module) { module.def("route", &route); }

}  // namespace rapidmoe
