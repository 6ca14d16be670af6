// Launches for the GPU worker's side of an MoE layer: routing, kept neurons, bases, the arbiter and the join.
#include <algorithm>
#include <cmath>

#include "operands.hpp"
#include "refiner.hpp"

namespace rapidmoe {
namespace {

// Far beyond any real request: the launcher ends this process as soon as a peer dies.
constexpr double kAnswerTimeoutS = 120;

struct Routing {
  Routing(Operands& operands, Array expert_array, Array weight_array)
      : rows(expert_array.shape(0)),
        top_k(expert_array.shape(1)),
        experts(operands.in<int32_t>(expert_array, "experts", {rows, top_k})),
        weights(operands.in<float>(weight_array, "routing weights", {rows, top_k})) {}

  // One record per routed expert, with all its neurons.
  Selection everything(const CodedExperts& base, std::vector<Record>& records) const {
    records.resize(rows * top_k);
    for (int pair = 0; pair < rows * top_k; ++pair) {
      if (experts[pair] < 0 || experts[pair] >= base.experts) throw std::out_of_range("a routed expert does not exist");
      records[pair] = {RecordKind::refine, int(pair / top_k), experts[pair],
                       weights[pair],      pair * base.width, base.width};
    }
    return {int(rows), records, nullptr};
  }

