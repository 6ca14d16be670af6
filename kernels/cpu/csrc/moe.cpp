// Defines the launches for the device's side of an MoE layer, which are the kept neurons, the bases and the biases.
#include <pybind11/stl.h>

#include <algorithm>

#include "routing.hpp"

namespace rapidmoe {
namespace {

// Makes one record for each routed expert. It has all of the expert's neurons, or none if its weight is 0.
template <class Experts>
Selection select_all(const Routing& routing, const Experts& base, std::vector<Record>& records) {
  routing.check(base.experts);
  records.resize(routing.pairs());
  for (int pair = 0; pair < routing.pairs(); ++pair) {
    const float weight = routing.weights[pair];
    records[pair] = {.row = int(pair / routing.top_k),
                     .expert = routing.experts[pair],
                     .weight = weight,
                     .threshold = 0,
                     .first = pair * base.width,
                     .count = weight == 0 ? 0 : base.width};
  }
  return {.rows = int(routing.rows), .records = records};
}

// Points to a layer's unquantized neurons.
struct KeptNeurons {
  int64_t count, hidden;
  const int32_t* owners;  // [count]: the expert of each
  const float* vectors;   // [count, 3, hidden]
  const float* biases;    // [count, 2]: those of gate and up, or null
  Activation activation;

