// Launches the converter's importance-weighted quantizers, for Q2_K, Q4_K and IQ1_M.
#include <algorithm>
#include <functional>

#include "isa/quant_types.hpp"
#include "operands.hpp"
#include "quantizers/iq1_m.hpp"
#include "quantizers/k_quants.hpp"

namespace rapidmoe {
namespace {

using quantizers::kSuperblock;
using quantizers::TernaryGrid;

using Quantizer = std::function<void(const float* weights, const float* importance, uint8_t* out)>;

// Returns the function that quantizes one superblock to the type with this number in GGUF. Only IQ1_M uses `grid`.
Quantizer quantizer_for(int type_id, const TernaryGrid& grid) {
  switch (type_id) {
    case Q2_K::kType.id:
      return quantizers::quantize_q2_k;
    case Q4_K::kType.id:
      return quantizers::quantize_q4_k;
    case IQ1_M::kType.id:
      return std::bind_front(&TernaryGrid::quantize, &grid);
    default:
      throw py::value_error("no quantizer for this type");
  }
}

// Quantizes weights [rows, columns], given each column's importance. `out` gets the blocks as GGUF stores them.
void quantize_blocks(Stream& stream, int type_id, const TernaryGrid& grid, Array weight_array, Array importance_array,
                     Array out_array) {
  const Quantizer quantize = quantizer_for(type_id, grid);
  const int64_t rows = weight_array.shape(0);
  const int64_t row_blocks = weight_array.shape(1) / kSuperblock;
  const int64_t block_bytes = quant_type(type_id).block_bytes;
  Operands operands;
  operands.keep(py::cast(&grid));
  const float* weights = operands.in<float>(weight_array, "weights", {rows, row_blocks * kSuperblock});
  const float* importance = operands.in<float>(importance_array, "importance", {row_blocks * kSuperblock});
  uint8_t* out = operands.out<uint8_t>(out_array, "out", {rows, row_blocks * block_bytes});
  operands.launch(stream, [=, &stream] {
    stream.pool.run(rows * row_blocks, [&](int64_t block, int) {
      uint8_t* block_out = out + block * block_bytes;
      std::fill_n(block_out, block_bytes, 0);
      quantize(weights + block * kSuperblock, importance + block % row_blocks * kSuperblock, block_out);
    });
  });
}

}  // namespace

void bind_quantize(py::module_& module) {
  py::class_<TernaryGrid>(module, "TernaryGrid").def(py::init([](Array grid) {
    return TernaryGrid(Operands().in<uint32_t>(grid, "grid", {TernaryGrid::kPoints}));
  }));
  module.def("quantize_blocks", &quantize_blocks);
}

}  // namespace rapidmoe
