// Defines the shared memory through which one GPU worker sends requests to its CPU workers and gets their replies.
//
// A *mailbox* is that memory. It is divided into *trays*, each with room for one request and its reply, so that
// requests of different kinds can be in flight at once. Every expert's neurons are divided into S *slices*, and one CPU
// worker answers for each slice. All of them read the same request, so it crosses PCIe once however many there are. A
// *doorbell* is a counter outside the mailbox on which a CPU worker sleeps. It has one for all of its mailboxes.
//
// clang-format off
//
// The mailbox holds these, in this order:
//
//   member       type     purpose
//   -----------  -------  ------------------------------------------------------------------------------------------
//   expected     Signal   The GPU worker raises it for the length of a step whose requests will ring no doorbell.
//   refining     Tray     Asks the CPU workers to add the residuals of the listed neurons.
//   missing      Tray     Asks them to compute whole experts, whose bases the device does not hold.
//   staging[2]   Tray     Asks them to put experts' weights into the tray, for the device to copy.
//
// Each tray holds the parts below, in this order, and each part starts on a cache line. T is `rows`, K is `top_k`,
// H is `hidden`, and N = T x K x `width` has room for every neuron of every routed expert. The missing tray has N = 0.
// A staging tray has T = kStagedExperts, K = 1, H = 0 and N = 0, and only a staging tray has B = `staging_bytes` > 0.
//
//   part         type            writer   contents
//   -----------  --------------  -------  --------------------------------------------------------------------------
//   requested    Signal [S]      both     The GPU worker raises them all, and each CPU worker lowers its own.
//   answered     Signal [S]      both     Each CPU worker raises its own, and the GPU worker lowers them to post.
//   request      Request         GPU      The layer, the urgency, and how much of each array is in use.
//   refused      u32             both     A CPU worker raises it for a malformed request. The GPU worker lowers it.
//   busy         BusyTime [S]    CPU      The nanoseconds that each CPU worker has spent on this tray in all.
//   inputs       f32 [T, H]      GPU      The layer's input, rotated if the recipe rotates it.
//   records      Record [T x K]  GPU      One for each routed expert of each row, or for each expert to stage.
//   neurons      i32 [N]         GPU      The neurons to refine, ascending within each record.
//   depths       u8 [N]          GPU      How many stages of the residual each of their three vectors reads.
//   gate         f32 [N]         both     The bases' gate values of those neurons. CPU workers correct them in place.
//   up           f32 [N]         both     The bases' up values of those neurons, which are corrected likewise.
//   activations  f32 [N]         CPU      The corrected activations of those neurons.
//   outputs      f32 [S, T, H]   CPU      Each CPU worker's term of the layer's output, rotated like the input.
//   refined      i32 [S, T]      CPU      In the missing tray, the cost of what each CPU worker refined for each row.
//   staged       u8 [B]          CPU      The first plane (weights/planes.py) of every expert, then the next plane...
//
// For each slice, a tray goes round these states:
//
//   idle or answered --post--> requested --take--> being served --answer--> answered
//
// clang-format on
//
// `requested` and `answered` are flags and not counters, because a CUDA graph can only write and wait for constants.
// For the same reason a CUDA stream cannot ring a doorbell. So the host raises `expected` and rings once before a step,
// and the CPU workers poll their trays until the step is over.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

#include "shm/signal.hpp"

