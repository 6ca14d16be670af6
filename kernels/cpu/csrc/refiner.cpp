#include "refiner.hpp"

#include <algorithm>

#include "staging.hpp"

namespace rapidmoe {
namespace {

// This is shorter than a thread spins on a core of its own, so only a thread on a shared core sleeps between polls.
constexpr double kPollS = 100e-6;

constexpr int kRecordsPerTask = 64;

bool within(int64_t value, int64_t most) { return value >= 0 && value <= most; }

// Tells whether the neurons, of which there is at least one, all exist and are in strictly ascending order.
bool valid_neurons(const int32_t* neurons, int count, int width) {
  int disorder = 0;  // The loop has no early exit, so that it is vectorized.
  for (int i = 1; i < count; ++i) disorder |= neurons[i] <= neurons[i - 1];
  return !disorder && neurons[0] >= 0 && neurons[count - 1] < width;
}

// Tells whether no vector is to read more than the `stages` that are held.
bool valid_depths(const uint8_t* depths, int count, int stages) {
  uint8_t too_deep = 0;
  for (int i = 0; i < count; ++i)
    for (int vector = 0; vector < kNeuronVectors; ++vector) too_deep |= depth_of(depths[i], vector) > stages;
  return !too_deep;
}

// Checks a request, which comes from another process and whose every number is about to become an address. With
// `whole_experts`, each record must have all of its expert's neurons or none.
bool valid(Pool& pool, const Tray& tray, const Request& request, int experts, int stages, bool whole_experts) {
  if (!within(request.rows, tray.shape.rows) || !within(request.records, tray.shape.records()) ||
      !within(request.entries, tray.shape.entries()))
    return false;
  const auto valid_record = [&](const Record& record) {
    if (!within(record.row, request.rows - 1) || !within(record.expert, experts - 1) ||
        !within(record.first, request.entries) || !within(record.count, request.entries - record.first))
      return false;
    if (record.count == 0) return true;
    if (whole_experts && record.count != tray.shape.width) return false;
    return valid_neurons(tray.neurons + record.first, record.count, tray.shape.width) &&
           valid_depths(tray.depths + record.first, record.count, stages);
  };
  std::atomic<bool> all_valid = true;
  pool.run_ranges(request.records, kRecordsPerTask, [&](int first, int end, int) {
    if (!std::all_of(tray.records + first, tray.records + end, valid_record)) all_valid = false;
  });
  return all_valid;
}

}  // namespace

void Refiner::add_mailbox(Mailbox& mailbox) {
  if (slice_ < 0 || slice_ >= mailbox.shape.slices) throw std::invalid_argument("the mailbox lacks this slice");
  if (!mailboxes_.empty() && mailbox.doorbells[slice_] != mailboxes_[0]->doorbells[slice_])
    throw std::invalid_argument("a refiner's mailboxes must share one doorbell");
  mailboxes_.push_back(&mailbox);
}

// Answers every request that is waiting: first those for weights, then the urgent ones, and then the rest.
void Refiner::drain() {
  for (;;) {
    const bool staged = answer_all_staging();
    const bool computed = answer_one(/*urgent=*/true) || answer_one(/*urgent=*/false);
    if (!staged && !computed) return;
  }
}

// Answers requests as they come, and returns once none has come or been expected for `idle_s`.
void Refiner::serve(double idle_s) {
  if (mailboxes_.empty()) throw std::invalid_argument("the refiner has no mailbox to serve");
  Signal& doorbell = *mailboxes_[0]->doorbells[slice_];
  for (;;) {
    const uint32_t rings_seen = doorbell.load();
    drain();
    const bool polling = std::ranges::any_of(mailboxes_, [](Mailbox* box) { return box->expected->load() != 0; });
    const auto has_work = [&](uint32_t rings) { return rings != rings_seen || (polling && has_pending_step()); };
    const bool woken = doorbell.wait(has_work, stream_.pool.wait_policy(), polling ? kPollS : idle_s);
    if (!woken && !polling) return;
  }
}

// Tells whether a request for refinement or for misses is waiting. A CUDA stream posts those without ringing the
// doorbell, so they must be polled for.
bool Refiner::has_pending_step() const {
  return std::ranges::any_of(
      mailboxes_, [&](Mailbox* box) { return box->missing.pending(slice_) || box->refining.pending(slice_); });
}

// Answers the requests for weights, and returns whether there were any.
bool Refiner::answer_all_staging() {
  bool answered_any = false;
  for (Mailbox* box : mailboxes_) {
    for (Tray& tray : box->staging) {
      if (!tray.pending(slice_)) continue;
      answer(*box, tray, RequestKind::staging);
      answered_any = true;
    }
  }
  return answered_any;
}

// Answers one request of this urgency, and returns whether there was one. Refining goes before misses, because the
// device has work left that waits for it.
bool Refiner::answer_one(bool urgent) {
  const auto is_due = [&](const Tray& tray) { return tray.pending(slice_) && (tray.request->urgent != 0) == urgent; };
  for (size_t tried = 0; tried < mailboxes_.size(); ++tried) {
    Mailbox& box = *mailboxes_[next_mailbox_++ % mailboxes_.size()];
    if (is_due(box.refining)) {
      answer(box, box.refining, RequestKind::refining);
      return true;
    }
    if (is_due(box.missing)) {
      answer(box, box.missing, RequestKind::misses);
      return true;
    }
  }
  return false;
}

// Takes a tray's request, and either computes or refuses it.
void Refiner::answer(const Mailbox& box, Tray& tray, RequestKind kind) {
  const auto began = std::chrono::steady_clock::now();
  ++taken_;
  tray.take(slice_);
  const Request request = *tray.request;
  const auto layer = layers_.find(request.layer);
  const auto compute_layer = [&](const auto& held) { return compute(box, tray, kind, request, held); };
  const bool refused = layer == layers_.end() || !std::visit(compute_layer, layer->second);
  const std::chrono::nanoseconds took = std::chrono::steady_clock::now() - began;
  tray.answer(slice_, refused, took.count());
  ++answered_;
}

// Writes the reply to a request. Returns false, and writes nothing, if the request is malformed.
template <class Experts>
bool Refiner::compute(const Mailbox& box, Tray& tray, RequestKind kind, const Request& request,
                      const HeldLayer<Experts>& layer) {
  const int stages = layer.residuals.size();
  int wanted_stage = kind == RequestKind::refining ? 1 : 0;
  if (kind == RequestKind::staging) wanted_stage = request.stage;
  if (!within(wanted_stage, stages)) return false;
  const Experts* held = wanted_stage == 0 ? layer.bases : layer.residuals[wanted_stage - 1];
  if (!held || held->hidden != box.shape.hidden || first_neuron_ + held->width > box.shape.width) return false;
  if (!valid(stream_.pool, tray, request, held->experts, stages,
             /*whole_experts=*/std::is_same_v<Experts, BlockExperts>))
    return false;

  const std::span<const Record> records(tray.records, request.records);
  if (kind == RequestKind::staging) {
    const Slice slice{.first_neuron = first_neuron_, .whole_width = int(box.shape.width)};
    return stage(stream_.pool, *held, slice, records, {tray.staged, size_t(tray.shape.staging_bytes)});
  }

  const Pause pause = pause_for(box, request);
  Workspace& workspace = request.urgent ? urgent_ : ordinary_;
  float* outputs = tray.outputs_of(slice_);
  if (kind == RequestKind::misses) {
    const Selection requested{.rows = request.rows, .records = records};
    workspace.misses.run(workspace.passes, layer, requested, tray.inputs, outputs, tray.refined_by(slice_), pause);
  } else {
    const Selection selection = narrow_to_slice(tray, request, held->width, workspace.records);
    workspace.passes.of(*held).refine(residuals_of(layer), selection, layer.activation, tray.inputs, tray.gate, tray.up,
                                      tray.activations, outputs, pause);
  }
  return true;
}

// Returns the callback with which a long request answers urgent ones between its experts. It is empty if this request
// is itself urgent, or if no urgent request can arrive while it runs.
Pause Refiner::pause_for(const Mailbox& box, const Request& request) {
  const bool urgent_can_arrive = mailboxes_.size() > 1 || box.shape.staging_bytes > 0;
  if (request.urgent || !urgent_can_arrive) return {};
  return [this] {
    answer_all_staging();
    if (answer_one(/*urgent=*/true)) ++overtakes_;
  };
}

// Copies the request's records into `records`, each narrowed to the `width` neurons of this slice.
Selection Refiner::narrow_to_slice(const Tray& tray, const Request& request, int width,
                                   std::vector<Record>& records) const {
  records.assign(tray.records, tray.records + request.records);
  for (Record& record : records) {
    const int32_t* all = tray.neurons + record.first;
    const int32_t* all_end = all + record.count;
    const bool is_last_slice = first_neuron_ + width == tray.shape.width;
    const int32_t* own = first_neuron_ == 0 ? all : std::lower_bound(all, all_end, first_neuron_);
    const int32_t* own_end = is_last_slice ? all_end : std::lower_bound(own, all_end, first_neuron_ + width);
    record.first += own - all;
    record.count = own_end - own;
  }
  return {.rows = request.rows,
          .records = records,
          .neurons = tray.neurons,
          .first_neuron = first_neuron_,
          .depths = tray.depths,
          .vector_gain = request.vector_gain};
}

}  // namespace rapidmoe
