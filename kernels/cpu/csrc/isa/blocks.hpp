// Generates one instruction set's matrix kernels from the list of quant types.
#pragma once

#include "quant_types.hpp"
#include "small_blocks.hpp"
#include "superblocks.hpp"

namespace rapidmoe {
namespace {

// A type's base class chooses its kernel. If its traits lack something that the kernel needs, this does not compile.
template <class Isa, class Type>
constexpr MultiplyPanel panel_kernel(const SuperblockType&) {
  return multiply_superblocks<Isa, Type>;
}

template <class Isa, class Type>
constexpr MultiplyPanel panel_kernel(const SmallBlockType&) {
  return multiply_small_blocks<Isa, Type>;
}

template <class Isa, class List = QuantTypes>
struct PanelKernels;

template <class Isa, class... Types>
struct PanelKernels<Isa, TypeList<Types...>> {
  static constexpr MultiplyPanel kByType[] = {panel_kernel<Isa, Types>(Types{})...};
};

}  // namespace
}  // namespace rapidmoe
