// One GPU worker's mailbox. It has four trays, each with room for one request and its reply:
//
//   refining      refine these neurons
//   missing       compute these experts, whose bases the device lacks
//   staging[2]    put these experts' weights here, for the device to copy
//
// S CPU workers answer it, each from its own slice of every expert's neurons, so a request crosses PCIe once however
// many there are. Every part starts on a cache line. T is `rows`, H `hidden`, and N = T x `top_k` x `width`: every
// routed neuron. A part that a tray has no use for is empty.
//
//   part          type                 writer
//   requested     Signal [S]           GPU worker raises them, each CPU worker lowers its own
//   answered      Signal [S]           each CPU worker raises its own, GPU worker lowers them
//   request       Request              GPU worker
//   refused       u32                  a CPU worker raises it, GPU worker lowers it
//   busy          i64 [S, 8]           CPU workers   the nanoseconds that each has spent on this tray, in its first
//   word inputs        f32 [T, H]           GPU worker    the layer's input, rotated if its recipe rotates records
//   Record [T x top_k]   GPU worker neurons       i32 [N]              GPU worker    ascending within a record gate, up
//   f32 [N] each         GPU worker    base pre-activations of those neurons activations   f32 [N]              CPU
//   workers   their corrected activations outputs       f32 [S, T, H]        CPU workers   their shares of the layer's
//   output, likewise rotated refined       i32 [S, T]           CPU workers   how many of the missed experts' neurons
//   they refined staged        bytes                CPU workers   each plane (weights/planes.py) of all the records'
//   experts in turn
//
//   idle --post--> requested --take--> being served --answer--> answered --await_answer--> idle
//
// The signals are flags and not counters because a CUDA graph can only write and wait for constants. A CPU worker
// sleeps on one doorbell for all its mailboxes. A stream cannot ring that, so the host raises `expected` and rings once
// before a step, and the CPU worker polls until the step is over.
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

// One routed expert of one row. With a weight of 0 it asks for nothing.
struct Record {
  int32_t row;
  int32_t expert;
  float weight;
  float threshold;       // of a miss: the score from which a neuron is refined. If experts are judged whole, 0 or inf
  int32_t first, count;  // its neurons, as entries of the per-neuron arrays
};

struct Request {
  int32_t layer;
  int32_t urgent;  // a decode step: served first, and a prefill request gives way to it
  int32_t rows;
  int32_t records;
  int32_t entries;
  int32_t residuals;  // stage those, and not the bases
};

struct MailboxShape {
  int64_t rows, top_k, width, hidden, slices, staging_bytes;

  int64_t records() const { return rows * top_k; }
  int64_t entries() const { return records() * width; }
};

constexpr int kStagedExperts = 64;  // the most in one request

class Tray {
 public:
  // Takes its parts from `next` on, and moves that past them.
  Tray(MailboxShape shape, uintptr_t& next, std::vector<Signal*> doorbells)
      : shape(shape), doorbells_(std::move(doorbells)) {
    const auto place = [&]<class T>(T*& part, int64_t count) {
      part = reinterpret_cast<T*>(next);
      next += (count * sizeof(T) + 63) / 64 * 64;
    };
    place(requested, shape.slices);
    place(answered, shape.slices);
    place(request, 1);
    place(refused_, 1);
    place(busy_, shape.slices);
    place(inputs, shape.rows * shape.hidden);
    place(records, shape.records());
    place(neurons, shape.entries());
    place(gate, shape.entries());
    place(up, shape.entries());
    place(activations, shape.entries());
    place(outputs, shape.slices * shape.rows * shape.hidden);
    place(refined, shape.slices * shape.rows);
    place(staged, shape.staging_bytes);
  }

  // The GPU worker's side.
  void post() {
    for (int slice = 0; slice < shape.slices; ++slice) requested[slice].store(1), doorbells_[slice]->add(1);
  }

  void await_answer(Patience patience) {
    for (int slice = 0; slice < shape.slices; ++slice) {
      if (!answered[slice].wait([](uint32_t flag) { return flag != 0; }, patience, kAnswerTimeoutS))
        throw std::runtime_error("the CPU worker did not answer in time");
      answered[slice].store(0);
    }
    check_refusal();
  }

  void check_refusal() {
    if (std::atomic_ref(*refused_).exchange(0)) throw std::runtime_error("the CPU worker refused a malformed request");
  }

  // The time that the slowest CPU worker has spent here so far. Any thread may ask.
  int64_t busy_ns() const {
    int64_t most = 0;
    for (int slice = 0; slice < shape.slices; ++slice) most = std::max(most, busy_[slice].ns.load());
    return most;
  }

  // A CPU worker's side.
  bool pending(int slice) const { return requested[slice].load() != 0; }
  void take(int slice) { requested[slice].store(0); }
  float* outputs_of(int slice) const { return outputs + slice * shape.rows * shape.hidden; }
  int32_t* refined_by(int slice) const { return refined + slice * shape.rows; }

  void answer(int slice, bool refused, int64_t took_ns = 0) {
    busy_[slice].ns += took_ns;
    if (refused) std::atomic_ref(*refused_).store(1);
    answered[slice].store(1);
  }

  const MailboxShape shape;
  Signal *requested, *answered;
  Request* request;
  Record* records;
  int32_t *neurons, *refined;
  float *inputs, *gate, *up, *activations, *outputs;
  uint8_t* staged;

 private:
  // Far beyond any real request: the launcher ends a process as soon as its peer dies.
  static constexpr double kAnswerTimeoutS = 120;

  struct alignas(64) Busy {
    std::atomic<int64_t> ns;
  };

  std::vector<Signal*> doorbells_;
  uint32_t* refused_;
  Busy* busy_;
};

class Mailbox {
 public:
  static size_t bytes(MailboxShape shape) { return Mailbox(shape, nullptr, {}).end_; }

  Mailbox(MailboxShape shape, void* region, const std::vector<Signal*>& doorbells)
      : shape(checked(shape)),
        doorbells(doorbells),
        expected(static_cast<Signal*>(region)),
        end_(reinterpret_cast<uintptr_t>(region) + sizeof(Signal)),
        refining({shape.rows, shape.top_k, shape.width, shape.hidden, shape.slices, 0}, end_, doorbells),
        missing({shape.rows, shape.top_k, 0, shape.hidden, shape.slices, 0}, end_, doorbells),
        staging{staging_tray(), staging_tray()} {}

  void expect(bool requests) {
    expected->store(requests);
    if (requests)
      for (Signal* doorbell : doorbells) doorbell->add(1);
  }

  const MailboxShape shape;
  const std::vector<Signal*> doorbells;  // by slice
  Signal* const expected;

 private:
  static MailboxShape checked(MailboxShape shape) {
    if (shape.rows < 1 || shape.top_k < 1 || shape.width < 1 || shape.hidden < 1 || shape.entries() > INT32_MAX)
      throw std::invalid_argument("a mailbox holds between 1 and 2^31 - 1 neurons");
    if (shape.slices < 1 || shape.staging_bytes < 0) throw std::invalid_argument("a mailbox needs a slice");
    return shape;
  }

  Tray staging_tray() { return {{kStagedExperts, 1, 0, 0, shape.slices, shape.staging_bytes}, end_, doorbells}; }

  uintptr_t end_;

 public:
  Tray refining, missing;
  std::array<Tray, 2> staging;
};

}  // namespace rapidmoe
