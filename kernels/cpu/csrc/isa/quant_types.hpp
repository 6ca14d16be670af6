// Lists the quant types that the CPU kernels read. The kernel tables are generated from this list, and
// weights/quant_types.py has the matching rows. types/block.hpp says what a type's traits define.
#pragma once

#include "types/floats.hpp"
#include "types/grids.hpp"
#include "types/k_quants.hpp"
#include "types/small_blocks.hpp"

namespace rapidmoe {
namespace {

template <class... Types>
struct TypeList {};

using QuantTypes = TypeList<F32, F16, BF16,                                            // floats.hpp
                            Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4, NVFP4,  // small_blocks.hpp
                            Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS,                      // k_quants.hpp
                            IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S>;     // grids.hpp

}  // namespace
}  // namespace rapidmoe
