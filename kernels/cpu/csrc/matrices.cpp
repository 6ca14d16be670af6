// Binds the quantized matrices that Python holds, and the linear layer over them.
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "operands.hpp"

namespace rapidmoe {
namespace {

using namespace py::literals;

constexpr int64_t kBandInputs = 131072;  // Once rounded, this many inputs fit in L2.

// Keeps alive the arrays that a `BlockMatrices` points into.
struct HeldMatrices {
  BlockMatrices matrices;
  py::array panels;
  std::optional<py::array> table;
};

// Checks a stack of matrices that Python has laid out in panels, and points to it. `type_id` is the type's number in
// GGUF, and `table_array` is its lookup table if it has one.
HeldMatrices hold_matrices(int type_id, int rows, int columns, Array panel_array,
                           const std::optional<py::array>& table_array) {
  const QuantType& type = quant_type(type_id);
  require(rows > 0 && columns > 0, "a matrix must have rows and columns");
  require(table_array.has_value() == (type.table_words > 0), "a type takes a lookup table only if it has one");
  const int count = panel_array.shape(0);
  const int panels = (rows + kPanelRows - 1) / kPanelRows;
  const int blocks = type.row_blocks(columns);
  Operands operands;
  const BlockMatrices matrices{
      .type = type,
      .count = count,
      .rows = rows,
      .columns = columns,
      .panels = panels,
      .blocks = blocks,
      .bytes = operands.in<uint8_t>(panel_array, "panels", {count, panels, blocks, kPanelRows * type.block_bytes}),
      .table = table_array ? operands.in<uint32_t>(*table_array, "table", {type.table_words}) : nullptr,
  };
  return {.matrices = matrices, .panels = panel_array, .table = table_array};
}

// Checks that three stacks of matrices make up a layer's experts. The result points into them.
BlockExperts block_experts(const HeldMatrices& gate, const HeldMatrices& up, const HeldMatrices& down) {
  const int experts = gate.matrices.count;
  const int width = gate.matrices.rows;
  const int hidden = gate.matrices.columns;
  const auto has_shape = [&](const BlockMatrices& matrices, int rows, int columns) {
    return matrices.count == experts && matrices.rows == rows && matrices.columns == columns;
  };
  require(hidden % kSuperblock == 0, "the hidden size must be a multiple of 256");
  require(has_shape(up.matrices, width, hidden) && has_shape(down.matrices, hidden, width),
          "up must have the shape of gate, and down its transpose");
  return {
      .experts = experts,
      .width = width,
      .hidden = hidden,
      .gate = gate.matrices,
      .up = up.matrices,
      .down = down.matrices,
  };
}

// Multiplies x [rows, heads, columns] by a matrix whose rows are divided equally among the heads. A row of `out` has
// room for whole panels.
void linear(Stream& stream, Array x_array, const HeldMatrices& held, Array out_array) {
  const BlockMatrices matrix = held.matrices;
  const int64_t rows = x_array.shape(0);
  const int64_t heads = x_array.shape(1);
  const int64_t panels = matrix.panels;
  const int64_t outputs = panels * kPanelRows;
  require(heads == 1 || (heads > 0 && matrix.rows % (heads * kPanelRows) == 0),
          "each head's outputs must be a multiple of 16");

  Operands operands;
  const StridedRows x = operands.rows(x_array, "x", {rows, heads, matrix.columns});
  operands.weights<uint8_t>(held.panels, "panels", {1, panels, matrix.blocks, kPanelRows * matrix.type.block_bytes});
  if (held.table) operands.keep(*held.table);
  float* out = operands.out<float>(out_array, "out", {rows, outputs});

  operands.launch(stream, [=, &stream] {
    RoundedRows& inputs = stream.linear_inputs;  // [head][row]
    inputs.resize(matrix, heads * rows);
    for_each_row(stream, heads * rows, matrix.columns, [&](int64_t input) {
      inputs.round(stream.kernels, input, x[input % rows] + input / rows * matrix.columns);
    });

    // Consecutive tasks share a band of input rows that stays in L2, and stream the weights past it.
    const int64_t band_rows = std::max<int64_t>(8, kBandInputs / (matrix.columns + 1) / 8 * 8);
    const int64_t bands = (rows + band_rows - 1) / band_rows;
    const MultiplyPanel multiply = stream.kernels.multiply_panel[matrix.type.index];
    stream.pool.run(bands * panels, [&](int64_t task, int) {
      const int64_t first_row = task / panels * band_rows;
      const int64_t panel = task % panels;
      const int64_t head = panel * heads / panels;
      multiply(matrix, matrix.panel(0, panel), inputs.addresses(head * rows + first_row),
               std::min(band_rows, rows - first_row), out + first_row * outputs + panel * kPanelRows, outputs);
    });
  });
}

}  // namespace

void bind_matrices(py::module_& module) {
  module.attr("PANEL_ROWS") = kPanelRows;

  py::class_<QuantType>(module, "QuantType")
      .def_readonly("id", &QuantType::id)
      .def_readonly("block_weights", &QuantType::block_weights)
      .def_readonly("block_bytes", &QuantType::block_bytes)
      .def_readonly("table_words", &QuantType::table_words);
  module.def("quant_types", [] { return std::vector(quant_types().begin(), quant_types().end()); });

  py::class_<HeldMatrices>(module, "BlockMatrices")
      .def(py::init(&hold_matrices), "kind"_a, "rows"_a, "columns"_a, "panels"_a, "table"_a)
      .def_property_readonly("rows", [](const HeldMatrices& held) { return held.matrices.rows; });

  py::class_<BlockExperts>(module, "BlockExperts", py::dynamic_attr())
      .def(py::init(&block_experts), "gate"_a, "up"_a, "down"_a, py::keep_alive<1, 2>(), py::keep_alive<1, 3>(),
           py::keep_alive<1, 4>())
      .def_readonly("width", &BlockExperts::width)
      .def_readonly("hidden", &BlockExperts::hidden);

  module.def("linear", &linear);
}

}  // namespace rapidmoe
