// How a thread waits: it spins for some microseconds, then sleeps on its window's bell.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <ctime>
#include <functional>
#include <utility>

#include "core/window.hpp"

namespace ferry::cpu {

// The bell's low bit says that someone may be asleep. A sleeper sets it and then polls once more; a waker
// writes its flag and then looks at the bit. With a full fence inside each, one sees the other.
class Idler {
 public:
  // While it lives, the thread that made it does `work` whenever it has slept.
  class AfterNaps {
   public:
    explicit AfterNaps(std::function<void()> work)
        : work_(std::move(work)), outer_(std::exchange(current(), this)) {}
    AfterNaps(const AfterNaps&) = delete;
    AfterNaps& operator=(const AfterNaps&) = delete;
    ~AfterNaps() { current() = outer_; }

    static void run() {
      if (current() != nullptr) current()->work_();
    }

   private:
    static const AfterNaps*& current() {
      thread_local const AfterNaps* innermost = nullptr;
      return innermost;
    }

    std::function<void()> work_;
    const AfterNaps* outer_;
  };

  explicit Idler(byte* window) : bell_(core::WindowLayout::bell(window)) {}

  void reset() {
    spins_ = 0;
    armed_ = 0;
  }

  void pause() {
    if (spins_ < kSpins) {
      ++spins_;
      relax();
    } else if (armed_ == 0) {
      armed_ = std::atomic_ref(bell_).fetch_or(1, std::memory_order_relaxed) | 1U;
      std::atomic_thread_fence(std::memory_order_seq_cst);
    } else {
      // The nap is bounded because deadlines pass without a bell.
      const timespec nap{0, 20'000'000};
      ::syscall(SYS_futex, &bell_, FUTEX_WAIT, armed_, &nap);
      armed_ = 0;
      AfterNaps::run();
    }
  }

  static void wake(byte* window) {
    u32& word = core::WindowLayout::bell(window);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    u32 seen = core::load_relaxed(word);
    // If the exchange fails, another waker has rung since the flag was written.
    if ((seen & 1U) != 0 &&
        std::atomic_ref(word).compare_exchange_strong(seen, seen + 1, std::memory_order_relaxed)) {
      ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
    }
  }

  static u64 now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

 private:
  static constexpr i32 kSpins = 256;

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  u32& bell_;
  i32 spins_ = 0;
  u32 armed_ = 0;
};

}  // namespace ferry::cpu
