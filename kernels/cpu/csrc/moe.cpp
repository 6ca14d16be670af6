// Launches for the GPU worker's side of an MoE layer: kept neurons and bases.
#include <algorithm>

#include "routing.hpp"

namespace rapidmoe {
namespace {

// One record per routed expert, with all its neurons; with none if its weight is 0.
template <class Experts>
Selection everything(const Routing& routing, const Experts& base, std::vector<Record>& records) {
  routing.check(base.experts);
  records.resize(routing.pairs());
  for (int pair = 0; pair < routing.pairs(); ++pair) {
    const float weight = routing.weights[pair];
    records[pair] = {int(pair / routing.top_k), routing.experts[pair],       weight, 0,
                     pair * base.width,         weight == 0 ? 0 : base.width};
  }
  return {int(routing.rows), records, nullptr};
}

void kept_neurons(Stream& stream, Array x_array, Array expert_array, Array weight_array, Array owner_array,
                  Array vector_array, Array out_array) {
  Operands operands;
  const Routing routing(operands, expert_array, weight_array);
  const int64_t rows = routing.rows, hidden = x_array.shape(1), count = owner_array.shape(0);
  require(hidden % kRotationBlock == 0, "the hidden size must be a multiple of 256");
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const int32_t* owners = operands.in<int32_t>(owner_array, "owners", {count});
  const float* vectors = operands.in<float>(vector_array, "vectors", {count, 3, hidden});
  float* out = operands.out<float>(out_array, "out", {rows, hidden});
  operands.launch(stream, [=, &stream] {
    const Kernels& kernels = stream.kernels;
    float* coefficients = stream.floats.reserve(rows * count);
    stream.pool.run_ranges(rows * count, 8, [&](int64_t first, int64_t last, int) {
      for (int64_t at = first; at < last; ++at) {
        const int32_t* routed = routing.experts + at / count * routing.top_k;
        const int32_t* slot = std::find(routed, routed + routing.top_k, owners[at % count]);
        coefficients[at] = 0;
        if (slot == routed + routing.top_k) continue;
        const float *input = x + at / count * hidden, *neuron = vectors + at % count * 3 * hidden;
        float gate_up[2];
        kernels.dots(input, neuron, 2, hidden, gate_up);
        kernels.activate(gate_up, gate_up + 1, 1, coefficients + at);
        coefficients[at] *= routing.weights[slot - routing.experts];
      }
    });
    const int64_t strip = rows > 1 ? hidden : kRotationBlock, strips = hidden / strip;
    stream.pool.run(rows * strips, [&](int64_t task, int) {
      const float* of_row = coefficients + task / strips * count;
      float* sum = out + task * strip;
      std::fill_n(sum, strip, 0.f);
      for (int64_t n = 0; n < count; ++n)
        if (of_row[n] != 0)
          kernels.add_scaled(sum, vectors + (3 * n + 2) * hidden + task % strips * strip, of_row[n], strip, sum);
    });
  });
}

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
    stream.passes.of(base).gate_up(base, everything(routing, base, stream.records), x, gate, up);
    for (const Record& record : stream.records)
      if (record.count == 0)
        std::fill_n(gate + record.first, base.width, 0), std::fill_n(up + record.first, base.width, 0);
  });
}

template <class Experts>
void base_down(Stream& stream, Array activation_array, Array expert_array, Array weight_array, const Experts& base,
               Array out_array) {
  Operands operands;
  operands.keep(py::cast(&base));
  const Routing routing(operands, expert_array, weight_array);
  require(routing.pairs() * base.width <= INT32_MAX, "too many rows for one launch");
  const float* h = operands.in<float>(activation_array, "activations", {routing.rows, routing.top_k, base.width});
  float* out = operands.out<float>(out_array, "out", {routing.rows, base.hidden});
  operands.launch(stream, [=, &stream, &base] {
    stream.passes.of(base).down(base, everything(routing, base, stream.records), h, out);
  });
}

}  // namespace

void bind_moe(py::module_& module) {
  module.def("kept_neurons", &kept_neurons);
  module.def("base_gate_up", &base_gate_up<CodedExperts>).def("base_gate_up", &base_gate_up<BlockExperts>);
  module.def("base_down", &base_down<CodedExperts>).def("base_down", &base_down<BlockExperts>);
}

}  // namespace rapidmoe
