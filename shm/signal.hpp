// The one way that threads and processes wait for each other: spin briefly, then sleep on a futex.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace rapidmoe {

// How a thread passes the time before it sleeps. A futex wake-up costs tens of microseconds, as much as a whole decode
// kernel, and far more if a virtual machine has lent the idle core out. So on its own core a thread spins, and then
// gives way at every turn for as long as the gap between two steps. On a core that others need it only gives way, and
// briefly: the scheduler keeps handing a yielding thread its share of the core.
struct Patience {
  std::chrono::microseconds spin, awake;

  static constexpr Patience on(bool own_core) {
    return {std::chrono::microseconds(own_core ? 200 : 0), std::chrono::microseconds(own_core ? 5000 : 20)};
  }
  static constexpr Patience none() { return {}; }
};

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A 32-bit word that can be waited on, on a cache line of its own. All-zero bytes are a valid Signal.
class alignas(64) Signal {
 public:
  uint32_t load() const { return value_.load(std::memory_order_acquire); }

  // Sequentially consistent, like the sleeper's count: either the writer sees the sleeper, or the kernel sees the
  // new value and does not put it to sleep.
  void store(uint32_t value) {
    value_.store(value);
    wake();
  }

  uint32_t add(int32_t amount) {
    const uint32_t value = value_.fetch_add(amount) + amount;
    wake();
    return value;
  }

  // Waits until `ready(value)`. Returns false if `timeout_s` passes first.
  template <class Ready>
  bool wait(Ready ready, Patience patience, double timeout_s) {
    using Clock = std::chrono::steady_clock;
    if (ready(load())) return true;
    const auto start = Clock::now();
    for (Clock::duration waited{}; waited < patience.awake; waited = Clock::now() - start) {
      const bool yields = waited >= patience.spin;
      if (yields) sched_yield();
      for (int turn = 0; turn < (yields ? 1 : 32); ++turn) {
        if (ready(load())) return true;
        cpu_relax();
      }
    }
    for (uint32_t seen = load(); !ready(seen); seen = load()) {
      const double left_s = timeout_s - std::chrono::duration<double>(Clock::now() - start).count();
      if (left_s <= 0) return false;
      const timespec left{time_t(left_s), long((left_s - double(time_t(left_s))) * 1e9)};
      sleepers_.fetch_add(1);
      syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &left, nullptr, 0);
      sleepers_.fetch_sub(1);
    }
    return true;
  }

 private:
  void wake() {
    if (sleepers_.load() != 0) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace rapidmoe
