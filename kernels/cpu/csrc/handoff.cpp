// Defines the launches that post requests to the mailbox and take their answers. `CpuChannel` (kernels/device.py) says
// what each does.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "refiner.hpp"
#include "routing.hpp"

namespace rapidmoe {
namespace {

// Lists all `width` neurons of an expert if its score reaches the threshold, and otherwise none.
Chosen choose_whole(float score, const float* gate, const float* up, int width, float threshold, NeuronList out) {
  const int count = score >= threshold ? width : 0;
  std::iota(out.neurons, out.neurons + count, 0);
  std::fill_n(out.depths, count, kFirstStageOfAll);
  std::copy_n(gate, count, out.gate);
  std::copy_n(up, count, out.up);
  return {.neurons = count, .cost = count * kNeuronCost};
}

// Posts a request to refine. Each row has its own range of the tray's entries, so rows are written in parallel.
void select(Stream& stream, Tray& tray, int layer, bool urgent, Array x_array, Array expert_array, Array weight_array,
            Array gate_array, Array up_array, Array score_array, Array threshold_array, int stages, float vector_gain,
            Array refined_array) {
  Operands operands;
  operands.keep(py::cast(&tray));
  const Routing routing(operands, expert_array, weight_array);
  const int64_t rows = routing.rows;
  const int64_t top_k = tray.shape.top_k;
  const int64_t width = tray.shape.width;
  const int64_t hidden = tray.shape.hidden;
  require(rows <= tray.shape.rows && routing.top_k == top_k, "the step does not fit the mailbox");
  const bool whole_experts = score_array.ndim() == 2;
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const float* gate = operands.in<float>(gate_array, "gate", {rows, top_k, width});
  const float* up = operands.in<float>(up_array, "up", {rows, top_k, width});
  const float* scores = whole_experts ? operands.in<float>(score_array, "scores", {rows, top_k})
                                      : operands.in<float>(score_array, "scores", {rows, top_k, kNeuronVectors, width});
  const float* thresholds = operands.in<float>(threshold_array, "thresholds", {rows});
  int32_t* refined = operands.out<int32_t>(refined_array, "refined", {rows});
  const auto choose = [=, &stream](int64_t pair, float threshold, NeuronList out) -> Chosen {
    const int64_t start = pair * width;
    if (routing.weights[pair] == 0) return {};
    if (whole_experts) return choose_whole(scores[pair], gate + start, up + start, width, threshold, out);
    return stream.kernels.choose_neurons(scores + kNeuronVectors * start, gate + start, up + start, width, threshold,
                                         stages, out);
  };
  operands.launch(stream, [=, &stream, &tray] {
    stream.pool.run(rows, [&](int64_t row, int) {
      int32_t first = row * top_k * width;
      for (int64_t pair = row * top_k; pair < (row + 1) * top_k; ++pair) {
        const NeuronList out{.neurons = tray.neurons + first,
                             .depths = tray.depths + first,
                             .gate = tray.gate + first,
                             .up = tray.up + first};
        const auto [count, cost] = choose(pair, thresholds[row], out);
        tray.records[pair] = {.row = int32_t(row),
                              .expert = routing.experts[pair],
                              .weight = routing.weights[pair],
                              .threshold = 0,
                              .first = first,
                              .count = count};
        first += count;
        refined[row] += cost;
      }
      std::copy_n(x + row * hidden, hidden, tray.inputs + row * hidden);
    });
    *tray.request = {.layer = layer,
                     .urgent = urgent,
                     .rows = int32_t(rows),
                     .records = int32_t(routing.pairs()),
                     .entries = int32_t(routing.pairs() * width),
                     .vector_gain = vector_gain};
    tray.post();
  });
}

// Waits for a tray's answers, and adds up their outputs. With a refiner, this thread does the CPU worker's part itself.
void collect(Stream& stream, Tray& tray, Refiner* refiner, int64_t rows, float* out) {
  if (tray.request->rows != rows) throw std::invalid_argument("a join must follow a request of the same rows");
  if (refiner) refiner->drain();
  tray.await_answer(stream.pool.wait_policy());
  const int64_t hidden = tray.shape.hidden;
  stream.pool.run(rows, [&](int64_t row, int) {
    float* sum = out + row * hidden;
    std::copy_n(tray.outputs + row * hidden, hidden, sum);
    for (int slice = 1; slice < tray.shape.slices; ++slice)
      stream.kernels.add_scaled(sum, tray.outputs_of(slice) + row * hidden, 1, hidden, sum);
  });
}

// Takes the answer to `select`, and scatters the corrected activations back to their neurons.
void join(Stream& stream, Tray& tray, Refiner* refiner, Array activation_array, Array out_array) {
  const int64_t rows = out_array.shape(0);
  const int64_t top_k = tray.shape.top_k;
  const int64_t width = tray.shape.width;
  const int64_t hidden = tray.shape.hidden;
  Operands operands;
  operands.keep(py::make_tuple(&tray, refiner));
  float* activations = operands.out<float>(activation_array, "activations", {rows, top_k, width});
  float* out = operands.out<float>(out_array, "out", {rows, hidden});
  operands.launch(stream, [=, &stream, &tray] {
    collect(stream, tray, refiner, rows, out);
    stream.pool.run(rows, [&](int64_t row, int) {
      for (int64_t pair = row * top_k; pair < (row + 1) * top_k; ++pair) {
        const Record& record = tray.records[pair];
        for (int entry = record.first; entry < record.first + record.count; ++entry)
          activations[pair * width + tray.neurons[entry]] = tray.activations[entry];
      }
    });
  });
}

// Replaces each routed expert by its slot in the expert cache. One whose slot is -1 gets slot 0 and weight 0.
void look_up(Stream& stream, Array expert_array, Array weight_array, Array table_array, Array slot_array,
             Array hit_weight_array) {
  Operands operands;
  const Routing routing(operands, expert_array, weight_array);
  const int64_t experts = table_array.shape(0);
  const int32_t* table = operands.in<int32_t>(table_array, "slot table", {experts});
  int32_t* slots = operands.out<int32_t>(slot_array, "slots", {routing.rows, routing.top_k});
  float* weights = operands.out<float>(hit_weight_array, "weights", {routing.rows, routing.top_k});
  operands.launch(stream, [=] {
    routing.check(experts);
    for (int64_t pair = 0; pair < routing.pairs(); ++pair) {
      const int32_t slot = table[routing.experts[pair]];
      slots[pair] = std::max(slot, 0);
      weights[pair] = slot < 0 ? 0 : routing.weights[pair];
    }
  });
}

// Posts a request for misses. It has a record for every routed expert, in which a hit gets weight 0. The limits are
// thresholds for vectors [rows], or the weights of the experts to refine whole [rows, top_k]. The routing is also
// copied to the `noted` arrays, for the expert cache.
void send_misses(Stream& stream, Tray& tray, int layer, bool urgent, Array x_array, Array expert_array,
                 Array weight_array, Array table_array, Array limit_array, Array noted_expert_array,
                 Array noted_weight_array) {
  Operands operands;
  operands.keep(py::cast(&tray));
  const Routing routing(operands, expert_array, weight_array);
  const int64_t rows = routing.rows;
  const int64_t top_k = routing.top_k;
  const int64_t hidden = tray.shape.hidden;
  const int64_t experts = table_array.shape(0);
  require(rows <= tray.shape.rows && top_k == tray.shape.top_k, "the step does not fit the mailbox");
  const bool whole_experts = limit_array.ndim() == 2;
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const int32_t* table = operands.in<int32_t>(table_array, "slot table", {experts});
  const float* limits = whole_experts ? operands.in<float>(limit_array, "critical weights", {rows, top_k})
                                      : operands.in<float>(limit_array, "thresholds", {rows});
  int32_t* noted_experts = operands.out<int32_t>(noted_expert_array, "noted experts", {rows, top_k});
  float* noted_weights = operands.out<float>(noted_weight_array, "noted weights", {rows, top_k});
  const auto threshold_of = [=](int64_t row, int64_t pair) -> float {
    if (!whole_experts) return limits[row];
    const bool critical = limits[pair] != 0;
    return critical ? 0 : INFINITY;
  };
  operands.launch(stream, [=, &stream, &tray] {
    routing.check(experts);
    stream.pool.run(rows, [&](int64_t row, int) {
      std::copy_n(x + row * hidden, hidden, tray.inputs + row * hidden);
      for (int64_t pair = row * top_k; pair < (row + 1) * top_k; ++pair) {
        const int32_t expert = routing.experts[pair];
        const float weight = routing.weights[pair];
        noted_experts[pair] = expert;
        noted_weights[pair] = weight;
        tray.records[pair] = {.row = int32_t(row),
                              .expert = expert,
                              .weight = table[expert] < 0 ? weight : 0,
                              .threshold = threshold_of(row, pair),
                              .first = 0,
                              .count = 0};
      }
    });
    *tray.request = {
        .layer = layer, .urgent = urgent, .rows = int32_t(rows), .records = int32_t(routing.pairs()), .entries = 0};
    tray.post();
  });
}

// Takes the answer to `send_misses`, and adds up the cost of what was refined for it.
void join_misses(Stream& stream, Tray& tray, Refiner* refiner, Array refined_array, Array out_array) {
  const int64_t rows = out_array.shape(0);
  Operands operands;
  operands.keep(py::make_tuple(&tray, refiner));
  int32_t* refined = operands.out<int32_t>(refined_array, "refined", {rows});
  float* out = operands.out<float>(out_array, "out", {rows, tray.shape.hidden});
  operands.launch(stream, [=, &stream, &tray] {
    collect(stream, tray, refiner, rows, out);
    for (int slice = 0; slice < tray.shape.slices; ++slice)
      for (int64_t row = 0; row < rows; ++row) refined[row] += tray.refined_by(slice)[row];
  });
}

}  // namespace

void bind_handoff(py::module_& module) {
  module.def("select", &select);
  module.def("join", &join);
  module.def("look_up", &look_up);
  module.def("send_misses", &send_misses);
  module.def("join_misses", &join_misses);
}

}  // namespace rapidmoe