  int64_t rows, top_k;
  const int32_t* experts;
  const float* weights;
};

// The top k of the router's logits, weighted by a softmax over those k.
void route(Stream& stream, Array x_array, Array router_array, Array expert_array, Array weight_array) {
  const int64_t rows = x_array.shape(0), hidden = x_array.shape(1);
  const int64_t count = router_array.shape(0), top_k = expert_array.shape(1);
  require(top_k >= 1 && top_k <= count, "top-k must be between 1 and the number of experts");
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const float* router = operands.in<float>(router_array, "router", {count, hidden});
  int32_t* experts = operands.out<int32_t>(expert_array, "experts", {rows, top_k});
  float* weights = operands.out<float>(weight_array, "routing weights", {rows, top_k});
  operands.launch(stream, [=, &stream] {
    float* logits = stream.floats.reserve(rows * count);
    stream.pool.run_ranges(rows * count, 8, [&](int64_t first, int64_t last, int) {
      for (int64_t at = first; at < last; ++at) {
        const float logit = stream.kernels.dot(x + at / count * hidden, router + at % count * hidden, hidden);
        logits[at] = std::isfinite(logit) ? logit : 0;  // the NaN in x is reported later; the experts must be real
      }
    });
    stream.pool.run_ranges(rows, 16, [&](int64_t first, int64_t last, int) {
      for (int64_t row = first; row < last; ++row) {
        float *scores = logits + row * count, *chosen = weights + row * top_k;
        const float top = *std::max_element(scores, scores + count);
        float sum = 0;
        for (int slot = 0; slot < top_k; ++slot) {
          float* best = std::max_element(scores, scores + count);
          experts[row * top_k + slot] = best - scores;
          sum += chosen[slot] = std::exp(*best - top);
          *best = -INFINITY;
        }
        for (int slot = 0; slot < top_k; ++slot) chosen[slot] /= sum;
      }
    });
  });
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
        const float gate = kernels.dot(input, neuron, hidden), up = kernels.dot(input, neuron + hidden, hidden);
        kernels.activate(&gate, &up, 1, coefficients + at);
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

void base_gate_up(Stream& stream, Array x_array, Array expert_array, Array weight_array, const CodedExperts& base,
                  Array gate_array, Array up_array) {
  Operands operands;
  operands.keep(py::cast(&base));
  const Routing routing(operands, expert_array, weight_array);
  require(routing.rows * routing.top_k * base.width <= INT32_MAX, "too many rows for one launch");
  const float* x = operands.in<float>(x_array, "x", {routing.rows, base.hidden});
  float* gate = operands.out<float>(gate_array, "gate", {routing.rows, routing.top_k, base.width});
  float* up = operands.out<float>(up_array, "up", {routing.rows, routing.top_k, base.width});
  operands.launch(stream, [=, &stream, &base] {
    stream.experts.gate_up(base, routing.everything(base, stream.records), x, gate, up);
  });
}

void base_down(Stream& stream, Array activation_array, Array expert_array, Array weight_array, const CodedExperts& base,
               Array out_array) {
  Operands operands;
  operands.keep(py::cast(&base));
  const Routing routing(operands, expert_array, weight_array);
  require(routing.rows * routing.top_k * base.width <= INT32_MAX, "too many rows for one launch");
  const float* h = operands.in<float>(activation_array, "activations", {routing.rows, routing.top_k, base.width});
  float* out = operands.out<float>(out_array, "out", {routing.rows, base.hidden});
  operands.launch(stream,
                  [=, &stream, &base] { stream.experts.down(base, routing.everything(base, stream.records), h, out); });
}

// The arbiter. Posts the neurons whose weight x |activation| reaches their row's threshold, adds their number to
// `refined`, and leaves `gain` x every rough activation in `activations`.
void select(Stream& stream, Mailbox& box, int layer, bool urgent, Array x_array, Array expert_array, Array weight_array,
            Array gate_array, Array up_array, Array threshold_array, float gain, Array refined_array,
            Array activation_array) {
  Operands operands;
  operands.keep(py::cast(&box));
  const Routing routing(operands, expert_array, weight_array);
  const int64_t rows = routing.rows, top_k = box.shape.top_k, width = box.shape.width, hidden = box.shape.hidden;
  require(rows <= box.shape.rows && routing.top_k == top_k, "the step does not fit the mailbox");
  const float* x = operands.in<float>(x_array, "x", {rows, hidden});
  const float* gate = operands.in<float>(gate_array, "gate", {rows, top_k, width});
  const float* up = operands.in<float>(up_array, "up", {rows, top_k, width});
  const float* thresholds = operands.in<float>(threshold_array, "thresholds", {rows});
  int32_t* refined = operands.out<int32_t>(refined_array, "refined", {rows});
  float* activations = operands.out<float>(activation_array, "activations", {rows, top_k, width});
  operands.launch(stream, [=, &stream, &box] {
    std::atomic<int32_t> entries{0};
    stream.pool.run(rows * top_k, [&](int64_t pair, int thread) {
      const int64_t row = pair / top_k, start = pair * width;
      const float weight = routing.weights[pair], threshold = thresholds[row];
      float* h = activations + start;
      stream.kernels.activate(gate + start, up + start, width, h);
      int32_t* chosen = stream.pool.scratch<int32_t>(thread, width);
      int32_t count = 0;
      for (int neuron = 0; neuron < width; ++neuron) {
        chosen[count] = neuron;
        count += weight * std::abs(h[neuron]) >= threshold;
      }
      for (int neuron = 0; neuron < width; ++neuron) h[neuron] *= gain;
      const int32_t first = entries.fetch_add(count, std::memory_order_relaxed);
      for (int i = 0; i < count; ++i) {
        box.neurons[first + i] = chosen[i];
        box.gate[first + i] = gate[start + chosen[i]];
        box.up[first + i] = up[start + chosen[i]];
      }
      box.records[pair] = {RecordKind::refine, int32_t(row), routing.experts[pair], weight, first, count};
      if (pair % top_k == 0) std::copy_n(x + row * hidden, hidden, box.inputs + row * hidden);
    });
    for (const Record& record : std::span(box.records, rows * top_k)) refined[record.row] += record.count;
    *box.request = {layer, urgent, int32_t(rows), int32_t(rows * top_k), entries};
    box.post();
  });
}

// Waits for the answer to `select`, puts the corrected activations in place and copies the residuals' output.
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
    box.await_answer(stream.pool.patience(), kAnswerTimeoutS);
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

void bind_moe(py::module_& module) {
  module.def("route", &route);
  module.def("kept_neurons", &kept_neurons);
  module.def("base_gate_up", &base_gate_up);
  module.def("base_down", &base_down);
  module.def("select", &select);
  module.def("join", &join);
}

}  // namespace rapidmoe