namespace rapidmoe {

// Describes one routed expert of one row. A record with a weight of 0 asks for nothing.
// The Triton kernels write this struct and the next as 32-bit words, in the order of their fields.
struct Record {
  int32_t row;
  int32_t expert;
  float weight;  // This is the router's weight.
  // In the missing tray, a vector is refined if its score reaches this. If the recipe refines an expert whole or not at
  // all, the threshold is 0 or infinity.
  float threshold;
  // The record's neurons are the entries [first, first + count) of `neurons` and the other per-neuron arrays.
  int32_t first;
  int32_t count;
};

// Holds the header of a tray's request.
struct Request {
  int32_t layer;
  int32_t urgent;     // Decode and staging requests are urgent. They go first, and a prefill request pauses for them.
  int32_t rows;       // This many rows of `inputs` are in use.
  int32_t records;    // This many records are in use.
  int32_t entries;    // No record reaches past this many entries of the per-neuron arrays.
  int32_t stage = 0;  // A staging request asks for this stage of the experts' residuals, or with 0 for their bases.
  float vector_gain = 1;  // Refining multiplies an activation by this for each of its vectors that stays rough.
};

// Gives the capacity of a mailbox, or of one of its trays.
struct MailboxShape {
  int64_t rows;           // This is the most tokens in one step.
  int64_t top_k;          // Each token is routed to this many experts.
  int64_t width;          // Each expert has this many neurons.
  int64_t hidden;         // This is the model's hidden size.
  int64_t slices;         // This many CPU workers answer each request.
  int64_t staging_bytes;  // Each staging tray has this much room for weights.

  int64_t records() const { return rows * top_k; }
  int64_t entries() const { return records() * width; }
};

// One staging request asks for at most this many experts.
constexpr int kStagedExperts = 64;

// Points to the parts of one request and its reply. It does not own their memory.
class Tray {
 public:
  // Lays the parts out from `next_address` on, and advances that address past them.
  Tray(MailboxShape shape, uintptr_t& next_address, std::vector<Signal*> doorbells)
      : shape(shape), doorbells_(std::move(doorbells)) {
    const auto allocate = [&]<class T>(T*& part, int64_t count) {
      part = reinterpret_cast<T*>(next_address);
      const size_t cache_lines = (count * sizeof(T) + kCacheLineBytes - 1) / kCacheLineBytes;
      next_address += cache_lines * kCacheLineBytes;
    };
    allocate(requested, shape.slices);
    allocate(answered, shape.slices);
    allocate(request, 1);
    allocate(refused_, 1);
    allocate(busy_, shape.slices);
    allocate(inputs, shape.rows * shape.hidden);
    allocate(records, shape.records());
    allocate(neurons, shape.entries());
    allocate(depths, shape.entries());
    allocate(gate, shape.entries());
    allocate(up, shape.entries());
    allocate(activations, shape.entries());
    allocate(outputs, shape.slices * shape.rows * shape.hidden);
    allocate(refined, shape.slices * shape.rows);
    allocate(staged, shape.staging_bytes);
  }

  // The GPU worker calls the following methods.

  // Hands the request that has been written to every CPU worker, and wakes them.
  void post() {
    for (int slice = 0; slice < shape.slices; ++slice) {
      answered[slice].store(0);
      requested[slice].store(1);
      doorbells_[slice]->add(1);
    }
  }

  // Waits until every CPU worker has answered. Throws if one refuses the request or takes too long.
  void await_answer(WaitPolicy policy) {
    const auto raised = [](uint32_t flag) { return flag != 0; };
    for (int slice = 0; slice < shape.slices; ++slice) {
      if (!answered[slice].wait(raised, policy, kAnswerTimeoutS))
        throw std::runtime_error("the CPU worker did not answer in time");
    }
    check_refusal();
  }

  // Throws if a CPU worker has refused a request since the last check.
  void check_refusal() {
    if (std::atomic_ref(*refused_).exchange(0)) throw std::runtime_error("the CPU worker refused a malformed request");
  }

  // Returns the time that the slowest CPU worker has spent on this tray so far. Any thread may call it.
  int64_t busy_ns() const {
    int64_t longest_ns = 0;
    for (int slice = 0; slice < shape.slices; ++slice) longest_ns = std::max(longest_ns, busy_[slice].ns.load());
    return longest_ns;
  }

  // Each CPU worker calls the following methods, with its own slice.

