// The CPU worker's service: takes requests from mailboxes and refines them from the residuals.
#pragma once

#include <unordered_map>
#include <variant>
#include <vector>

#include "stream.hpp"

namespace rapidmoe {

class Refiner {
 public:
  explicit Refiner(Stream& stream)
      : stream_(stream), passes_{{stream.pool, stream.kernels}, {stream.pool, stream.kernels}} {}

  template <class Experts>
  void add_layer(int layer, const Experts& residuals) {
    layers_[layer] = residuals;
  }
  void add_mailbox(Mailbox& mailbox);

  // Answers every request that is waiting, urgent ones first.
  void drain();

  // Answers requests as they come, and returns once none has come or been expected for `idle_s`.
  void serve(double idle_s);

  // How many urgent requests were answered in the middle of another.
  int64_t overtakes() const { return overtakes_; }

 private:
  bool answer_one(bool urgent);

  Stream& stream_;
  Passes passes_[2];  // by urgency, so that an urgent request can run inside another's pause
  std::unordered_map<int, std::variant<CodedExperts, BlockExperts>> layers_;
  std::vector<Mailbox*> mailboxes_;
  size_t turn_ = 0;
  int64_t overtakes_ = 0;
};

}  // namespace rapidmoe
