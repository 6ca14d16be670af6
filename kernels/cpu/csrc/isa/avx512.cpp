// Builds the kernels for AVX-512.
#include "avx512.hpp"

namespace rapidmoe {

extern constexpr Kernels avx512_kernels = kernel_table<Avx512>("avx512");

}  // namespace rapidmoe
