// Describes how many stages of its residual each vector reads, which is its *depth*. kernels/stages.py explains the
// constants, and has the same ones.
#pragma once

#include <cstdint>

namespace rapidmoe {

constexpr int kMostStages = 2;
constexpr float kSecondStageFactor = 3.7f;
constexpr int kFirstStageCost = 5;
constexpr int kSecondStageCost = 4;
constexpr int kNeuronCost = 3 * kFirstStageCost;
constexpr int kDepthBits = 2;

// Numbers a neuron's vectors, in the order of their scores and of their depths.
enum NeuronVector { kGate, kUp, kDown, kNeuronVectors };

// Returns one vector's depth, given the byte that has all three of its neuron's.
constexpr int depth_of(uint8_t depths, int vector) { return depths >> kDepthBits * vector & ((1 << kDepthBits) - 1); }

// Every neuron of an expert that is refined whole has these depths.
constexpr uint8_t kFirstStageOfAll = 1 | 1 << kDepthBits | 1 << 2 * kDepthBits;

// Counts what was chosen of one expert.
struct Chosen {
  int neurons = 0;
  int cost = 0;
};

// Points to what is known of some neurons, each of which has one item in every array.
struct NeuronList {
  int32_t* neurons;
  uint8_t* depths;
  float *gate, *up;
};

}  // namespace rapidmoe