  // `take` lowers the flag of a `pending` request, as the CPU worker begins on it.
  bool pending(int slice) const { return requested[slice].load() != 0; }
  void take(int slice) { requested[slice].store(0); }
  float* outputs_of(int slice) const { return outputs + slice * shape.rows * shape.hidden; }
  int32_t* refined_by(int slice) const { return refined + slice * shape.rows; }

  // Tells the GPU worker that this slice's reply has been written, or that the request is refused.
  void answer(int slice, bool refused, int64_t took_ns = 0) {
    busy_[slice].ns += took_ns;
    if (refused) std::atomic_ref(*refused_).store(1);
    answered[slice].store(1);
  }

  // The table at the top of this file describes the parts.
  const MailboxShape shape;
  Signal* requested;
  Signal* answered;
  Request* request;
  float* inputs;
  Record* records;
  int32_t* neurons;
  uint8_t* depths;
  float* gate;
  float* up;
  float* activations;
  float* outputs;
  int32_t* refined;
  uint8_t* staged;

 private:
  // No real request takes nearly this long, and the launcher ends a process as soon as its peer dies.
  static constexpr double kAnswerTimeoutS = 120;

  // Each CPU worker's counter has a cache line of its own.
  struct alignas(kCacheLineBytes) BusyTime {
    std::atomic<int64_t> ns;
  };

  std::vector<Signal*> doorbells_;
  uint32_t* refused_;
  BusyTime* busy_;
};

// Lays the four trays out over a zeroed region, which it does not own. Each process has its own Mailbox object.
class Mailbox {
 public:
  // Returns the size of the region that a mailbox of this shape needs, by laying one out at address zero.
  static size_t bytes(MailboxShape shape) { return Mailbox(shape, nullptr, {}).end_address_; }

  Mailbox(MailboxShape shape, void* region, const std::vector<Signal*>& doorbells)
      : shape(checked(shape)),
        doorbells(doorbells),
        expected(static_cast<Signal*>(region)),
        end_address_(reinterpret_cast<uintptr_t>(region) + sizeof(Signal)),
        refining(append_tray(refining_shape())),
        missing(append_tray(missing_shape())),
        staging{append_tray(staging_shape()), append_tray(staging_shape())} {}

  // Tells the CPU workers whether to poll for requests that ring no doorbell.
  void expect(bool requests) {
    expected->store(requests);
    if (!requests) return;
    for (Signal* doorbell : doorbells) doorbell->add(1);
  }

  const MailboxShape shape;
  const std::vector<Signal*> doorbells;  // There is one for each slice.
  Signal* const expected;

 private:
  static MailboxShape checked(MailboxShape shape) {
    if (shape.rows < 1 || shape.top_k < 1 || shape.width < 1 || shape.hidden < 1 || shape.entries() > INT32_MAX)
      throw std::invalid_argument("a mailbox holds between 1 and 2^31 - 1 neurons");
    if (shape.slices < 1 || shape.staging_bytes < 0) throw std::invalid_argument("a mailbox needs a slice");
    return shape;
  }

  MailboxShape refining_shape() const {
    MailboxShape tray = shape;
    tray.staging_bytes = 0;
    return tray;
  }

  // A miss is a whole expert, so this tray lists no neurons.
  MailboxShape missing_shape() const {
    MailboxShape tray = refining_shape();
    tray.width = 0;
    return tray;
  }

  // A staging request has one record for each expert, and no inputs or neurons.
  MailboxShape staging_shape() const {
    return {.rows = kStagedExperts,
            .top_k = 1,
            .width = 0,
            .hidden = 0,
            .slices = shape.slices,
            .staging_bytes = shape.staging_bytes};
  }

  Tray append_tray(MailboxShape tray_shape) { return Tray(tray_shape, end_address_, doorbells); }

  // This must be declared before the trays, whose initializers advance it.
  uintptr_t end_address_;

 public:
  Tray refining;
  Tray missing;
  std::array<Tray, 2> staging;
};

}  // namespace rapidmoe
