// Provides the one way that threads and processes wait for each other: they spin briefly, and then sleep on a futex.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstddef>
#include <cstdint>

namespace rapidmoe {

constexpr size_t kCacheLineBytes = 64;

// Says how a waiting thread passes the time before it sleeps. Both durations count from the start of the wait.
//
// A futex wake-up costs tens of microseconds, as much as a whole decode kernel, and far more if a virtual machine has
// lent the idle core out. So a thread on a core of its own spins, and then keeps yielding for as long as the gap
// between two steps lasts. On a shared core it only yields, and briefly, because the kernel's scheduler keeps giving a
// yielding thread its part of the core.
struct WaitPolicy {
  std::chrono::microseconds yield_after;
  std::chrono::microseconds sleep_after;

  static constexpr WaitPolicy for_core(bool own_core) {
    using std::chrono::microseconds;
    if (own_core) return {.yield_after = microseconds(200), .sleep_after = microseconds(5000)};
    return {.yield_after = microseconds(0), .sleep_after = microseconds(20)};
  }
  static constexpr WaitPolicy sleep_at_once() { return {}; }
};

// Tells the CPU that this thread is in a spin loop.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Holds a 32-bit word that can be waited on, on a cache line of its own. All-zero bytes are a valid Signal.
class alignas(kCacheLineBytes) Signal {
 public:
  uint32_t load() const { return value_.load(std::memory_order_acquire); }

  // Sets the value and wakes every waiter. The store is sequentially consistent, like the count of sleepers, so either
  // the writer sees the sleeper, or the kernel sees the new value and does not put the waiter to sleep.
  void store(uint32_t value) {
    value_.store(value);
    wake_sleepers();
  }

  // Adds to the value, wakes every waiter, and returns the new value.
  uint32_t add(int32_t amount) {
    const uint32_t value = value_.fetch_add(amount) + amount;
    wake_sleepers();
    return value;
  }

  // Waits until `ready(value)` holds. Returns false if `timeout_s` passes first.
  template <class Ready>
  bool wait(Ready ready, WaitPolicy policy, double timeout_s) {
    using Clock = std::chrono::steady_clock;
    if (ready(load())) return true;
    const auto start = Clock::now();
    for (Clock::duration waited{}; waited < policy.sleep_after; waited = Clock::now() - start) {
      const bool yielding = waited >= policy.yield_after;
      if (yielding) sched_yield();
      const int polls = yielding ? 1 : kPollsPerClockRead;
      for (int poll = 0; poll < polls; ++poll) {
        if (ready(load())) return true;
        cpu_relax();
      }
    }
    for (uint32_t seen = load(); !ready(seen); seen = load()) {
      const double remaining_s = timeout_s - std::chrono::duration<double>(Clock::now() - start).count();
      if (remaining_s <= 0) return false;
      sleep_while_equal(seen, remaining_s);
    }
    return true;
  }

 private:
  static constexpr int kPollsPerClockRead = 32;

  void sleep_while_equal(uint32_t seen, double timeout_s) {
    const time_t whole_s = time_t(timeout_s);
    const timespec timeout{.tv_sec = whole_s, .tv_nsec = long((timeout_s - double(whole_s)) * 1e9)};
    sleepers_.fetch_add(1);
    syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &timeout, nullptr, 0);
    sleepers_.fetch_sub(1);
  }

  void wake_sleepers() {
    if (sleepers_.load() != 0) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};  // A writer skips the system call while this is zero.
};

}  // namespace rapidmoe
