// Launches that decide what is refined, hand it to the refiner and take its answer. `Device` says what each returns.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "refiner.hpp"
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

void select(Stream& stream, Mailbox& box, int layer, bool urgent, Array x_array, Array expert_array, Array weight_array,
            Array gate_array, Array up_array, Array score_array, Array threshold_array, Array refined_array) {
  Operands operands;
  operands.keep(py::cast(&box));
  const Routing routing(operands, expert_array, weight_array);
  const int64_t rows = routing.rows, top_k = box.shape.top_k, width = box.shape.width, hidden = box.shape.hidden;
  require(rows <= box.shape.rows && routing.top_k == top_k, "the step does not fit the mailbox");
  const int64_t units = score_array.shape(2) == 1 ? 1 : width;
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const float* gate = operands.in<float>(gate_array, "gate", {rows, top_k, width});
  const float* up = operands.in<float>(up_array, "up", {rows, top_k, width});
  const float* scores = operands.in<float>(score_array, "scores", {rows, top_k, units});
  const float* thresholds = operands.in<float>(threshold_array, "thresholds", {rows});
  int32_t* refined = operands.out<int32_t>(refined_array, "refined", {rows});
  operands.launch(stream, [=, &stream, &box] {
    std::atomic<int32_t> entries{0};
    stream.pool.run(routing.pairs(), [&](int64_t pair, int thread) {
      const int64_t row = pair / top_k, start = pair * width;
      const float threshold = thresholds[row];
      int32_t* chosen = stream.pool.scratch<int32_t>(thread, width);
      int32_t count = 0;
      for (int unit = 0; unit < units; ++unit) {
        chosen[count] = unit;
        count += scores[pair * units + unit] >= threshold;
      }
      if (units == 1) std::iota(chosen, chosen + (count *= width), 0);
      const int32_t first = entries.fetch_add(count, std::memory_order_relaxed);
      for (int i = 0; i < count; ++i) {
        box.neurons[first + i] = chosen[i];
        box.gate[first + i] = gate[start + chosen[i]];
        box.up[first + i] = up[start + chosen[i]];
      }
      box.records[pair] = {RecordKind::refine,    int32_t(row), routing.experts[pair],
                           routing.weights[pair], first,        count};
      if (pair % top_k == 0) std::copy_n(x + row * hidden, hidden, box.inputs + row * hidden);
    });
    for (const Record& record : std::span(box.records, routing.pairs())) refined[record.row] += record.count;
    *box.request = {layer, urgent, int32_t(rows), int32_t(routing.pairs()), entries};
    box.post();
  });
}

// With a refiner, this thread does the CPU worker's part itself.
void join(Stream& stream, Mailbox& box, Refiner* refiner, Array activation_array, Array out_array) {
  const int64_t rows = out_array.shape(0), top_k = box.shape.top_k, width = box.shape.width, hidden = box.shape.hidden;
  Operands operands;
  operands.keep(py::make_tuple(&box, refiner));
  float* activations = operands.out<float>(activation_array, "activations", {rows, top_k, width});
  float* out = operands.out<float>(out_array, "out", {rows, hidden});
  operands.launch(stream, [=, &stream, &box] {
    if (box.request->rows != rows) throw std::invalid_argument("join must follow a select of the same rows");
    if (refiner) refiner->drain();
    box.await_answer(stream.pool.patience());
    stream.pool.run(rows, [&](int64_t row, int) {
      for (int64_t pair = row * top_k; pair < (row + 1) * top_k; ++pair) {
        const Record& record = box.records[pair];
        for (int entry = record.first; entry < record.first + record.count; ++entry)
          activations[pair * width + box.neurons[entry]] = box.activations[entry];
      }
      std::copy_n(box.outputs + row * hidden, hidden, out + row * hidden);
    });
  });
}

}  // namespace

void bind_arbiter(py::module_& module) {
  module.def("score_neurons", &score_neurons);
  module.def("averaged_thresholds", &averaged_thresholds);
  module.def("judge_experts", &judge_experts);
  module.def("select", &select);
  module.def("join", &join);
}

}  // namespace rapidmoe
