// The CPU worker's service: takes requests from mailboxes, and answers them from its slice of the experts.
#pragma once

#include <unordered_map>
#include <variant>
#include <vector>

#include "misses.hpp"

namespace rapidmoe {

class Refiner {
 public:
  Refiner(Stream& stream, int slice, int first_neuron)
      : stream_(stream), slice_(slice), first_neuron_(first_neuron), desks_{Desk(stream), Desk(stream)} {}

  template <class Experts>
  void add_layer(int layer, const Experts* residuals, const Experts* bases, float noise, float gain) {
    if (residuals && bases &&
        (residuals->experts != bases->experts || residuals->width != bases->width ||
         residuals->hidden != bases->hidden))
      throw std::invalid_argument("a layer's bases and residuals must have one shape");
    layers_[layer] = HeldLayer<Experts>{residuals, bases, noise, gain};
  }
  void add_mailbox(Mailbox& mailbox);

  // Answers every request that is waiting: those for weights first, so that the link is kept busy, then urgent ones.
  void drain();

  // Answers requests as they come, and returns once none has come or been expected for `idle_s`.
  void serve(double idle_s);

  // For another thread to see whether it is stuck.
  bool busy() const { return taken_ != answered_ || pending(); }
  int64_t answered() const { return answered_; }

  // How many urgent requests were answered in the middle of another.
  int64_t overtakes() const { return overtakes_; }

 private:
  // What one request works in.
  struct Desk {
    explicit Desk(Stream& stream) : passes(stream.pool, stream.kernels), misses(stream) {}

    Passes passes;
    MissPass misses;
    std::vector<Record> records;
  };

  bool pending() const;
  bool stage_all();
  bool answer_one(bool urgent);
  void answer(const Mailbox&, Tray&);
  template <class Experts>
  bool serve_tray(const Mailbox&, Tray&, const Request&, const HeldLayer<Experts>&);
  Selection own_part(const Tray&, const Request&, int width, std::vector<Record>& records) const;

  Stream& stream_;
  const int slice_, first_neuron_;
  Desk desks_[2];  // by urgency, so that an urgent request can run inside another's pause
  std::unordered_map<int, std::variant<HeldLayer<CodedExperts>, HeldLayer<BlockExperts>>> layers_;
  std::vector<Mailbox*> mailboxes_;
  size_t turn_ = 0;
  int64_t overtakes_ = 0;
  std::atomic<int64_t> taken_{0}, answered_{0};
};

}  // namespace rapidmoe
