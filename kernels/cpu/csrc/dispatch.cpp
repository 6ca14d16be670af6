#include "dispatch.hpp"

#include <stdexcept>

namespace rapidmoe {

extern const Kernels avx512_kernels, avx2_kernels, portable_kernels, emulated_kernels;

namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> tables;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
    tables.push_back(&avx512_kernels);
  if (avx2) tables.push_back(&avx2_kernels);
#endif
  tables.push_back(&portable_kernels);
#if defined(RAPIDMOE_EMULATE_AVX512)
  if (avx2) tables.push_back(&emulated_kernels);
#endif
  return tables;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* table : runnable()) names.emplace_back(table->name);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Kernels* table : runnable())
    if (table->name == name) return *table;
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

}  // namespace rapidmoe
