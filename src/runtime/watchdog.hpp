// Turns what the lanes post in their mailboxes into log lines, calls of the failure handlers, and exceptions.
// While a kernel waits, it also tells it which peers have died.
#pragma once

#include <deque>
#include <exception>
#include <mutex>
#include <span>

#include "core/mailbox.hpp"
#include "ferry/group.hpp"
#include "os/ticker.hpp"
#include "runtime/lookout.hpp"
#include "runtime/recorder.hpp"

namespace ferry::runtime {

// What a rank's kernels share with its host. See `core::Lane`.
struct Mail {
  std::span<core::Mailbox> boxes;
  std::span<u32> dead;
  std::span<core::Sighting> sightings;
  std::span<core::Loss> losses;
};

class Watchdog {
 public:
  // Its thread looks at the mailboxes, so that a program that only replays graphs hears of failures too.
  Watchdog(i32 rank, Mail mail, Lookout lookout, const Recorder& recorder, const GroupOptions& options);

  // Throws the timeout if there has been one.
  void throw_if_halted();
  // The same, or else throws the oldest refusal that has not been thrown yet.
  void throw_next();
  // A failure that the host found, to be thrown in its turn.
  void add(std::exception_ptr failure);
  [[nodiscard]] bool halted() const;
  [[nodiscard]] const Recorder& recorder() const { return recorder_; }
  [[nodiscard]] Liveness liveness(i32 rank);
  // The rank is another process from now on.
  void watch(i32 rank, const os::Identity& process);
  // With the timeout or else the last masked loss, if there has been one.
  std::filesystem::path dump(const std::filesystem::path& directory);
  // With no launch in flight.
  void clear();

 private:
  void collect();
  void collect_losses(i32 lane);
  void keep(std::exception_ptr failure);
  void announce(const Error& failure, const std::function<void()>& between) const;
  void dump_failure(const Timeout& timeout) const;
  void look_for_deaths();
  void hand_over_unthrown();

  using Clock = std::chrono::steady_clock;

  i32 rank_;
  Mail mail_;
  Lookout lookout_;
  Recorder recorder_;
  Clock::time_point next_look_;
  const GroupOptions& options_;

  std::mutex mutex_;
  std::deque<std::exception_ptr> refusals_;
  std::optional<Timeout> timeout_;
  std::optional<Timeout> last_loss_;
  std::optional<Clock::time_point> unthrown_since_;
  os::Ticker ticker_;
};

}  // namespace ferry::runtime
