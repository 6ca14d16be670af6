// Defines the extension rapidmoe.kernels.cpu._native. This file binds the objects that Python holds and the converter's
// search. Every other kernel is bound in the file that launches it.
#include <pybind11/stl.h>

#include <utility>

#include "operands.hpp"
#include "refiner.hpp"

namespace rapidmoe {
namespace {

using namespace py::literals;

// Checks a codebook [entries, dims] of odd weights, and converts them to the levels that the kernels use.
Codebook read_codebook(Array array) {
  const int entries = array.shape(0);
  const int dims = array.shape(1);
  const bool flips_in_nibble = entries == kEntries / 2;
  require(flips_in_nibble ? dims == 2 : entries == kEntries && (dims == 2 || dims == 4),
          "a codebook has 16 entries of 2 or 4 weights, or 8 entries of 2");
  Codebook book{.code = {.dims = dims, .sign_planes = flips_in_nibble ? 0 : dims - 1}, .levels = {}};
  const int8_t* weights = Operands().in<int8_t>(array, "codebook", {entries, dims});
  for (int entry = 0; entry < kEntries; ++entry) {
    for (int dim = 0; dim < dims; ++dim) {
      const int weight = weights[entry % entries * dims + dim] * (entry < entries ? 1 : -1);
      require(weight % 2 != 0 && std::abs(weight) <= kTopLevel, "codebook weights must be odd and within 31");
      book.levels[dim][entry] = (weight + kTopLevel) / 2;
    }
  }
  return book;
}

// Checks the shapes of a layer's planes. The result points into them, so the binding keeps them alive.
CodedExperts coded_experts(Array codebook, Array gate_up, Array gate_up_scales, Array down, Array down_scales,
                           int hidden) {
  const Codebook book = read_codebook(codebook);
  const int experts = down.shape(0);
  const int width = down.shape(1);
  require(hidden > 0 && hidden % kTailBlock == 0, "a coded vector must be a multiple of 64 weights long");
  const int vector_bytes = VectorLayout{.code = book.code, .hidden = hidden}.bytes();
  Operands operands;
  return {
      .book = book,
      .experts = experts,
      .width = width,
      .hidden = hidden,
      .gate_up = operands.in<uint8_t>(gate_up, "gate_up", {experts, width, 2, vector_bytes}),
      .down = operands.in<uint8_t>(down, "down", {experts, width, vector_bytes}),
      .gate_up_scales = operands.in<float>(gate_up_scales, "gate_up_scales", {experts, width, 2}),
      .down_scales = operands.in<float>(down_scales, "down_scales", {experts, width}),
  };
}

// These two tell whether a pass can read these stages together. Coded ones share their inputs and their sums.
bool fit_together(const std::vector<const BlockExperts*>& stages) { return stages.size() <= 1; }
bool fit_together(const std::vector<const CodedExperts*>& stages) {
  if (stages.size() <= 1) return true;
  return stages.size() == kMostStages && stages[0]->book.code == kFirstStageCode &&
         stages[1]->book.code == kSecondStageCode;
}

// Registers an MoE layer with a refiner, which copies any `biases` [experts, 2, width] of its bases' gate and up.
template <class Experts>
void add_layer(Refiner& refiner, int layer, const std::vector<const Experts*>& residuals, const Experts* bases,
               float noise, float gain, Activation activation, const std::optional<py::array>& bias_array) {
  require(std::ranges::count(residuals, nullptr) == 0 && fit_together(residuals), "these stages make no residual");
  std::vector<float> biases;
  if (bias_array) {
    require(bases != nullptr, "only bases have biases");
    const float* values = Operands().in<float>(*bias_array, "biases", {bases->experts, 2, bases->width});
    biases.assign(values, values + bias_array->size());
  }
  refiner.add_layer(layer, HeldLayer<Experts>{.residuals = residuals,
                                              .bases = bases,
                                              .noise = noise,
                                              .gain = gain,
                                              .activation = activation,
                                              .biases = std::move(biases)});
}

// Chooses the codes of one `tile` of every row. The float arrays are [rows, tiles, the tile's weights].
void search(Stream& stream, Array codebook, int64_t tile, Array target_array, OptionalArray feedback_array,
            Array code_array, Array error_array) {
  const Codebook book = read_codebook(codebook);
  const int64_t rows = target_array.shape(0);
  const int64_t tiles = target_array.shape(1);
  const int64_t weights = book.code.tile_weights();
  const int64_t bytes = book.code.tile_bytes();
  require(rows % kSearchRows == 0, "the search takes rows in multiples of 16");
  require(tile >= 0 && tile < tiles, "the rows have no such tile");
  Operands operands;
  float* targets = operands.out<float>(target_array, "targets", {rows, tiles, weights});
  const float* feedback = operands.optional_in<float>(feedback_array, "feedback", {weights, weights});
  uint8_t* codes = operands.out<uint8_t>(code_array, "codes", {rows, bytes});
  float* errors = operands.out<float>(error_array, "errors", {rows, tiles, weights});
  operands.launch(stream, [=, &stream] {
    stream.pool.run(rows / kSearchRows, [&](int64_t task, int) {
      const int64_t row = task * kSearchRows;
      const int64_t start = (row * tiles + tile) * weights;
      stream.kernels.codes(book).search(book, targets + start, tiles * weights, feedback, codes + row * bytes,
                                        errors + start);
    });
  });
}

// Reads a whole array, to measure the memory's bandwidth. Returns the words' sum, so that no read can be left out.
uint32_t read_through(Stream& stream, const py::array_t<uint32_t, py::array::c_style>& array) {
  constexpr int64_t kWordsPerTask = 1 << 20;
  const uint32_t* words = array.data();
  std::atomic<uint32_t> sum{0};
  stream.pool.run_ranges(array.size(), kWordsPerTask, [&](int64_t first, int64_t last, int) {
    sum += stream.kernels.sum_words(words + first, last - first);
  });
  return sum;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::module_::import("rapidmoe.shm._native");  // This registers the type `Mailbox`.
  const auto without_gil = py::call_guard<py::gil_scoped_release>();

  module.attr("SEARCH_ROWS") = kSearchRows;
  module.def("instruction_sets", &instruction_sets);

  py::class_<Graph>(module, "Graph").def("replay", &Graph::replay, without_gil);

  py::class_<Stream>(module, "Stream")
      .def(py::init<const std::string&, int, bool>(), "instruction_set"_a, "threads"_a, "own_cores"_a)
      .def_property_readonly("instruction_set", [](const Stream& stream) { return stream.kernels.name; })
      .def_property_readonly("jobs", [](const Stream& stream) { return stream.pool.tally().jobs; })
      .def_property_readonly("tasks", [](const Stream& stream) { return stream.pool.tally().tasks; })
      .def("pin", [](Stream& stream, const std::vector<int>& cpus) { return stream.pool.pin(cpus); })
      .def(
          "add_graph_memory",
          [](Stream& stream, Array array) {
            stream.graph_memory.emplace_back(static_cast<const std::byte*>(array.data()), array.nbytes());
          },
          py::keep_alive<1, 2>())
      .def("start_recording", [](Stream& stream) { stream.recording.emplace(); })
      .def(
          "stop_recording", [](Stream& stream) { return std::exchange(stream.recording, std::nullopt).value(); },
          py::keep_alive<0, 1>());

  py::class_<CodedExperts>(module, "CodedExperts", py::dynamic_attr())
      .def(py::init(&coded_experts), "codebook"_a, "gate_up"_a, "gate_up_scales"_a, "down"_a, "down_scales"_a,
           "hidden"_a, py::keep_alive<1, 3>(), py::keep_alive<1, 4>(), py::keep_alive<1, 5>(), py::keep_alive<1, 6>())
      .def_readonly("width", &CodedExperts::width)
      .def_readonly("hidden", &CodedExperts::hidden);

  py::class_<Refiner>(module, "Refiner")
      .def(py::init<Stream&, int, int>(), "stream"_a, "slice"_a = 0, "first_neuron"_a = 0, py::keep_alive<1, 2>())
      .def("add_layer", &add_layer<CodedExperts>, "layer"_a, "residuals"_a, "bases"_a = nullptr, "noise"_a = 0,
           "gain"_a = 1, "activation"_a = py::none(), "biases"_a = py::none(), py::keep_alive<1, 3>(),
           py::keep_alive<1, 4>())
      .def("add_layer", &add_layer<BlockExperts>, "layer"_a, "residuals"_a, "bases"_a = nullptr, "noise"_a = 0,
           "gain"_a = 1, "activation"_a = py::none(), "biases"_a = py::none(), py::keep_alive<1, 3>(),
           py::keep_alive<1, 4>())
      .def("add_mailbox", &Refiner::add_mailbox, py::keep_alive<1, 2>())
      .def("serve", &Refiner::serve, "idle_s"_a, without_gil)
      .def_property_readonly("busy", &Refiner::busy)
      .def_property_readonly("answered", &Refiner::answered)
      .def_property_readonly("overtakes", &Refiner::overtakes);

  module.def("read_through", &read_through);
  module.def("search", &search);
  bind_matrices(module);
  bind_dense(module);
  bind_attention(module);
  bind_sparse_attention(module);
  bind_entries(module);
  bind_gated_delta(module);
  bind_streams(module);
  bind_router(module);
  bind_moe(module);
  bind_arbiter(module);
  bind_handoff(module);
  bind_quantize(module);
}

}  // namespace rapidmoe
