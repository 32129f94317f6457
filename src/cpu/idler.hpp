// How a thread waits: it spins for some microseconds, then sleeps on its window's bell.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <ctime>
#include <functional>
#include <span>
#include <utility>

#include "core/window.hpp"

namespace ferry::cpu {

// The bell's low bit says that someone may be asleep. A sleeper sets it and then polls once more; a waker
// writes its flag and then looks at the bit. With a full fence inside each, one sees the other.
//
// That fence also waits for the rows that the thread has stored. So a thread that has an idler looks at once
// without it, and again behind one fence for all bells when it next resets, pauses or drops the idler.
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

  explicit Idler(byte* window)
      : bell_(core::WindowLayout::bell(window)), outer_(std::exchange(innermost(), this)) {}
  Idler(const Idler&) = delete;
  Idler& operator=(const Idler&) = delete;
  ~Idler() {
    ring_owed();
    innermost() = outer_;
  }

  void reset() {
    ring_owed();
    spins_ = 0;
    armed_ = 0;
  }

  void pause() {
    ring_owed();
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
    u32& bell = core::WindowLayout::bell(window);
    if (innermost() == nullptr || !innermost()->owe(bell))
      std::atomic_thread_fence(std::memory_order_seq_cst);
    ring(bell);
  }

  static u64 now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

 private:
  static constexpr i32 kSpins = 256;

  static Idler*& innermost() {
    thread_local Idler* idler = nullptr;
    return idler;
  }

  static void ring(u32& bell) {
    u32 seen = core::load_relaxed(bell);
    // If the exchange fails, another waker has rung since the flag was written.
    if ((seen & 1U) != 0 &&
        std::atomic_ref(bell).compare_exchange_strong(seen, seen + 1, std::memory_order_relaxed)) {
      ::syscall(SYS_futex, &bell, FUTEX_WAKE, INT_MAX);
    }
  }

  // False if it has no room for another.
  bool owe(u32& bell) {
    const std::span owed(owed_.data(), owed_count_);
    if (std::ranges::find(owed, &bell) != owed.end()) return true;
    if (owed_count_ == owed_.size()) return false;
    owed_[owed_count_++] = &bell;
    return true;
  }

  void ring_owed() {
    if (owed_count_ == 0) return;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (u32* const bell : std::span(owed_.data(), std::exchange(owed_count_, 0))) ring(*bell);
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  u32& bell_;
  Idler* outer_;
  std::array<u32*, 8> owed_{};
  std::size_t owed_count_ = 0;
  i32 spins_ = 0;
  u32 armed_ = 0;
};

}  // namespace ferry::cpu
