// Launches the converter's quantizers: the importance-weighted ones for Q2_K, Q4_K and IQ1_M, and Q5_0's rounding.
#include <algorithm>
#include <cstring>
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

// Rounds 32 weights to a block of Q5_0: an fp16 scale, the top bit of each level, and then their low nibbles.
void round_block_to_q5_0(const float* weights, uint8_t* out) {
  constexpr int kWeights = Q5_0::kType.block_weights;
  int32_t largest_bits = 0;  // Integers let the loop be vectorized.
  for (int i = 0; i < kWeights; ++i)
    largest_bits = std::max(largest_bits, std::bit_cast<int32_t>(weights[i]) & INT32_MAX);
  const float step = std::bit_cast<float>(largest_bits) / 15;
  const float per_step = quantizers::ratio(1, step);
  uint8_t levels[kWeights];
  for (int i = 0; i < kWeights; ++i) levels[i] = uint8_t(quantizers::nearest_level(weights[i] * per_step + 16, 31));
  uint32_t top_bits = 0;
  for (int i = 0; i < kWeights; ++i) top_bits |= uint32_t(levels[i] >> 4) << i;

  const uint16_t half_step = quantizers::to_half(step);
  std::memcpy(out, &half_step, sizeof half_step);
  std::memcpy(out + sizeof half_step, &top_bits, sizeof top_bits);
  uint8_t* nibbles = out + sizeof half_step + sizeof top_bits;
  for (int i = 0; i < kWeights / 2; ++i) nibbles[i] = (levels[i] & 15) | levels[i + kWeights / 2] << 4;
}

// Rounds weights [rows, columns] to Q5_0. `out` gets the blocks as GGUF stores them.
void round_to_q5_0(Stream& stream, Array weight_array, Array out_array) {
  constexpr QuantType type = Q5_0::kType;
  const int64_t rows = weight_array.shape(0);
  const int64_t row_blocks = weight_array.shape(1) / type.block_weights;
  Operands operands;
  const float* weights = operands.in<float>(weight_array, "weights", {rows, row_blocks * type.block_weights});
  uint8_t* out = operands.out<uint8_t>(out_array, "out", {rows, row_blocks * type.block_bytes});
  operands.launch(stream, [=, &stream] {
    stream.pool.run_ranges(rows * row_blocks, /*grain=*/1024, [&](int64_t first, int64_t end, int) {
      for (int64_t block = first; block < end; ++block)
        round_block_to_q5_0(weights + block * type.block_weights, out + block * type.block_bytes);
    });
  });
}

}  // namespace

void bind_quantize(py::module_& module) {
  py::class_<TernaryGrid>(module, "TernaryGrid").def(py::init([](Array grid) {
    return TernaryGrid(Operands().in<uint32_t>(grid, "grid", {TernaryGrid::kPoints}));
  }));
  module.def("quantize_blocks", &quantize_blocks);
  module.def("round_to_q5_0", &round_to_q5_0);
}

}  // namespace rapidmoe
