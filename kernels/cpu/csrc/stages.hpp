// Chooses how many stages of its residual each vector reads, which is its *depth*. kernels/stages.py explains the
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

// Lists the neurons of which any vector reads any of the `stages`, and their depths. `scores` is [3, width], and both
// lists need room for `width` items.
inline Chosen choose_depths(const float* scores, int width, float threshold, int stages, int32_t* __restrict neurons,
                            uint8_t* __restrict depths) {
  const float second_threshold = threshold * kSecondStageFactor;
  const bool has_second_stage = stages > 1;
  Chosen chosen;
  for (int neuron = 0; neuron < width; ++neuron) {  // This loop is vectorized, and the next cannot be.
    int packed = 0;
    for (int vector = 0; vector < kNeuronVectors; ++vector) {
      const float score = scores[vector * width + neuron];
      const bool first = score >= threshold;
      const bool second = has_second_stage & (score >= second_threshold);
      packed |= (first + second) << kDepthBits * vector;
      chosen.cost += (first ? kFirstStageCost : 0) + (second ? kSecondStageCost : 0);
    }
    depths[neuron] = packed;
  }
  for (int neuron = 0; neuron < width; ++neuron) {
    // Storing every neuron and counting only some avoids an unpredictable branch.
    const uint8_t packed = depths[neuron];
    neurons[chosen.neurons] = neuron;
    depths[chosen.neurons] = packed;
    chosen.neurons += packed != 0;
  }
  return chosen;
}

}  // namespace rapidmoe
