// Launches the kernels that read and write several residual streams. `DenseOps` says what each one computes.
#include <algorithm>
#include <cmath>

#include "operands.hpp"

namespace rapidmoe {
namespace {

constexpr int kMaxStreams = 8;  // This mirrors MAX_STREAMS in kernels/streams.py.
// A task of a hyper-connection's projection takes this many rows and logits, whose weights then stay in L2.
constexpr int kProjectedRowsPerTask = 8;
constexpr int kLogitsPerTask = 4;
constexpr int64_t kGateCost = 4;  // An element that takes a sigmoid counts as this many.

// Describes the residual streams [rows, count, width].
struct Streams {
  const float* values;
  int64_t rows, count, width;

  Streams(Operands& operands, Array array) : rows(array.shape(0)), count(array.shape(1)), width(array.shape(2)) {
    require(count >= 1 && count <= kMaxStreams, "there must be from 1 to 8 streams");
    values = operands.in<float>(array, "streams", {rows, count, width});
  }

  int64_t row_width() const { return count * width; }
  const float* row(int64_t index) const { return values + index * row_width(); }

  // Writes the sum of the streams that lie side by side from `first` on, each times its weight.
  void sum(const Kernels& kernels, const float* first, const float* weights, float* out) const {
    const float* terms[kMaxStreams];
    for (int i = 0; i < count; ++i) terms[i] = first + i * width;
    kernels.weighted_sum(terms, weights, count, width, out);
  }
};

float logistic(float x) { return 1 / (1 + std::exp(-x)); }

// Writes out [rows, logits] = each row of all the streams . projection.
//
// A step of a few rows waits for the weights, so it gives each logit its own task, to have more threads read them. The
// bits of `dots` do not depend on that.
void project_streams(Stream& stream, const Streams& streams, const float* projection, int logits, float* out) {
  const int logits_per_task = streams.rows < kProjectedRowsPerTask ? 1 : kLogitsPerTask;
  const int logit_tasks = (logits + logits_per_task - 1) / logits_per_task;
  const int64_t row_tasks = (streams.rows + kProjectedRowsPerTask - 1) / kProjectedRowsPerTask;
  const int64_t width = streams.row_width();
  stream.pool.run(row_tasks * logit_tasks, [&](int64_t task, int) {
    const int first_logit = task % logit_tasks * logits_per_task;
    const int count = std::min(logits_per_task, logits - first_logit);
    const int64_t first_row = task / logit_tasks * kProjectedRowsPerTask;
    for (int64_t row = first_row; row < std::min(streams.rows, first_row + kProjectedRowsPerTask); ++row)
      stream.kernels.dots(streams.row(row), projection + first_logit * width, count, width,
                          out + row * logits + first_logit);
  });
}

// Divides `count` values that lie `stride` apart by their sum plus eps.
void divide_by_sum(float* values, int count, int stride, float eps) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += values[i * stride];
  const float inverse = 1 / (sum + eps);
  for (int i = 0; i < count; ++i) values[i * stride] *= inverse;
}

// Turns logits [count, count] into a mix whose rows and columns each sum to about 1.
void sinkhorn(const float* logits, int count, int rounds, float eps, float* mix) {
  for (int first = 0; first < count * count; first += count) {
    const float largest = *std::max_element(logits + first, logits + first + count);
    for (int i = first; i < first + count; ++i) mix[i] = std::exp(logits[i] - largest);
    divide_by_sum(mix + first, count, 1, 0);
    for (int i = first; i < first + count; ++i) mix[i] += eps;
  }
  for (int column = 0; column < count; ++column) divide_by_sum(mix + column, count, count, eps);
  for (int round = 1; round < rounds; ++round) {
    for (int row = 0; row < count; ++row) divide_by_sum(mix + row * count, count, 1, eps);
    for (int column = 0; column < count; ++column) divide_by_sum(mix + column, count, count, eps);
  }
}

// Writes a block's input x, its write weights and its mix. The head has only the first.
void hyper_connect(Stream& stream, Array streams_array, Array projection_array, Array scale_array, Array bias_array,
                   Array norm_array, float norm_eps, float eps, int sinkhorn_rounds, Array x_array,
                   OptionalArray write_array, OptionalArray mix_array) {
  require(write_array.has_value() == mix_array.has_value(), "write weights and a mix must come together");
  Operands operands;
  const Streams streams(operands, streams_array);
  const int64_t rows = streams.rows;
  const int count = streams.count;
  const int64_t width = streams.width;
  const bool writes = write_array.has_value();
  const int logit_count = writes ? (2 + count) * count : count;
  const float* projection = operands.weights<float>(projection_array, "projection", {logit_count, count * width});
  const float* scales = operands.in<float>(scale_array, "scales", {writes ? 3 : 1});
  const float* bias = operands.in<float>(bias_array, "bias", {logit_count});
  const float* norm = operands.in<float>(norm_array, "norm", {width});
  float* x = operands.out<float>(x_array, "x", {rows, width});
  float* write_weights = writes ? operands.out<float>(*write_array, "write weights", {rows, count}) : nullptr;
  float* mix = writes ? operands.out<float>(*mix_array, "mix", {rows, count, count}) : nullptr;
  operands.launch(stream, [=, &stream] {
    const Kernels& kernels = stream.kernels;
    float* projected = stream.floats.reserve(rows * logit_count);
    project_streams(stream, streams, projection, logit_count, projected);
    stream.pool.run(rows, [&](int64_t row, int thread) {
      // The norm before the projection has no weights, so it is one factor that can be applied afterwards.
      float squares;
      kernels.dots(streams.row(row), streams.row(row), 1, streams.row_width(), &squares);
      const float inverse_rms = 1 / std::sqrt(squares / float(streams.row_width()) + norm_eps);
      float* logits = projected + row * logit_count;
      for (int i = 0; i < logit_count; ++i) {
        const int group = std::min(i / count, 2);
        logits[i] = logits[i] * inverse_rms * scales[group] + bias[i];
      }

      float read_weights[kMaxStreams];
      for (int i = 0; i < count; ++i) read_weights[i] = logistic(logits[i]) + eps;
      float* sum = stream.pool.scratch<float>(thread, width);
      streams.sum(kernels, streams.row(row), read_weights, sum);
      kernels.rms_norm(sum, norm, norm_eps, width, x + row * width);
      if (!writes) return;
      for (int i = 0; i < count; ++i) write_weights[row * count + i] = 2 * logistic(logits[count + i]);
      sinkhorn(logits + 2 * count, count, sinkhorn_rounds, eps, mix + row * count * count);
    });
  });
}

// Writes silu of the first columns of scale * x to `low_rank`, and twice the sigmoid of the others to the weights.
void stream_gates(Stream& stream, Array x_array, float scale, Array low_rank_array, Array write_array) {
  const int64_t rows = x_array.shape(0);
  const int64_t rank = low_rank_array.shape(1);
  const int64_t count = write_array.shape(1);
  Operands operands;
  const StridedRows x = operands.rows(x_array, "x", {rows, rank + count});
  float* low_rank = operands.out<float>(low_rank_array, "low rank", {rows, rank});
  float* write_weights = operands.out<float>(write_array, "write weights", {rows, count});
  operands.launch(stream, [=, &stream] {
    const int64_t rows_per_task = 1 + kElementsPerTask / (kGateCost * rank + 1);
    stream.pool.run_ranges(rows, rows_per_task, [&](int64_t first, int64_t end, int thread) {
      float* scaled = stream.pool.scratch<float>(thread, rank + count);
      for (int64_t row = first; row < end; ++row) {
        const float* input = x[row];
        stream.kernels.weighted_sum(&input, &scale, 1, rank + count, scaled);
        stream.kernels.sigmoid_gate(scaled, scaled, rank, low_rank + row * rank);
        for (int64_t i = 0; i < count; ++i) write_weights[row * count + i] = 2 * logistic(scaled[rank + i]);
      }
    });
  });
}

// Writes the mean of the streams, after multiplying them by the sigmoid of any gates.
void average_streams(Stream& stream, Array streams_array, OptionalArray gate_array, Array out_array) {
  Operands operands;
  const Streams streams(operands, streams_array);
  const int64_t rows = streams.rows;
  const float* gates =
      gate_array ? operands.in<float>(*gate_array, "gates", {rows, streams.count, streams.width}) : nullptr;
  float* out = operands.out<float>(out_array, "out", {rows, streams.width});
  operands.launch(stream, [=, &stream] {
    float weights[kMaxStreams];
    std::fill_n(weights, streams.count, 1 / float(streams.count));
    stream.pool.run(rows, [&](int64_t row, int thread) {
      const float* values = streams.row(row);
      if (gates) {
        float* gated = stream.pool.scratch<float>(thread, streams.row_width());
        stream.kernels.sigmoid_gate(values, gates + row * streams.row_width(), streams.row_width(), gated);
        values = gated;
      }
      streams.sum(stream.kernels, values, weights, out + row * streams.width);
    });
  });
}

// Writes each new stream as one weighted sum: of y, and of either all the old streams or, without a mix, its own.
void write_streams(Stream& stream, Array streams_array, Array y_array, Array weight_array, OptionalArray mix_array,
                   float scale, Array out_array) {
  Operands operands;
  const Streams streams(operands, streams_array);
  const int64_t rows = streams.rows;
  const int64_t count = streams.count;
  const int64_t width = streams.width;
  const StridedRows y = operands.rows(y_array, "y", {rows, width});
  const float* weights = operands.in<float>(weight_array, "weights", {rows, count});
  const float* mix = mix_array ? operands.in<float>(*mix_array, "mix", {rows, count, count}) : nullptr;
  float* out = operands.out<float>(out_array, "out", {rows, count, width});
  operands.launch(stream, [=, &stream] {
    const int sources = mix ? count : 1;
    for_each_row(stream, rows * count, sources * width, [&](int64_t index) {
      const int64_t row = index / count;
      const int64_t target = index % count;
      const float* terms[kMaxStreams + 1];
      float factors[kMaxStreams + 1];
      for (int i = 0; i < sources; ++i) {
        terms[i] = streams.row(row) + (mix ? i : target) * width;
        factors[i] = mix ? mix[(row * count + i) * count + target] : 1;
      }
      terms[sources] = y[row];
      factors[sources] = scale * weights[index];
      stream.kernels.weighted_sum(terms, factors, sources + 1, width, out + index * width);
    });
  });
}

}  // namespace

void bind_streams(py::module_& module) {
  module.def("hyper_connect", &hyper_connect, py::arg("stream"), py::arg("streams"), py::arg("projection"),
             py::arg("scales"), py::arg("bias"), py::arg("norm"), py::arg("norm_eps"), py::arg("eps"),
             py::arg("sinkhorn_rounds"), py::arg("x"), py::arg("write_weights"), py::arg("mix"));
  module.def("stream_gates", &stream_gates);
  module.def("average_streams", &average_streams);
  module.def("write_streams", &write_streams);
}

}  // namespace rapidmoe
