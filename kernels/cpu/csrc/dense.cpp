// Launches over plain rows: norms, sums, activations and rotation.
#include <algorithm>
#include <cmath>

#include "operands.hpp"

namespace rapidmoe {
namespace {

// Calls body(row) for each, in tasks large enough to be worth another thread.
template <class Body>
void for_rows(Stream& stream, int64_t rows, int64_t width, const Body& body) {
  stream.pool.run_ranges(rows, 1 + 16384 / (width + 1), [&](int64_t first, int64_t last, int) {
    for (int64_t row = first; row < last; ++row) body(row);
  });
}

void rms_norm(Stream& stream, Array x_array, Array weight_array, float eps, Array out_array) {
  const int64_t rows = x_array.shape(0), heads = x_array.shape(1), width = x_array.shape(2);
  Operands operands;
  const StridedRows x = operands.rows(x_array, "x", {rows, heads, width});
  const float* weight = operands.in<float>(weight_array, "weight", {heads, width});
  float* out = operands.out<float>(out_array, "out", {rows, heads, width});
  operands.launch(stream, [=, &stream] {
    for_rows(stream, rows * heads, width, [&](int64_t at) {
      const int64_t column = at % heads * width;
      stream.kernels.rms_norm(x[at / heads] + column, weight + column, eps, width, out + at * width);
    });
  });
}

void add(Stream& stream, Array x_array, Array y_array, float scale, Array out_array) {
  const int64_t rows = x_array.shape(0), width = x_array.shape(1);
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, width});
  const StridedRows y = operands.rows(y_array, "y", {rows, width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_rows(stream, rows, width,
             [&](int64_t row) { stream.kernels.add_scaled(x + row * width, y[row], scale, width, out + row * width); });
  });
}

void gate(Stream& stream, Array y_array, Array x_array, Array vector_array, Array out_array) {
  const int64_t rows = x_array.shape(0), width = x_array.shape(1);
  Operands operands;
  const float* y = operands.in<float>(y_array, "y", {rows, width});
  const float* x = operands.in<float>(x_array, "x", {rows, width});
  const float* vector = operands.in<float>(vector_array, "vector", {width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_rows(stream, rows, width, [&](int64_t row) {
      float logit;
      stream.kernels.dots(x + row * width, vector, 1, width, &logit);
      const float share = 1 / (1 + std::exp(-logit));
      for (int64_t at = row * width; at < (row + 1) * width; ++at) out[at] = share * y[at];
    });
  });
}

void activate(Stream& stream, Array gate_array, Array up_array, float gain, Array out_array) {
  const int64_t rows = out_array.shape(0), width = out_array.shape(1);
  Operands operands;
  const StridedRows gate = operands.rows(gate_array, "gate", {rows, width});
  const StridedRows up = operands.rows(up_array, "up", {rows, width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_rows(stream, rows, 4 * width, [&](int64_t row) {
      stream.kernels.activate(gate[row], up[row], width, out + row * width);
      for (int64_t at = row * width; at < (row + 1) * width; ++at) out[at] *= gain;
    });
  });
}

void rotate(Stream& stream, Array x_array, Array sign_array, bool inverse, Array out_array) {
  const int64_t rows = x_array.shape(0), width = x_array.shape(1);
  require(width % kRotationBlock == 0, "a rotated row must be a multiple of 256 long");
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, width});
  const float* signs = operands.in<float>(sign_array, "signs", {width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_rows(stream, rows, width,
             [&](int64_t row) { stream.kernels.rotate(x + row * width, signs, inverse, width, out + row * width); });
  });
}

}  // namespace

void bind_dense(py::module_& module) {
  module.def("rms_norm", &rms_norm);
  module.def("add", &add);
  module.def("gate", &gate);
  module.def("activate", &activate);
  module.def("rotate", &rotate);
}

}  // namespace rapidmoe
