// One GPU worker's mailbox at one CPU worker: room for one request and its reply.
//
// Every part starts on a cache line. T is `rows`, H `hidden`, and N = T x `top_k` x `width`: every routed neuron.
//
//   part          type                 writer
//   requested     Signal               GPU worker raises it, CPU worker lowers it
//   answered      Signal               CPU worker raises it, GPU worker lowers it
//   expected      Signal               GPU worker, while its stream may raise `requested`
//   request       Request              GPU worker
//   refused       u32                  CPU worker raises it, GPU worker lowers it
//   inputs        f32 [T, H]           GPU worker   the layer's input, rotated if its recipe rotates
//   records       Record [T x top_k]   GPU worker
//   neurons       i32 [N]              GPU worker   ascending within a record
//   gate, up      f32 [N] each         GPU worker   base pre-activations of those neurons
//   activations   f32 [N]              CPU worker   their corrected activations
//   outputs       f32 [T, H]           CPU worker   the CPU's share of the layer's output, likewise
//
//   idle --post--> requested --take--> being served --answer--> answered --await_answer--> idle
//
// The signals are flags and not counters because a CUDA graph can only write and wait for constants. A CPU worker
// sleeps on one doorbell for all its mailboxes. A stream cannot ring that, so the host rings once before a step, and
// the CPU worker polls until the step is over.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <utility>

#include "shm/signal.hpp"

namespace rapidmoe {

enum class RecordKind : int32_t { refine = 1 };

// One routed expert of one row. Its neurons are entries [first, first + count) of the per-neuron arrays.
struct Record {
  RecordKind kind;
  int32_t row;
  int32_t expert;
  float weight;
  int32_t first;
  int32_t count;
};

struct Request {
  int32_t layer;
  int32_t urgent;  // a decode step: served first, and a prefill request gives way to it
  int32_t rows;
  int32_t records;
  int32_t entries;
};

struct MailboxShape {
  int64_t rows, top_k, width, hidden;

  int64_t records() const { return rows * top_k; }
  int64_t entries() const { return records() * width; }
};

class Mailbox {
 public:
  static size_t bytes(MailboxShape shape) { return Mailbox(shape, nullptr, nullptr).bytes_; }

  Mailbox(MailboxShape shape, void* region, Signal* doorbell) : shape(shape), doorbell(doorbell) {
    if (shape.rows < 1 || shape.top_k < 1 || shape.width < 1 || shape.hidden < 1 || shape.entries() > INT32_MAX)
      throw std::invalid_argument("a mailbox holds between 1 and 2^31 - 1 neurons");
    const auto place = [&]<class T>(T*& part, int64_t count) {
      part = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(region) + bytes_);
      bytes_ += (count * sizeof(T) + 63) / 64 * 64;
    };
    place(requested, 1);
    place(answered, 1);
    place(expected_, 1);
    place(request, 1);
    place(refused_, 1);
    place(inputs, shape.rows * shape.hidden);
    place(records, shape.records());
    place(neurons, shape.entries());
    place(gate, shape.entries());
    place(up, shape.entries());
    place(activations, shape.entries());
    place(outputs, shape.rows * shape.hidden);
  }

  // The GPU worker's side.
  void post() {
    requested->store(1);
    doorbell->add(1);
  }

  void expect(bool requests) {
    expected_->store(requests);
    if (requests) doorbell->add(1);
  }

  void await_answer(Patience patience) {
    if (!answered->wait([](uint32_t flag) { return flag != 0; }, patience, kAnswerTimeoutS))
      throw std::runtime_error("the CPU worker did not answer in time");
    answered->store(0);
    check_refusal();
  }

  void check_refusal() {
    if (std::exchange(*refused_, 0)) throw std::runtime_error("the CPU worker refused a malformed request");
  }

  // The CPU worker's side.
  bool pending() const { return requested->load() != 0; }
  bool expected() const { return expected_->load() != 0; }
  void take() { requested->store(0); }

  void answer(bool refused) {
    if (refused) *refused_ = 1;
    answered->store(1);
  }

  const MailboxShape shape;
  Signal* const doorbell;
  Signal *requested, *answered;
  Request* request;
  Record* records;
  int32_t* neurons;
  float *inputs, *gate, *up, *activations, *outputs;

 private:
  // Far beyond any real request: the launcher ends a process as soon as its peer dies.
  static constexpr double kAnswerTimeoutS = 120;

  Signal* expected_;
  uint32_t* refused_;
  size_t bytes_ = 0;
};

}  // namespace rapidmoe
