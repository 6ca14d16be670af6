// Chooses kernels at run time: by the CPU's instruction set, and by a matrix's quant type.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels.hpp"

namespace rapidmoe {

// Returns the instruction sets that this build has and this CPU runs, fastest first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument unless `name` is one of `instruction_sets()`.
const Kernels& kernels_for(const std::string& name);

// Returns every type that has kernels.
std::span<const QuantType> quant_types();

// Returns the type with this number in GGUF. Throws std::invalid_argument if it has no kernels.
const QuantType& quant_type(int id);

}  // namespace rapidmoe
