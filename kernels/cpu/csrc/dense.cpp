// Launches over plain rows: the Q8_0 linear layer, norms, sums and rotation.
#include <algorithm>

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

void linear(Stream& stream, Array x_array, Array panel_array, Array out_array) {
  const int64_t rows = x_array.shape(0), blocks = x_array.shape(1) / kBlock, groups = panel_array.shape(0);
  const int64_t width = blocks * kBlock, outputs = groups * kPanelRows;
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, width});
  const auto* panels =
      reinterpret_cast<const Panel*>(operands.in<uint8_t>(panel_array, "panels", {groups, blocks, sizeof(Panel)}));
  float* out = operands.out<float>(out_array, "out", {rows, outputs});
  operands.launch(stream, [=, &stream] {
    InputBlock* inputs = stream.input_blocks.reserve(rows * blocks);
    for_rows(stream, rows, width,
             [&](int64_t row) { stream.kernels.round_blocks(x + row * width, blocks, inputs + row * blocks); });
    // Consecutive tasks share a band of input rows that fits L2, and stream the weights past it.
    const int64_t band = std::max<int64_t>(8, 131072 / (width + 1) / 8 * 8), bands = (rows + band - 1) / band;
    stream.pool.run(bands * groups, [&](int64_t task, int) {
      const int64_t row = task / groups * band, group = task % groups;
      stream.kernels.linear(panels + group * blocks, inputs + row * blocks, blocks, std::min(band, rows - row),
                            out + row * outputs + group * kPanelRows, outputs);
    });
  });
}

void rms_norm(Stream& stream, Array x_array, Array weight_array, float eps, Array out_array) {
  const int64_t rows = x_array.shape(0), width = x_array.shape(1);
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, width});
  const float* weight = operands.in<float>(weight_array, "weight", {width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_rows(stream, rows, width,
             [&](int64_t row) { stream.kernels.rms_norm(x + row * width, weight, eps, width, out + row * width); });
  });
}

void add(Stream& stream, Array x_array, Array y_array, float scale, Array out_array) {
  const int64_t rows = x_array.shape(0), width = x_array.shape(1);
  Operands operands;
  const float* x = operands.in<float>(x_array, "x", {rows, width});
  const float* y = operands.in<float>(y_array, "y", {rows, width});
  float* out = operands.out<float>(out_array, "out", {rows, width});
  operands.launch(stream, [=, &stream] {
    for_rows(stream, rows, width, [&](int64_t row) {
      stream.kernels.add_scaled(x + row * width, y + row * width, scale, width, out + row * width);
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
  module.attr("PANEL_ROWS") = kPanelRows;
  module.def("linear", &linear);
  module.def("rms_norm", &rms_norm);
  module.def("add", &add);
  module.def("rotate", &rotate);
}

}  // namespace rapidmoe
