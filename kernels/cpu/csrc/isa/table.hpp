// Instantiates every kernel for one instruction set.
#pragma once

#include "attention.hpp"
#include "combine.hpp"
#include "entries.hpp"
#include "gated_delta.hpp"
#include "gathered_attention.hpp"
#include "products.hpp"
#include "project.hpp"
#include "rows.hpp"
#include "search.hpp"
#include "selection.hpp"

namespace rapidmoe {
namespace {

template <class Isa, Code C>
constexpr CodeKernels code_kernels() {
  return {.project = project<Isa, C>,
          .project_row = project_row<Isa, C>,
          .project_uses = project_uses<Isa, C>,
          .combine = combine<Isa, C>,
          .combine_picks = combine_picks<Isa, C>,
          .search = search_tile<Isa, C>};
}

// Returns the table for `Isa`. A kernel that does not take it as a parameter is plain C++, of which the unnamed
// namespace gives each instruction set's source file its own copy.
template <class Isa>
constexpr Kernels kernel_table(const char* name) {
  return {
      .name = name,
      .base = code_kernels<Isa, kBaseCode>(),
      .first_stage = code_kernels<Isa, kFirstStageCode>(),
      .second_stage = code_kernels<Isa, kSecondStageCode>(),
      .multiply_panels = PanelKernels<Isa>::kByType,
      .attend = attend<Isa>,
      .gather_keys = gather_keys<Isa>,
      .gather_values = gather_values,
      .add_strips = add_strips<Isa>,
      .softmax = softmax<Isa>,
      .pool_tokens = pool_tokens,
      .score_entries = score_entries<Isa>,
      .select_largest = select_largest<Isa>,
      .choose_neurons = choose_neurons<Isa>,
      .write_products = write_products,
      .activate_refined = activate_refined<Isa>,
      .list_down = list_down<Isa>,
      .collect_sums = collect_sums<Isa>,
      .sum_words = sum_words<Isa>,
      .round_to_int8 = round_to_int8,
      .round_inputs = round_inputs,
      .dots = dots<Isa>,
      .add_scaled = add_scaled,
      .weighted_sum = weighted_sum<Isa>,
      .rms_norm = rms_norm,
      .layer_norm = layer_norm,
      .rotate = rotate,
      .activate = activate,
      .score = score,
      .sigmoid_gate = sigmoid_gate,
      .convolve = convolve,
      .l2_norm = l2_norm,
      .decay_channels = decay_channels,
      .delta_rule = delta_rule<Isa>,
  };
}

}  // namespace
}  // namespace rapidmoe
