// Chooses the kernels for this CPU at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels.hpp"

namespace rapidmoe {

// The instruction sets that this build has and this CPU runs, fastest first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument unless `name` is one of `instruction_sets()`.
const Kernels& kernels_for(const std::string& name);

}  // namespace rapidmoe
