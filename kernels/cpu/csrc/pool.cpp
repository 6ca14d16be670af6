#include "pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <stdexcept>

namespace rapidmoe {
namespace {

constexpr double kHourS = 3600;
// At most about an L2 cache's worth, in bursts small enough that the core does not drop them.
constexpr size_t kMostFetched = 1 << 20, kBurst = 1024;

// Takes one task from the front of a share (its owner) or the back (a thief). Returns -1 if it is empty.
int64_t claim(std::atomic<uint64_t>& share, bool front) {
  uint64_t seen = share.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    const uint64_t rest = front ? seen + 1 : seen - (uint64_t(1) << 32);
    if (share.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed))
      return front ? uint32_t(seen) : int64_t(rest >> 32);
  }
  return -1;
}

}  // namespace

Pool::Pool(int threads, bool own_cores) : own_cores_(own_cores), slots_(std::max(threads, 0)) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread] { idle(thread); });
    pthread_setname_np(helpers_.back().native_handle(), "rapidmoe-pool");
  }
}

Pool::~Pool() {
  stopping_ = true;
  jobs_.add(1);
  for (auto& helper : helpers_) helper.join();
}

bool Pool::pin(const std::vector<int>& cpus) {
  if (int(cpus.size()) != threads()) throw std::invalid_argument("pin needs one CPU for each thread");
  bool pinned = true;
  for (int thread = 0; thread < threads(); ++thread) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpus[thread], &set);
    const pthread_t handle = thread == 0 ? pthread_self() : helpers_[thread - 1].native_handle();
    pinned &= pthread_setaffinity_np(handle, sizeof set, &set) == 0;
  }
  return pinned;
}

void Pool::dispatch(int64_t tasks) {
  ++tally_.jobs, tally_.tasks += tasks;
  unfinished_.store(uint32_t(tasks));
  for (int64_t thread = 0, n = threads(); thread < n; ++thread) {
    const uint64_t first = tasks * thread / n, end = tasks * (thread + 1) / n;
    slots_[thread].share.store(first | end << 32, std::memory_order_release);
  }
  jobs_.add(1);
  work(0);
  while (!unfinished_.wait([](uint32_t left) { return left == 0; }, patience(), kHourS)) {
  }
}

// A thread reports its own share before it looks for more: among many threads, the look takes microseconds.
void Pool::work(int thread) {
  for (int step = 0; step < threads(); ++step) {
    auto& share = slots_[(thread + step) % threads()].share;
    int32_t done = 0;
    for (int64_t task; (task = claim(share, step == 0)) >= 0; ++done) call_(body_, task, thread);
    if (done > 0 && unfinished_.add(-done) == 0) return;
  }
}

void Pool::idle(int thread) {
  Fetched fetched;
  for (uint32_t seen = 0; !stopping_;) {
    while (own_cores_ && jobs_.load() == seen && fetch_more(thread, fetched)) cpu_relax();
    jobs_.wait([=](uint32_t jobs) { return jobs != seen; }, patience(), kHourS);
    seen = jobs_.load();
    work(thread);
  }
}

bool Pool::fetch_more(int thread, Fetched& so_far) const {
  const std::byte* weights = expected_.load(std::memory_order_relaxed);
  const size_t share = expected_share_.load(std::memory_order_relaxed);
  if (so_far.weights != weights) so_far = {weights, 0};
  if (!weights || so_far.bytes >= std::min(share, kMostFetched)) return false;
  for (size_t at = 0; at < kBurst; at += 64) __builtin_prefetch(weights + thread * share + so_far.bytes + at, 0, 2);
  so_far.bytes += kBurst;
  return true;
}

}  // namespace rapidmoe
