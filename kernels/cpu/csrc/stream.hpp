// Defines the `cpu` device's counterparts of a CUDA stream and a CUDA graph. A *launch* is one call of a kernel from
// Python, with its arguments bound.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "blocks.hpp"
#include "dispatch.hpp"
#include "experts.hpp"
#include "input_rows.hpp"

namespace rapidmoe {

// Holds recorded launches. Replaying them runs no Python between a decode step's hundreds of short kernels.
class Graph {
 public:
  // Appends a launch. `owners` keeps alive the memory that it points to.
  //
  // If the launch reads `weights`, they are announced to the pool just before the previous launch that read any. So
  // threads that have finished their part of that one can prefetch them.
  void add(Pool& pool, std::function<void()> launch, std::shared_ptr<void> owners, Bytes weights) {
    if (!weights.empty()) {
      const auto announce = [&pool, weights] { pool.expect(weights); };
      launches_.insert(launches_.begin() + last_with_weights_, announce);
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
  std::vector<std::shared_ptr<void>> owners_;
  size_t last_with_weights_ = 0;  // This indexes `launches_`.
};

// Holds the object that computes each format of expert, and picks one by the experts' type.
class Passes {
 public:
  Passes(Pool& pool, const Kernels& kernels) : coded_(pool, kernels), blocks_(pool, kernels) {}

  ExpertPass& of(const CodedExperts&) { return coded_; }
  BlockPass& of(const BlockExperts&) { return blocks_; }

 private:
  ExpertPass coded_;
  BlockPass blocks_;
};

// Holds what launches run on: a thread pool, one instruction set's kernels, and scratch memory. Only one thread may use
// a stream at a time.
struct Stream {
  Stream(const std::string& instruction_set, int threads, bool own_cores)
      : kernels(kernels_for(instruction_set)), pool(threads, own_cores), passes(pool, kernels) {}

  const Kernels& kernels;
  Pool pool;
  Passes passes;
  std::optional<Graph> recording;  // While this is set, launches are added to it instead of being run.
  // These hold the results of recorded launches. No graph keeps their parts alive, so that those can be reused.
  std::vector<Bytes> graph_memory;

  // A launch shares this scratch memory among the pool's threads.
  SharedInputs linear_inputs;
  Buffer<float> floats;
  Buffer<int32_t> integers;
  Buffer<StoredToken> tokens;
  std::vector<Record> records;
};

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

constexpr int64_t kElementsPerTask = 16384;  // Less work than this is not worth another thread.

// Calls body(row) for each row, on the pool. `row_cost` counts elements of a simple kernel, such as a sum.
template <class Body>
void for_each_row(Stream& stream, int64_t rows, int64_t row_cost, const Body& body) {
  const int64_t rows_per_task = 1 + kElementsPerTask / (row_cost + 1);
  stream.pool.run_ranges(rows, rows_per_task, [&](int64_t first, int64_t end, int) {
    for (int64_t row = first; row < end; ++row) body(row);
  });
}

}  // namespace rapidmoe
