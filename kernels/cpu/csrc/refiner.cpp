#include "refiner.hpp"

#include <algorithm>

#include "staging.hpp"

namespace rapidmoe {
namespace {

// Shorter than the spin on a core of its own, so only a shared core naps between looks.
constexpr double kPollS = 100e-6;

// The request comes from another process, and every number in it is about to become an address.
bool valid(const Tray& tray, const Request& request, int experts, bool whole_experts) {
  const auto within = [](int64_t value, int64_t most) { return value >= 0 && value <= most; };
  if (!within(request.rows, tray.shape.rows) || !within(request.records, tray.shape.records()) ||
      !within(request.entries, tray.shape.entries()))
    return false;
  for (const Record& record : std::span(tray.records, request.records)) {
    if (!within(record.row, request.rows - 1) || !within(record.expert, experts - 1) ||
        !within(record.first, request.entries) || !within(record.count, request.entries - record.first))
      return false;
    if (record.count == 0) continue;
    if (whole_experts && record.count != tray.shape.width) return false;
    const int32_t* neurons = tray.neurons + record.first;
    int disorder = 0;
    for (int i = 1; i < record.count; ++i) disorder |= neurons[i] <= neurons[i - 1];
    if (disorder || neurons[0] < 0 || neurons[record.count - 1] >= tray.shape.width) return false;
  }
  return true;
}

}  // namespace

void Refiner::add_mailbox(Mailbox& mailbox) {
  if (slice_ < 0 || slice_ >= mailbox.shape.slices) throw std::invalid_argument("the mailbox lacks this slice");
  if (!mailboxes_.empty() && mailbox.doorbells[slice_] != mailboxes_[0]->doorbells[slice_])
    throw std::invalid_argument("a refiner's mailboxes must share one doorbell");
  mailboxes_.push_back(&mailbox);
}

void Refiner::drain() {
  while (stage_all() | (answer_one(true) || answer_one(false))) {
  }
}

void Refiner::serve(double idle_s) {
  if (mailboxes_.empty()) throw std::invalid_argument("the refiner has no mailbox to serve");
  Signal& doorbell = *mailboxes_[0]->doorbells[slice_];
  for (;;) {
    const uint32_t seen = doorbell.load();
    drain();
    const bool polling = std::ranges::any_of(mailboxes_, [](Mailbox* box) { return box->expected->load() != 0; });
    const auto called = [&](uint32_t rings) { return rings != seen || (polling && pending()); };
    if (!doorbell.wait(called, stream_.pool.wait_policy(), polling ? kPollS : idle_s) && !polling) return;
  }
}

// Of the trays that a stream posts, which it does without ringing.
bool Refiner::pending() const {
  return std::ranges::any_of(
      mailboxes_, [&](Mailbox* box) { return box->missing.pending(slice_) || box->refining.pending(slice_); });
}

bool Refiner::stage_all() {
  bool any = false;
  for (Mailbox* box : mailboxes_)
    for (Tray& tray : box->staging)
      if (tray.pending(slice_)) answer(*box, tray), any = true;
  return any;
}

// Refining goes before misses, as the device has work left that waits for it.
bool Refiner::answer_one(bool urgent) {
  for (size_t tried = 0; tried < mailboxes_.size(); ++tried) {
    Mailbox& box = *mailboxes_[turn_++ % mailboxes_.size()];
    for (Tray* tray : {&box.refining, &box.missing})
      if (tray->pending(slice_) && (tray->request->urgent != 0) == urgent) return answer(box, *tray), true;
  }
  return false;
}

void Refiner::answer(const Mailbox& box, Tray& tray) {
  const auto began = std::chrono::steady_clock::now();
  ++taken_;
  tray.take(slice_);
  const Request request = *tray.request;
  const auto layer = layers_.find(request.layer);
  const auto served = [&](const auto& held) { return serve_tray(box, tray, request, held); };
  const bool refused = layer == layers_.end() || !std::visit(served, layer->second);
  tray.answer(slice_, refused, std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count());
  ++answered_;
}

template <class Experts>
bool Refiner::serve_tray(const Mailbox& box, Tray& tray, const Request& request, const HeldLayer<Experts>& layer) {
  const bool refining = &tray == &box.refining, missing = &tray == &box.missing;
  const Experts* held = refining || (!missing && request.residuals) ? layer.residuals : layer.bases;
  if (!held || held->hidden != box.shape.hidden || first_neuron_ + held->width > box.shape.width ||
      !valid(tray, request, held->experts, std::is_same_v<Experts, BlockExperts>))
    return false;
  const std::span<const Record> records(tray.records, request.records);
  if (!refining && !missing)
    return stage(stream_.pool, *held, {first_neuron_, int(box.shape.width)}, records,
                 {tray.staged, size_t(tray.shape.staging_bytes)});

  Pause pause;
  if (!request.urgent && (mailboxes_.size() > 1 || box.shape.staging_bytes > 0))
    pause = [this] { stage_all(), overtakes_ += answer_one(true); };
  Desk& desk = desks_[request.urgent != 0];
  if (missing)
    desk.misses.run(desk.passes, layer, {request.rows, records, nullptr}, tray.inputs, tray.outputs_of(slice_),
                    tray.refined_by(slice_), pause);
  else
    desk.passes.of(*held).refine(*held, own_part(tray, request, held->width, desk.records), tray.inputs, tray.gate,
                                 tray.up, tray.activations, tray.outputs_of(slice_), pause);
  return true;
}

// Each record, narrowed to the neurons of this slice.
Selection Refiner::own_part(const Tray& tray, const Request& request, int width, std::vector<Record>& records) const {
  records.assign(tray.records, tray.records + request.records);
  for (Record& record : records) {
    const int32_t *all = tray.neurons + record.first, *end = all + record.count;
    const int32_t* first = std::lower_bound(all, end, first_neuron_);
    record.first += first - all;
    record.count = std::lower_bound(first, end, first_neuron_ + width) - first;
  }
  return {request.rows, records, tray.neurons, first_neuron_};
}

}  // namespace rapidmoe
