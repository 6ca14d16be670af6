// A thread pool for jobs of a few microseconds. The calling thread is thread 0.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "shm/signal.hpp"

namespace rapidmoe {

// Cache-line-aligned memory that only grows, so that a warm step allocates nothing. Growing zeroes it.
template <class T>
class Buffer {
 public:
  T* reserve(size_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines + lines / 4);
    return data();
  }
  T* data() { return reinterpret_cast<T*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

using Bytes = std::span<const std::byte>;

class Pool {
 public:
  Pool(int threads, bool own_cores);
  ~Pool();

  int threads() const { return int(slots_.size()); }
  Patience patience() const { return Patience::on(own_cores_); }

  // What has been shared among the threads so far. Each job ends in a barrier.
  struct Tally {
    int64_t jobs, tasks;
  };
  Tally tally() const { return tally_; }

  // Pins thread n to cpus[n]; thread 0 is the caller. Returns false if the kernel refuses any.
  bool pin(const std::vector<int>& cpus);

  // Names the weights that a coming job will share out. A helper with no task and a core of its own prefetches the
  // start of its share, so the memory is not idle while thread 0 works alone.
  void expect(Bytes weights) {
    expected_share_.store(weights.size() / threads(), std::memory_order_relaxed);
    expected_.store(weights.data(), std::memory_order_relaxed);
  }

  // Memory private to one thread. Its contents last until that thread's task ends.
  template <class T>
  T* scratch(int thread, size_t count) {
    return reinterpret_cast<T*>(slots_[thread].scratch.reserve(count * sizeof(T)));
  }

  // Calls body(task, thread) for every task, and returns when all are done. Bodies must not throw.
  //
  // Each thread gets a contiguous share and then steals from the others' ends. The job is over when its tasks are,
  // not when every thread has checked in, so a sleeping or descheduled thread delays nobody.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    if (tasks <= 1 || threads() == 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* body, int64_t task, int thread) { (*static_cast<const Body*>(body))(task, thread); };
    dispatch(tasks);
  }

  // Calls body(first, last, thread) over [0, count) in ranges of at most `grain`.
  template <class Body>
  void run_ranges(int64_t count, int64_t grain, const Body& body) {
    run((count + grain - 1) / grain,
        [&](int64_t task, int thread) { body(task * grain, std::min(count, (task + 1) * grain), thread); });
  }

 private:
  struct alignas(128) Slot {
    std::atomic<uint64_t> share{0};  // unclaimed tasks: the first in the low half, the end in the high half
    Buffer<std::byte> scratch;
  };

  struct Fetched {
    const std::byte* weights = nullptr;
    size_t bytes = 0;
  };

  void dispatch(int64_t tasks);
  void work(int thread);
  void idle(int thread);
  bool fetch_more(int thread, Fetched& so_far) const;

  const bool own_cores_;
  std::vector<Slot> slots_;
  std::vector<std::thread> helpers_;
  // Read only while holding a claimed task, which keeps the job alive.
  const void* body_ = nullptr;
  void (*call_)(const void*, int64_t, int) = nullptr;
  Signal jobs_, unfinished_;
  std::atomic<bool> stopping_{false};
  // A helper may see one changed without the other. That costs only a useless prefetch, which cannot fault.
  alignas(64) std::atomic<const std::byte*> expected_{nullptr};
  std::atomic<size_t> expected_share_{0};
  alignas(64) Tally tally_{};
};

}  // namespace rapidmoe
