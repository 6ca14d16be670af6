// Defines the CPU worker's service, which takes requests from mailboxes and answers them from its slice of the experts.
#pragma once

#include <unordered_map>
#include <variant>
#include <vector>

#include "misses.hpp"

namespace rapidmoe {

// Serves any number of mailboxes on one stream. It owns neither the mailboxes nor the experts.
class Refiner {
 public:
  // `slice` is its index among the CPU workers that answer the same mailboxes. It holds neurons from `first_neuron` on.
  Refiner(Stream& stream, int slice, int first_neuron)
      : stream_(stream), slice_(slice), first_neuron_(first_neuron), ordinary_(stream), urgent_(stream) {}

  template <class Experts>
  void add_layer(int layer, HeldLayer<Experts> held) {
    for (const Experts* stage : held.residuals) {
      const Experts* other = held.bases ? held.bases : held.residuals.front();
      if (stage->experts != other->experts || stage->width != other->width || stage->hidden != other->hidden)
        throw std::invalid_argument("a layer's bases and residuals must have one shape");
    }
    layers_[layer] = std::move(held);
  }
  void add_mailbox(Mailbox& mailbox);

  // Answers every request that is waiting. Those for weights go first, to keep PCIe busy, and then the urgent ones.
  void drain();

  // Answers requests as they come, and returns once none has come or been expected for `idle_s`.
  void serve(double idle_s);

  // Another thread may call these two, to see whether the refiner is stuck.
  bool busy() const { return taken_ != answered_ || has_pending_step(); }
  int64_t answered() const { return answered_; }

  // Returns the number of urgent requests that were answered in the middle of another.
  int64_t overtakes() const { return overtakes_; }

 private:
  enum class RequestKind { refining, misses, staging };

  // Holds the buffers that one request works in.
  struct Workspace {
    explicit Workspace(Stream& stream) : passes(stream.pool, stream.kernels), misses(stream) {}

    Passes passes;
    MissPass misses;
    std::vector<Record> records;
  };

  bool has_pending_step() const;
  bool answer_all_staging();
  bool answer_one(bool urgent);
  void answer(const Mailbox&, Tray&, RequestKind);
  template <class Experts>
  bool compute(const Mailbox&, Tray&, RequestKind, const Request&, const HeldLayer<Experts>&);
  Pause pause_for(const Mailbox&, const Request&);
  Selection narrow_to_slice(const Tray&, const Request&, int width, std::vector<Record>& records) const;

  Stream& stream_;
  const int slice_;
  const int first_neuron_;
  Workspace ordinary_;
  Workspace urgent_;  // An urgent request can run inside an ordinary one's pause, so it needs buffers of its own.
  std::unordered_map<int, std::variant<HeldLayer<CodedExperts>, HeldLayer<BlockExperts>>> layers_;
  std::vector<Mailbox*> mailboxes_;
  size_t next_mailbox_ = 0;  // The mailboxes are served round-robin.
  int64_t overtakes_ = 0;
  std::atomic<int64_t> taken_{0};
  std::atomic<int64_t> answered_{0};
};

}  // namespace rapidmoe
