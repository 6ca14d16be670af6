// Copies experts out of a CPU worker's own memory and into a mailbox's staging tray. They are written as planes
// (weights/planes.py), which is the form that every device accepts.
#pragma once

#include "blocks.hpp"

namespace rapidmoe {

// Says where the neurons that this CPU worker holds lie among all the neurons of an expert.
struct Slice {
  int first_neuron;
  int whole_width;  // The whole expert has this many neurons.
};

// Writes this worker's slice of each record's expert to `out`. The other CPU workers fill in the rest. Returns false,
// and writes nothing, if the whole experts do not fit.
bool stage(Pool&, const CodedExperts& held, Slice, std::span<const Record>, std::span<uint8_t> out);
bool stage(Pool&, const BlockExperts& held, Slice, std::span<const Record>, std::span<uint8_t> out);

}  // namespace rapidmoe
