// Where the extension's work runs: a thread pool and one instruction set's kernels.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "blocks.hpp"
#include "dispatch.hpp"
#include "experts.hpp"

namespace rapidmoe {

// Recorded launches. Replaying them runs no Python between a decode step's hundreds of short kernels.
class Graph {
 public:
  // A launch's `weights` are announced to the pool as soon as the last launch that had any begins.
  void add(Pool& pool, std::function<void()> launch, std::shared_ptr<void> owners, Bytes weights) {
    if (!weights.empty()) {
      launches_.insert(launches_.begin() + last_with_weights_, [&pool, weights] { pool.expect(weights); });
      last_with_weights_ = launches_.size();
    }
    launches_.push_back(std::move(launch));
    owners_.push_back(std::move(owners));
  }

  void replay() const {
    for (const auto& launch : launches_) launch();
  }

 private:
  std::vector<std::function<void()>> launches_;
  std::vector<std::shared_ptr<void>> owners_;  // of the memory that the launches point to
  size_t last_with_weights_ = 0;
};

// The pass for each kind of expert.
class Passes {
 public:
  Passes(Pool& pool, const Kernels& kernels) : coded_(pool, kernels), blocks_(pool, kernels) {}

  ExpertPass& of(const CodedExperts&) { return coded_; }
  BlockPass& of(const BlockExperts&) { return blocks_; }

 private:
  ExpertPass coded_;
  BlockPass blocks_;
};

// Used by one thread at a time.
struct Stream {
  Stream(const std::string& instruction_set, int threads, bool own_cores)
      : kernels(kernels_for(instruction_set)), pool(threads, own_cores), passes(pool, kernels) {}

  const Kernels& kernels;
  Pool pool;
  Passes passes;
  std::optional<Graph> recording;

  // Workspace that a launch shares among the pool's threads.
  Buffer<InputBlock> input_blocks;
  Buffer<float> floats;
  std::vector<Record> records;
};

}  // namespace rapidmoe
