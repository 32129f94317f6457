// Turns what the lanes post in their mailboxes into log lines, calls of the failure handler, and exceptions.
#pragma once

#include <deque>
#include <exception>
#include <mutex>
#include <span>

#include "core/mailbox.hpp"
#include "ferry/group.hpp"
#include "os/ticker.hpp"

namespace ferry::runtime {

class Watchdog {
 public:
  // Its thread looks at the mailboxes, so that a program that only replays graphs hears of failures too.
  Watchdog(i32 rank, std::span<core::Mailbox> mailboxes, const GroupOptions& options);

  // Throws the timeout if there has been one.
  void throw_if_halted();
  // The same, or else throws the oldest refusal that has not been thrown yet.
  void throw_next();
  // A failure that the host found, to be thrown in its turn.
  void add(std::exception_ptr failure);
  [[nodiscard]] bool halted() const;
  // With no launch in flight.
  void clear();

 private:
  void collect();
  void keep(std::exception_ptr failure);
  template <class Failure>
  [[nodiscard]] std::exception_ptr announce(const core::Report& report, i32 lane) const;

  i32 rank_;
  std::span<core::Mailbox> mailboxes_;
  const GroupOptions& options_;

  std::mutex mutex_;
  std::deque<std::exception_ptr> refusals_;
  std::exception_ptr timeout_;
  os::Ticker ticker_;
};

}  // namespace ferry::runtime
