// Describes a step's routed experts, as the launches take them from Python.
#pragma once

#include <stdexcept>

#include "operands.hpp"

namespace rapidmoe {

// Points to the experts and their weights, which are [rows, top_k] each. A *pair* is one routed expert of one row.
struct Routing {
  Routing(Operands& operands, Array expert_array, Array weight_array)
      : rows(expert_array.shape(0)),
        top_k(expert_array.shape(1)),
        experts(operands.in<int32_t>(expert_array, "experts", {rows, top_k})),
        weights(operands.in<float>(weight_array, "routing weights", {rows, top_k})) {}

  int64_t pairs() const { return rows * top_k; }

  // Throws unless every expert exists. Call it when the launch runs, as a recorded one gets new values at each replay.
  void check(int expert_count) const {
    for (int64_t pair = 0; pair < pairs(); ++pair)
      if (experts[pair] < 0 || experts[pair] >= expert_count) throw std::out_of_range("a routed expert does not exist");
  }

  int64_t rows;
  int64_t top_k;
  const int32_t* experts;
  const float* weights;
};

}  // namespace rapidmoe
