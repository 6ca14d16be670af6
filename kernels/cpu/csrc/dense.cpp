// Launches the kernels that work on one row of floats at a time: norms, sums, activations and rotation.
#include <algorithm>
#include <cmath>

#include "operands.hpp"

namespace rapidmoe {
namespace {

constexpr int64_t kActivationCost = 4;  // An element of `activate` counts as this many.

// Normalizes each head of x [rows, heads, width]. Every head has its own weights.
void rms_norm(Stream& stream, Array x_array, Array weight_array, float eps, Array out_array) {
  const int64_t rows = x_array.shape(0);
  const int64_t heads = x_array.shape(1);
  const int64_t width = x_array.shape(2);
  Operands operands;
  const StridedRows x = operands.rows(x_array, "x", {rows, heads, width});
  const float* weight = operands.in<float>(weight_array, "weight", {heads, width});
  float* out = operands.out<float>(out_array, "out", {rows, heads, width});
  operands.launch(stream, [=, &stream] {
    for_each_row(stream, rows * heads, width, [&](int64_t index) {
      const int64_t row = index / heads;
      const int64_t column = index % heads * width;
      stream.kernels.rms_norm(x[row] + column, weight + column, eps, width, out + index * width);
    });
  });
}

// Gives each row a mean of 0 and a variance of 1, and then applies the weight and the bias.
void layer_norm(Stream& stream, Array x_array, Array weight_array, Array bias_array, float eps, Array out_array) {
  const int64_t rows = x_array.shape(0);
  const int64_t width = x_array.shape(1);
  Operands operands;
  const StridedRows x = operands.rows(x_array, "x", {rows, width});
  const float* weight = operands.in<float>(weight_array, "weight", {width});
  const float* bias = operands.in<float>(bias_array, "bias", {width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_each_row(stream, rows, width,
                 [&](int64_t row) { stream.kernels.layer_norm(x[row], weight, bias, eps, width, out + row * width); });
  });
}

// Computes x + scale * y.
void add(Stream& stream, Array x_array, Array y_array, float scale, Array out_array) {
  const int64_t rows = x_array.shape(0);
  const int64_t width = x_array.shape(1);
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, width});
  const StridedRows y = operands.rows(y_array, "y", {rows, width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_each_row(stream, rows, width, [&](int64_t row) {
      stream.kernels.add_scaled(x + row * width, y[row], scale, width, out + row * width);
    });
  });
}

// Multiplies each row of y by the sigmoid of the dot product of `vector` with the same row of x.
void gate(Stream& stream, Array y_array, Array x_array, Array vector_array, Array out_array) {
  const int64_t rows = x_array.shape(0);
  const int64_t width = x_array.shape(1);
  Operands operands;
  const float* y = operands.in<float>(y_array, "y", {rows, width});
  const float* x = operands.in<float>(x_array, "x", {rows, width});
  const float* vector = operands.in<float>(vector_array, "vector", {width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_each_row(stream, rows, width, [&](int64_t row) {
      float logit;
      stream.kernels.dots(x + row * width, vector, 1, width, &logit);
      const float sigmoid = 1 / (1 + std::exp(-logit));
      for (int64_t i = row * width; i < (row + 1) * width; ++i) out[i] = sigmoid * y[i];
    });
  });
}

// Implements `DenseOps.similarity_gate`.
void similarity_gate(Stream& stream, Array y_array, Array query_array, Array key_array, Array out_array) {
  const int64_t rows = key_array.shape(0);
  const int64_t pairs = key_array.shape(1);
  const int64_t width = key_array.shape(2);
  Operands operands;
  const StridedRows y = operands.rows(y_array, "y", {rows, width});
  const float* queries = operands.in<float>(query_array, "queries", {rows, pairs, width});
  const float* keys = operands.in<float>(key_array, "keys", {rows, pairs, width});
  float* out = operands.out<float>(out_array, "out", {rows, pairs, width});
  operands.launch(stream, [=, &stream] {
    for_each_row(stream, rows * pairs, width, [&](int64_t pair) {
      float dot;
      stream.kernels.dots(queries + pair * width, keys + pair * width, 1, width, &dot);
      const float root = std::sqrt(std::max(std::abs(dot) / std::sqrt(float(width)), 1e-6f));
      const float sigmoid = 1 / (1 + std::exp(dot == 0 ? 0 : -std::copysign(root, dot)));
      const float* values = y[pair / pairs];
      for (int64_t i = 0; i < width; ++i) out[pair * width + i] = sigmoid * values[i];
    });
  });
}

// Computes `gain` times the activation of gate and up.
void activate(Stream& stream, Array gate_array, Array up_array, float gain, Activation activation, Array out_array) {
  const int64_t rows = out_array.shape(0);
  const int64_t width = out_array.shape(1);
  Operands operands;
  const StridedRows gate = operands.rows(gate_array, "gate", {rows, width});
  const StridedRows up = operands.rows(up_array, "up", {rows, width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_each_row(stream, rows, kActivationCost * width, [&](int64_t row) {
      stream.kernels.activate(gate[row], up[row], activation, width, out + row * width);
      for (int64_t i = row * width; i < (row + 1) * width; ++i) out[i] *= gain;
    });
  });
}

// Multiplies each row by `signs`, and then each block by a Hadamard matrix. `inverse` undoes that.
void rotate(Stream& stream, Array x_array, Array sign_array, bool inverse, Array out_array) {
  const int64_t rows = x_array.shape(0);
  const int64_t width = x_array.shape(1);
  require(width % kTailBlock == 0, "a rotated row must be a multiple of 64 long");
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, width});
  const float* signs = operands.in<float>(sign_array, "signs", {width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_each_row(stream, rows, width, [&](int64_t row) {
      stream.kernels.rotate(x + row * width, signs, inverse, width, out + row * width);
    });
  });
}

}  // namespace

void bind_dense(py::module_& module) {
  module.def("rms_norm", &rms_norm);
  module.def("layer_norm", &layer_norm);
  module.def("add", &add);
  module.def("gate", &gate);
  module.def("similarity_gate", &similarity_gate);
  module.def("activate", &activate);
  module.def("rotate", &rotate);
}

}  // namespace rapidmoe
