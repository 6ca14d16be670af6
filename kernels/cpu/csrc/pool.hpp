// Provides a thread pool for jobs that last a few microseconds. The calling thread works too, as thread 0.
//
// A *job* is one parallel loop, and ends in a barrier. A *task* is one iteration of it.
#pragma once

#include <algorithm>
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

// Holds cache-line-aligned memory that only grows, so that a warm step allocates nothing.
template <class T>
class Buffer {
 public:
  // Returns room for `count` values. If the buffer has to grow, its contents become zero.
  T* reserve(size_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(CacheLine) - 1) / sizeof(CacheLine);
    if (lines > lines_.size()) lines_ = std::vector<CacheLine>(lines + lines / 4);
    return data();
  }
  T* data() { return reinterpret_cast<T*>(lines_.data()); }

 private:
  struct alignas(kCacheLineBytes) CacheLine {
    std::byte bytes[kCacheLineBytes];
  };
  std::vector<CacheLine> lines_;
};

using Bytes = std::span<const std::byte>;

// Runs one job at a time on a fixed set of threads, which steal tasks from each other.
class Pool {
 public:
  // `own_cores` says that no other thread needs these cores, so that the pool's threads may spin while they wait.
  Pool(int threads, bool own_cores);
  ~Pool();

  int threads() const { return int(thread_states_.size()); }
  WaitPolicy wait_policy() const { return WaitPolicy::for_core(own_cores_); }

  // Counts the work that has been divided among the threads so far. A job that thread 0 runs alone is left out.
  struct Tally {
    int64_t jobs;
    int64_t tasks;
  };
  Tally tally() const { return tally_; }

  // Pins thread n to cpus[n], where thread 0 is the caller. Returns false if the kernel refuses any of them.
  bool pin(const std::vector<int>& cpus);

  // Announces the weights that a coming job will divide equally among the threads. An idle worker thread on a core of
  // its own prefetches the start of its part, so that the memory bus is not idle while thread 0 works alone.
  void expect(Bytes weights) {
    expected_bytes_per_thread_.store(weights.size() / threads(), std::memory_order_relaxed);
    expected_weights_.store(weights.data(), std::memory_order_relaxed);
  }

  // Returns memory that is private to one thread. Its contents last until that thread's task ends.
  template <class T>
  T* scratch(int thread, size_t count) {
    return reinterpret_cast<T*>(thread_states_[thread].scratch.reserve(count * sizeof(T)));
  }

  // Calls body(task, thread) for every task, and returns when all are done. The body must not throw.
  //
  // Each thread gets a contiguous range of tasks, and then steals from the ends of the others' ranges. The job is over
  // when its tasks are, and not when every thread has checked in, so a sleeping or descheduled thread delays nobody.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    if (tasks <= 1 || threads() == 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    body_ = &body;
    call_body_ = [](const void* body, int64_t task, int thread) { (*static_cast<const Body*>(body))(task, thread); };
    dispatch(tasks);
  }

  // Cuts [0, count) into ranges of at most `grain` items, and calls body(first, end, thread) for each range.
  template <class Body>
  void run_ranges(int64_t count, int64_t grain, const Body& body) {
    const int64_t tasks = (count + grain - 1) / grain;
    run(tasks, [&](int64_t task, int thread) { body(task * grain, std::min(count, (task + 1) * grain), thread); });
  }

 private:
  // Each thread's state has two cache lines to itself, because CPUs fetch lines in pairs.
  struct alignas(2 * kCacheLineBytes) ThreadState {
    // The low half is the first task of this thread's range that nobody has claimed. The high half is the range's end.
    std::atomic<uint64_t> unclaimed{0};
    Buffer<std::byte> scratch;
  };

  // Records which weights an idle thread is prefetching, and how far into its part it has come.
  struct PrefetchProgress {
    const std::byte* weights = nullptr;
    size_t bytes = 0;
  };

  void dispatch(int64_t tasks);
  void run_available_tasks(int thread);
  void worker_loop(int thread);
  bool prefetch_next_burst(int thread, PrefetchProgress& progress) const;

  const bool own_cores_;
  std::vector<ThreadState> thread_states_;
  std::vector<std::thread> workers_;  // These are the threads from 1 on.

  // A thread reads these two only while it holds a claimed task, which keeps the job alive.
  const void* body_ = nullptr;
  void (*call_body_)(const void*, int64_t, int) = nullptr;

  Signal jobs_started_;
  Signal unfinished_tasks_;
  std::atomic<bool> stopping_{false};

  // A worker may see one of these two changed without the other. That costs a useless prefetch, which cannot fault.
  alignas(kCacheLineBytes) std::atomic<const std::byte*> expected_weights_{nullptr};
  std::atomic<size_t> expected_bytes_per_thread_{0};

  alignas(kCacheLineBytes) Tally tally_{};
};

}  // namespace rapidmoe
