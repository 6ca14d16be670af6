// Instantiates every kernel for one instruction set.
#pragma once

#include "attention.hpp"
#include "blocks.hpp"
#include "codes.hpp"
#include "gated_delta.hpp"
#include "rows.hpp"
#include "search.hpp"

namespace rapidmoe {
namespace {

template <class Isa>
constexpr Kernels kernel_table(const char* name) {
  return {
      .name = name,
      .pairs = {project<Isa, 2>, combine<Isa, 2>, search_tile<Isa, 2>},
      .quads = {project<Isa, 4>, combine<Isa, 4>, search_tile<Isa, 4>},
      .multiply_panel = PanelKernels<Isa>::kByType,
      .attend = attend<Isa>,
      .collect_sums = collect_sums<Isa>,
      .sum_words = sum_words<Isa>,
      .round_to_int8 = round_to_int8,
      .round_blocks = round_blocks,
      .round_groups = round_groups,
      .dots = dots<Isa>,
      .add_scaled = add_scaled,
      .rms_norm = rms_norm,
      .rotate = rotate,
      .activate = activate,
      .score = score,
      .sigmoid_gate = sigmoid_gate,
      .convolve = convolve,
      .l2_norm = l2_norm,
      .delta_rule = delta_rule<Isa>,
  };
}

}  // namespace
}  // namespace rapidmoe
