#include "dispatch.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "isa/quant_types.hpp"

namespace rapidmoe {

extern const Kernels avx512_kernels, avx2_kernels, portable_kernels, emulated_kernels;

namespace {

// Returns the kernel tables that this CPU can run, fastest first.
std::vector<const Kernels*> runnable_tables() {
  std::vector<const Kernels*> tables;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
  if (has_avx512) tables.push_back(&avx512_kernels);
  if (has_avx2) tables.push_back(&avx2_kernels);
#endif
  tables.push_back(&portable_kernels);
#if defined(RAPIDMOE_EMULATE_AVX512)
  if (has_avx2) tables.push_back(&emulated_kernels);
#endif
  return tables;
}

// Returns the `QuantType` of each of a list of traits, in the same order.
template <class... Types>
constexpr auto describe(TypeList<Types...>) {
  std::array types{Types::kType...};
  const std::array input_formats{input_format_of<Types>()...};
  for (int index = 0; index < std::ssize(types); ++index) {
    types[index].input_format = input_formats[index];
    types[index].index = index;
  }
  return types;
}

constexpr auto kQuantTypes = describe(QuantTypes{});
static_assert(std::ranges::all_of(kQuantTypes, [](const QuantType& type) { return type.scale_bytes() <= 2; }),
              "a scale that is held apart has one or two bytes");

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* table : runnable_tables()) names.emplace_back(table->name);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Kernels* table : runnable_tables())
    if (table->name == name) return *table;
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

std::span<const QuantType> quant_types() { return kQuantTypes; }

const QuantType& quant_type(int id) {
  for (const QuantType& type : kQuantTypes)
    if (type.id == id) return type;
  throw std::invalid_argument("no kernel for this type");
}

}  // namespace rapidmoe