  const float* gate_and_up(int64_t neuron) const { return vectors + 3 * neuron * hidden; }
  const float* down(int64_t neuron) const { return vectors + (3 * neuron + 2) * hidden; }
};

// Returns a kept neuron's activation times its expert's routing weight, or 0 if the row is not routed to that expert.
float kept_coefficient(const Kernels& kernels, const KeptNeurons& kept, int64_t neuron, const Routing& routing,
                       int64_t row, const float* x) {
  const int32_t* routed = routing.experts + row * routing.top_k;
  const int32_t* found = std::find(routed, routed + routing.top_k, kept.owners[neuron]);
  if (found == routed + routing.top_k) return 0;
  if (routing.rows == 1) prefetch_floats(kept.gate_and_up(neuron), 3 * kept.hidden);  // No other row has read it.
  float gate_and_up[2];
  float activated;
  kernels.dots(x + row * kept.hidden, kept.gate_and_up(neuron), 2, kept.hidden, gate_and_up);
  if (kept.biases) kernels.add_scaled(gate_and_up, kept.biases + 2 * neuron, 1, 2, gate_and_up);
  kernels.activate(gate_and_up, gate_and_up + 1, kept.activation, 1, &activated);
  return activated * routing.weights[found - routing.experts];
}

// Writes out [rows, hidden] = coefficients [rows, count] . the kept neurons' down vectors.
void sum_kept(Stream& stream, const KeptNeurons& kept, const float* coefficients, int64_t rows, float* out) {
  const int64_t strip_columns = rows > 1 ? kept.hidden : kRotationBlock;  // A single row is divided among the threads.
  const int64_t strips = (kept.hidden + strip_columns - 1) / strip_columns;
  stream.pool.run(rows * strips, [&](int64_t task, int) {
    const float* row_coefficients = coefficients + task / strips * kept.count;
    const int64_t column = task % strips * strip_columns;
    const int64_t columns = std::min(strip_columns, kept.hidden - column);
    float* sum = out + task / strips * kept.hidden + column;
    std::fill_n(sum, columns, 0.f);
    for (int64_t neuron = 0; neuron < kept.count; ++neuron)
      if (row_coefficients[neuron] != 0)
        stream.kernels.add_scaled(sum, kept.down(neuron) + column, row_coefficients[neuron], columns, sum);
  });
}

// Implements `ExpertOps.kept_neurons`: the output [rows, hidden] of a layer's unquantized neurons.
void kept_neurons(Stream& stream, Array x_array, Array expert_array, Array weight_array, Array owner_array,
                  Array vector_array, const std::optional<py::array>& bias_array, Activation activation,
                  Array out_array) {
  Operands operands;
  const Routing routing(operands, expert_array, weight_array);
  const int64_t rows = routing.rows;
  const int64_t hidden = x_array.shape(1);
  const int64_t count = owner_array.shape(0);
  require(hidden > 0, "the hidden size must be positive");
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const KeptNeurons kept{.count = count,
                         .hidden = hidden,
                         .owners = operands.in<int32_t>(owner_array, "owners", {count}),
                         .vectors = operands.in<float>(vector_array, "vectors", {count, 3, hidden}),
                         .biases = bias_array ? operands.in<float>(*bias_array, "biases", {count, 2}) : nullptr,
                         .activation = activation};
  float* out = operands.out<float>(out_array, "out", {rows, hidden});
  operands.launch(stream, [=, &stream] {
    float* coefficients = stream.floats.reserve(rows * count);
    stream.pool.run_ranges(rows * count, /*grain=*/8, [&](int64_t first, int64_t end, int) {
      for (int64_t at = first; at < end; ++at)
        coefficients[at] = kept_coefficient(stream.kernels, kept, at % count, routing, at / count, x);
    });
    sum_kept(stream, kept, coefficients, rows, out);
  });
}

// Writes gate and up [rows, top_k, width] of each row's routed experts. An expert of weight 0 gets zeros.
template <class Experts>
void base_gate_up(Stream& stream, Array x_array, Array expert_array, Array weight_array, const Experts& base,
                  Array gate_array, Array up_array) {
  Operands operands;
  operands.keep(py::cast(&base));
  const Routing routing(operands, expert_array, weight_array);
  require(routing.pairs() * base.width <= INT32_MAX, "too many rows for one launch");
  const float* x = operands.in<float>(x_array, "x", {routing.rows, base.hidden});
  float* gate = operands.out<float>(gate_array, "gate", {routing.rows, routing.top_k, base.width});
  float* up = operands.out<float>(up_array, "up", {routing.rows, routing.top_k, base.width});
  operands.launch(stream, [=, &stream, &base] {
    stream.passes.of(base).gate_up(base, select_all(routing, base, stream.records), x, gate, up);
    for (const Record& record : stream.records) {
      if (record.count > 0) continue;
      std::fill_n(gate + record.first, base.width, 0);
      std::fill_n(up + record.first, base.width, 0);
    }
  });
}

// Applies down to activations [rows, top_k, width], and writes each row's weighted sum to out [rows, hidden].
template <class Experts>
void base_down(Stream& stream, Array activation_array, Array expert_array, Array weight_array, const Experts& base,
               Array out_array) {
  Operands operands;
  operands.keep(py::cast(&base));
  const Routing routing(operands, expert_array, weight_array);
  require(routing.pairs() * base.width <= INT32_MAX, "too many rows for one launch");
  const float* activations =
      operands.in<float>(activation_array, "activations", {routing.rows, routing.top_k, base.width});
  float* out = operands.out<float>(out_array, "out", {routing.rows, base.hidden});
  operands.launch(stream, [=, &stream, &base] {
    stream.passes.of(base).down(base, select_all(routing, base, stream.records), activations, out);
  });
}

// Writes gate and up [rows, top_k, width] plus each routed expert's biases, which are [experts, 2, width].
void add_gate_up_biases(Stream& stream, Array gate_array, Array up_array, Array expert_array, Array weight_array,
                        Array bias_array, Array gate_out_array, Array up_out_array) {
  Operands operands;
  const Routing routing(operands, expert_array, weight_array);
  const int64_t experts = bias_array.shape(0);
  const int64_t width = bias_array.shape(2);
  const float* gate = operands.in<float>(gate_array, "gate", {routing.rows, routing.top_k, width});
  const float* up = operands.in<float>(up_array, "up", {routing.rows, routing.top_k, width});
  const float* biases = operands.in<float>(bias_array, "biases", {experts, 2, width});
  float* gate_out = operands.out<float>(gate_out_array, "biased gate", {routing.rows, routing.top_k, width});
  float* up_out = operands.out<float>(up_out_array, "biased up", {routing.rows, routing.top_k, width});
  operands.launch(stream, [=, &stream] {
    routing.check(experts);
    for_each_row(stream, routing.pairs(), 2 * width, [&](int64_t pair) {
      const int64_t start = pair * width;
      const float* gate_biases = biases + 2 * width * routing.experts[pair];
      stream.kernels.add_scaled(gate + start, gate_biases, 1, width, gate_out + start);
      stream.kernels.add_scaled(up + start, gate_biases + width, 1, width, up_out + start);
    });
  });
}

// Writes x [rows, hidden] plus the weighted sum of each row's experts' biases, which are [experts, hidden].
void add_down_biases(Stream& stream, Array x_array, Array expert_array, Array weight_array, Array bias_array,
                     Array out_array) {
  Operands operands;
  const Routing routing(operands, expert_array, weight_array);
  const int64_t experts = bias_array.shape(0);
  const int64_t hidden = bias_array.shape(1);
  const float* x = operands.in<float>(x_array, "x", {routing.rows, hidden});
  const float* biases = operands.in<float>(bias_array, "biases", {experts, hidden});
  float* out = operands.out<float>(out_array, "out", {routing.rows, hidden});
  operands.launch(stream, [=, &stream] {
    routing.check(experts);
    for_each_row(stream, routing.rows, routing.top_k * hidden, [&](int64_t row) {
      float* sum = out + row * hidden;
      std::copy_n(x + row * hidden, hidden, sum);
      for (int64_t pair = row * routing.top_k; pair < (row + 1) * routing.top_k; ++pair)
        stream.kernels.add_scaled(sum, biases + routing.experts[pair] * hidden, routing.weights[pair], hidden, sum);
    });
  });
}

}  // namespace

void bind_moe(py::module_& module) {
  module.def("kept_neurons", &kept_neurons);
  module.def("add_gate_up_biases", &add_gate_up_biases);
  module.def("add_down_biases", &add_down_biases);
  module.def("base_gate_up", &base_gate_up<CodedExperts>);
  module.def("base_gate_up", &base_gate_up<BlockExperts>);
  module.def("base_down", &base_down<CodedExperts>);
  module.def("base_down", &base_down<BlockExperts>);
}

}  // namespace rapidmoe
