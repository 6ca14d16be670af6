// Implements the thread pool's work stealing and its idle loop.
#include "pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <stdexcept>

namespace rapidmoe {
namespace {

// The pool's waits have no deadline. One that times out simply starts again.
constexpr double kWaitTimeoutS = 3600;

// A thread prefetches at most about an L2 cache's worth, in bursts small enough that the core does not drop them.
constexpr size_t kMaxPrefetchBytes = 1 << 20;
constexpr size_t kPrefetchBurstBytes = 1024;
constexpr int kPrefetchForRead = 0;
constexpr int kPrefetchIntoL2 = 2;

constexpr int64_t kNoTask = -1;

// A range of tasks is packed into one word, so that one compare-and-swap can claim a task from either end.
constexpr uint64_t pack_range(uint64_t first, uint64_t end) { return first | (end << 32); }
constexpr uint32_t range_first(uint64_t range) { return uint32_t(range); }
constexpr uint32_t range_end(uint64_t range) { return uint32_t(range >> 32); }

// Claims one task, or returns kNoTask. A range's owner takes from its front, and any other thread from its back.
int64_t claim_task(std::atomic<uint64_t>& unclaimed, bool from_front) {
  uint64_t range = unclaimed.load(std::memory_order_relaxed);
  while (range_first(range) < range_end(range)) {
    const uint64_t rest = from_front ? range + pack_range(1, 0) : range - pack_range(0, 1);
    if (unclaimed.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed))
      return from_front ? range_first(range) : range_end(rest);
  }
  return kNoTask;
}

}  // namespace

Pool::Pool(int threads, bool own_cores) : own_cores_(own_cores), thread_states_(std::max(threads, 0)) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back([this, thread] { worker_loop(thread); });
    pthread_setname_np(workers_.back().native_handle(), "rapidmoe-pool");
  }
}

Pool::~Pool() {
  stopping_ = true;
  jobs_started_.add(1);
  for (std::thread& worker : workers_) worker.join();
}

bool Pool::pin(const std::vector<int>& cpus) {
  if (int(cpus.size()) != threads()) throw std::invalid_argument("pin needs one CPU for each thread");
  bool all_pinned = true;
  for (int thread = 0; thread < threads(); ++thread) {
    cpu_set_t cpu_set;
    CPU_ZERO(&cpu_set);
    CPU_SET(cpus[thread], &cpu_set);
    const pthread_t handle = thread == 0 ? pthread_self() : workers_[thread - 1].native_handle();
    if (pthread_setaffinity_np(handle, sizeof cpu_set, &cpu_set) != 0) all_pinned = false;
  }
  return all_pinned;
}

// Gives each thread an equal range of the tasks, wakes the workers, and works alongside them until all are done.
void Pool::dispatch(int64_t tasks) {
  ++tally_.jobs;
  tally_.tasks += tasks;
  unfinished_tasks_.store(uint32_t(tasks));
  const int64_t thread_count = threads();
  for (int64_t thread = 0; thread < thread_count; ++thread) {
    const uint64_t first = tasks * thread / thread_count;
    const uint64_t end = tasks * (thread + 1) / thread_count;
    thread_states_[thread].unclaimed.store(pack_range(first, end), std::memory_order_release);
  }
  jobs_started_.add(1);
  run_available_tasks(0);
  const auto all_done = [](uint32_t unfinished) { return unfinished == 0; };
  while (!unfinished_tasks_.wait(all_done, wait_policy(), kWaitTimeoutS)) {
  }
}

// Runs the thread's own tasks, and then steals from each other thread. It reports the tasks of one range as finished
// before it looks at the next, because among many threads the search takes microseconds.
void Pool::run_available_tasks(int thread) {
  for (int offset = 0; offset < threads(); ++offset) {
    std::atomic<uint64_t>& unclaimed = thread_states_[(thread + offset) % threads()].unclaimed;
    const bool own_range = offset == 0;
    int32_t finished = 0;
    for (int64_t task = claim_task(unclaimed, own_range); task != kNoTask; task = claim_task(unclaimed, own_range)) {
      call_body_(body_, task, thread);
      ++finished;
    }
    if (finished == 0) continue;
    const uint32_t unfinished = unfinished_tasks_.add(-finished);
    if (unfinished == 0) return;
  }
}

// Runs on each worker thread until the pool is destroyed. Between jobs it prefetches the expected weights.
void Pool::worker_loop(int thread) {
  PrefetchProgress progress;
  uint32_t jobs_seen = 0;
  while (!stopping_) {
    while (own_cores_ && jobs_started_.load() == jobs_seen && prefetch_next_burst(thread, progress)) cpu_relax();
    jobs_started_.wait([=](uint32_t jobs) { return jobs != jobs_seen; }, wait_policy(), kWaitTimeoutS);
    jobs_seen = jobs_started_.load();
    // Thread 0 has just written these, and fetching them one after the other would take as long as a short task.
    __builtin_prefetch(&thread_states_[thread].unclaimed, /*write=*/1);
    __builtin_prefetch(&body_);
    run_available_tasks(thread);
  }
}

// Prefetches a little more of this thread's part of the expected weights. Returns false if there is no more to do.
bool Pool::prefetch_next_burst(int thread, PrefetchProgress& progress) const {
  const std::byte* weights = expected_weights_.load(std::memory_order_relaxed);
  const size_t bytes_per_thread = expected_bytes_per_thread_.load(std::memory_order_relaxed);
  if (progress.weights != weights) progress = {.weights = weights, .bytes = 0};
  if (!weights || progress.bytes >= std::min(bytes_per_thread, kMaxPrefetchBytes)) return false;
  const std::byte* burst = weights + thread * bytes_per_thread + progress.bytes;
  for (size_t offset = 0; offset < kPrefetchBurstBytes; offset += kCacheLineBytes)
    __builtin_prefetch(burst + offset, kPrefetchForRead, kPrefetchIntoL2);
  progress.bytes += kPrefetchBurstBytes;
  return true;
}

}  // namespace rapidmoe
