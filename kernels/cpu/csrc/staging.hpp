// Copies experts out of a CPU worker's own memory, as the planes (weights/planes.py) that any device takes.
#pragma once

#include "blocks.hpp"

namespace rapidmoe {

// Where the held neurons lie among all of an expert's.
struct Slice {
  int first_neuron, whole_width;
};

// Each writes its slice's part of the records' experts, or returns false if the whole of them does not fit `out`.
bool stage(Pool&, const CodedExperts&, Slice, std::span<const Record>, std::span<uint8_t> out);
bool stage(Pool&, const BlockExperts&, Slice, std::span<const Record>, std::span<uint8_t> out);

}  // namespace rapidmoe
