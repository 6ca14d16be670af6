#include "refiner.hpp"

#include <algorithm>

namespace rapidmoe {
namespace {

// Shorter than the spin on a core of its own, so only a shared core naps between looks.
constexpr double kPollS = 100e-6;

// The request comes from another process, and every number in it is about to become an address.
template <class Experts>
bool valid(const Mailbox& box, const Request& request, const Experts& residuals) {
  const auto within = [](int64_t value, int64_t most) { return value >= 0 && value <= most; };
  if (residuals.hidden != box.shape.hidden || !within(request.rows, box.shape.rows) ||
      !within(request.records, box.shape.records()) || !within(request.entries, box.shape.entries()))
    return false;
  for (const Record& record : std::span(box.records, request.records)) {
    if (record.kind != RecordKind::refine || !within(record.row, request.rows - 1) ||
        !within(record.expert, residuals.experts - 1) || !within(record.first, request.entries) ||
        !within(record.count, request.entries - record.first))
      return false;
    if (record.count == 0) continue;
    if (std::is_same_v<Experts, BlockExperts> && record.count != residuals.width) return false;
    const int32_t* neurons = box.neurons + record.first;
    int disorder = 0;
    for (int i = 1; i < record.count; ++i) disorder |= neurons[i] <= neurons[i - 1];
    if (disorder || neurons[0] < 0 || neurons[record.count - 1] >= residuals.width) return false;
  }
  return true;
}

}  // namespace

void Refiner::add_mailbox(Mailbox& mailbox) {
  if (!mailboxes_.empty() && mailbox.doorbell != mailboxes_[0]->doorbell)
    throw std::invalid_argument("a refiner's mailboxes must share one doorbell");
  mailboxes_.push_back(&mailbox);
}

void Refiner::drain() {
  while (answer_one(true) || answer_one(false)) {
  }
}

void Refiner::serve(double idle_s) {
  if (mailboxes_.empty()) throw std::invalid_argument("the refiner has no mailbox to serve");
  Signal& doorbell = *mailboxes_[0]->doorbell;
  const auto any = [&](bool (Mailbox::*is)() const) { return std::ranges::any_of(mailboxes_, is); };
  for (;;) {
    const uint32_t seen = doorbell.load();
    drain();
    const bool polling = any(&Mailbox::expected);
    const auto called = [&](uint32_t rings) { return rings != seen || (polling && any(&Mailbox::pending)); };
    if (!doorbell.wait(called, stream_.pool.patience(), polling ? kPollS : idle_s) && !polling) return;
  }
}

bool Refiner::answer_one(bool urgent) {
  for (size_t tried = 0; tried < mailboxes_.size(); ++tried) {
    Mailbox& box = *mailboxes_[turn_++ % mailboxes_.size()];
    if (!box.pending() || (box.request->urgent != 0) != urgent) continue;
    box.take();
    const Request request = *box.request;
    const auto refine = [&](const auto& residuals) {
      if (!valid(box, request, residuals)) return false;
      std::function<void()> pause;
      if (!urgent && mailboxes_.size() > 1) pause = [this] { overtakes_ += answer_one(true); };
      const Selection selection{request.rows, {box.records, size_t(request.records)}, box.neurons};
      auto& pass = passes_[urgent].of(residuals);
      pass.refine(residuals, selection, box.inputs, box.gate, box.up, box.activations, box.outputs, pause);
      return true;
    };
    const auto layer = layers_.find(request.layer);
    box.answer(layer == layers_.end() || !std::visit(refine, layer->second));
    return true;
  }
  return false;
}

}  // namespace rapidmoe
