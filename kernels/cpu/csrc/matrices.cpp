// Binds the quantized matrices that Python holds, and the linear layer over them.
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "operands.hpp"
#include "panels.hpp"

namespace rapidmoe {
namespace {

using namespace py::literals;

constexpr int64_t kBandInputs =
    131072;  // Once rounded, this many inputs fit in L2. Floats take twice the room or more.

// A task of `linear` takes up to this many panels, but fewer if a thread would then have too few tasks to share.
constexpr int64_t kMaxTaskPanels = 4;
constexpr int64_t kMinTasksPerThread = 16;

// Keeps alive the arrays that a `BlockMatrices` points into.
struct HeldMatrices {
  BlockMatrices matrices;
  py::array panels;
  std::optional<py::array> table;
};

// Checks the memory for a stack of matrices in panels, and points to it. `type_id` is the type's number in GGUF, and
// `table_array` is its lookup table if it has one.
HeldMatrices hold_matrices(int type_id, int rows, int columns, Array panel_array,
                           const std::optional<py::array>& table_array) {
  const QuantType& type = quant_type(type_id);
  require(rows > 0 && columns > 0, "a matrix must have rows and columns");
  require(table_array.has_value() == (type.table_words > 0), "a type takes a lookup table only if it has one");
  const int count = panel_array.shape(0);
  const int panels = panel_count(rows);
  const int blocks = type.row_blocks(columns);
  const int64_t panel_bytes = kPanelRows * (int64_t(blocks) * type.block_bytes + type.row_scale_bytes());
  Operands operands;
  uint32_t* words = operands.out<uint32_t>(panel_array, "panels", {count, panels, panel_bytes / 4});
  const BlockMatrices matrices{
      .type = type,
      .count = count,
      .rows = rows,
      .columns = columns,
      .panels = panels,
      .blocks = blocks,
      .panel_bytes = panel_bytes,
      .bytes = reinterpret_cast<uint8_t*>(words),
      .table = table_array ? operands.in<uint32_t>(*table_array, "table", {type.table_words}) : nullptr,
  };
  return {.matrices = matrices, .panels = panel_array, .table = table_array};
}

// Checks a plane [rows, blocks, items] that has `block_bytes` in each block. It may be a view of GGUF's own blocks.
Plane checked_plane(Array array, int64_t rows, int blocks, int block_bytes) {
  require(array.ndim() == 3 && array.shape(0) == rows && array.shape(1) == blocks &&
              array.shape(2) * array.itemsize() == block_bytes,
          "a plane does not have the matrix's shape");
  require(array.shape(2) <= 1 || array.strides(2) == array.itemsize(), "a block's words must be contiguous");
  return {
      .start = static_cast<uint8_t*>(const_cast<void*>(array.data())),
      .row_stride = array.strides(0),
      .block_stride = array.strides(1),
  };
}

// Checks the planes of `rows` rows of a matrix in the stack.
RowPlanes checked_planes(const BlockMatrices& matrices, int matrix, int64_t rows, Array words, Array scales) {
  if (matrix < 0 || matrix >= matrices.count) throw py::index_error("the stack has no such matrix");
  const QuantType& type = matrices.type;
  return {
      .words = checked_plane(words, rows, matrices.blocks, 4 * type.block_words()),
      .scales = type.has_row_scales ? checked_plane(scales, rows, 1, type.row_scale_bytes())
                                    : checked_plane(scales, rows, matrices.blocks, type.scale_bytes()),
  };
}

// Copies planes into a matrix of the stack, from `first_row` on.
void write_planes(const HeldMatrices& held, int matrix, int first_row, Array words, Array scales) {
  const int64_t rows = words.shape(0);
  const RowPlanes planes = checked_planes(held.matrices, matrix, rows, words, scales);
  if (first_row < 0 || first_row + rows > held.matrices.rows) throw py::index_error("the matrix has no such rows");
  py::gil_scoped_release released;
  write_rows(held.matrices, matrix, first_row, rows, planes);
}

// Copies the listed rows of a matrix of the stack out into planes.
void read_planes(const HeldMatrices& held, int matrix, const std::vector<int>& rows, Array words, Array scales) {
  RowPlanes planes = checked_planes(held.matrices, matrix, rows.size(), words, scales);
  require(words.writeable() && scales.writeable(), "the planes must be writable");
  for (const int row : rows) {
    if (row < 0 || row >= held.matrices.rows) throw py::index_error("the matrix has no such row");
    read_rows(held.matrices, matrix, row, 1, planes);
    planes = planes.from_row(1);
  }
}

// Checks that three stacks of matrices make up a layer's experts. The result points into them.
BlockExperts block_experts(const HeldMatrices& gate, const HeldMatrices& up, const HeldMatrices& down) {
  const int experts = gate.matrices.count;
  const int width = gate.matrices.rows;
  const int hidden = gate.matrices.columns;
  const auto has_shape = [&](const BlockMatrices& matrices, int rows, int columns) {
    return matrices.count == experts && matrices.rows == rows && matrices.columns == columns;
  };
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

// Describes the consecutive outputs of `linear` that one task computes. They lie in one part and in one head.
struct OutputRun {
  int part, head;
  int first_row;  // in the part
  int rows;
  int64_t first_output;
};

// Cuts the parts' rows into runs of at most `most_rows`, which is a whole number of panels.
std::vector<OutputRun> cut_into_runs(std::span<const BlockMatrices> parts, int heads, int most_rows) {
  std::vector<OutputRun> runs;
  int64_t next_output = 0;
  for (int part = 0; part < std::ssize(parts); ++part) {
    const int head_rows = parts[part].rows / heads;
    for (int head = 0; head < heads; ++head) {
      for (int row = 0; row < head_rows; row += most_rows) {
        const int rows = std::min(most_rows, head_rows - row);
        runs.push_back({.part = part,
                        .head = head,
                        .first_row = head * head_rows + row,
                        .rows = rows,
                        .first_output = next_output});
        next_output += rows;
      }
    }
  }
  return runs;
}

// Multiplies x [rows, heads, columns] by a matrix whose rows are those of its parts in turn. If it has only one part,
// its rows may be divided equally among several heads.
void linear(Stream& stream, Array x_array, const std::vector<HeldMatrices>& held_parts, Array out_array) {
  const int64_t rows = x_array.shape(0);
  const int64_t heads = x_array.shape(1);
  require(!held_parts.empty(), "a matrix must have a part");
  const int columns = held_parts[0].matrices.columns;
  require(heads == 1 || held_parts.size() == 1, "a matrix that is divided among heads must have one type");
  require(heads == 1 || (heads > 0 && held_parts[0].matrices.rows % (heads * kPanelRows) == 0),
          "each head's outputs must be a multiple of 16");

  Operands operands;
  std::vector<BlockMatrices> parts;
  int64_t outputs = 0;
  for (const HeldMatrices& held : held_parts) {
    const BlockMatrices& part = parts.emplace_back(held.matrices);
    require(part.columns == columns, "a matrix's parts must have the same columns");
    operands.weights<uint32_t>(held.panels, "panels", {1, part.panels, part.panel_bytes / 4});
    if (held.table) operands.keep(*held.table);
    outputs += part.rows;
  }
  const StridedRows x = operands.rows(x_array, "x", {rows, heads, columns});
  float* out = operands.out<float>(out_array, "out", {rows, outputs});

  // Consecutive tasks share a band of input rows that stays in L2, and stream the weights past it.
  const auto takes_floats = [](const BlockMatrices& part) { return part.type.input_format == InputFormat::floats; };
  const int64_t band_inputs = std::ranges::any_of(parts, takes_floats) ? kBandInputs / 2 : kBandInputs;
  const int64_t band_rows = std::max<int64_t>(8, band_inputs / (columns + 1) / 8 * 8);
  const int64_t bands = (rows + band_rows - 1) / band_rows;
  const int64_t panels_per_thread = bands * panel_count(outputs) / stream.pool.threads();
  const int task_panels = std::clamp<int64_t>(panels_per_thread / kMinTasksPerThread, 1, kMaxTaskPanels);
  const std::vector<OutputRun> runs = cut_into_runs(parts, heads, task_panels * kPanelRows);

  operands.launch(stream, [=, &stream] {
    SharedInputs& inputs = stream.linear_inputs;  // [head][row]
    inputs.resize(parts, heads * rows);
    for_each_row(stream, heads * rows, columns,
                 [&](int64_t input) { inputs.set(stream.kernels, input, x[input % rows] + input / rows * columns); });

    stream.pool.run(bands * runs.size(), [&](int64_t task, int thread) {
      const OutputRun& run = runs[task % runs.size()];
      const BlockMatrices& part = parts[run.part];
      const int64_t first_input = task / runs.size() * band_rows;
      const int input_count = std::min(band_rows, rows - first_input);
      const int panels = panel_count(run.rows);
      float* products = stream.pool.scratch<float>(thread, input_count * panels * kPanelRows);
      const MultiplyPanels multiply = stream.kernels.multiply_panels[part.type.index];
      multiply(part, part.panel(0, run.first_row / kPanelRows), panels,
               inputs.of(part).addresses(run.head * rows + first_input), input_count, products);
      for (int i = 0; i < input_count; ++i)
        std::copy_n(products + i * panels * kPanelRows, run.rows, out + (first_input + i) * outputs + run.first_output);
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
      .def_readonly("table_words", &QuantType::table_words)
      .def_readonly("has_row_scales", &QuantType::has_row_scales);
  module.def("quant_types", [] { return std::vector(quant_types().begin(), quant_types().end()); });

  py::class_<HeldMatrices>(module, "BlockMatrices")
      .def(py::init(&hold_matrices), "kind"_a, "rows"_a, "columns"_a, "panels"_a, "table"_a)
      .def_property_readonly("kind", [](const HeldMatrices& held) { return held.matrices.type.id; })
      .def_property_readonly("rows", [](const HeldMatrices& held) { return held.matrices.rows; })
      .def_property_readonly("columns", [](const HeldMatrices& held) { return held.matrices.columns; })
      .def_readonly("panels", &HeldMatrices::panels)
      .def("write", &write_planes, "matrix"_a, "first_row"_a, "words"_a, "scales"_a)
      .def("read", &read_planes, "matrix"_a, "rows"_a, "words"_a, "scales"_a);

  py::class_<BlockExperts>(module, "BlockExperts", py::dynamic_attr())
      .def(py::init(&block_experts), "gate"_a, "up"_a, "down"_a, py::keep_alive<1, 2>(), py::keep_alive<1, 3>(),
           py::keep_alive<1, 4>())
      .def_readonly("width", &BlockExperts::width)
      .def_readonly("hidden", &BlockExperts::hidden);

  module.def("linear", &linear);
}

}  // namespace rapidmoe
