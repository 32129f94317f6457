#include "runtime/watchdog.hpp"

#include <algorithm>

#include "runtime/messages.hpp"

namespace ferry::runtime {

Watchdog::Watchdog(i32 rank, std::span<core::Mailbox> mailboxes, const GroupOptions& options)
    : rank_(rank), mailboxes_(mailboxes), options_(options), ticker_(std::chrono::milliseconds(20), [this] {
        const std::lock_guard lock(mutex_);
        collect();
      }) {}

void Watchdog::throw_if_halted() {
  if (halted()) throw_next();
}

void Watchdog::throw_next() {
  const std::lock_guard lock(mutex_);
  collect();
  if (timeout_) std::rethrow_exception(timeout_);
  if (refusals_.empty()) return;
  const std::exception_ptr oldest = refusals_.front();
  refusals_.pop_front();
  std::rethrow_exception(oldest);
}

void Watchdog::add(std::exception_ptr failure) {
  const std::lock_guard lock(mutex_);
  collect();
  keep(std::move(failure));
}

void Watchdog::keep(std::exception_ptr failure) {
  constexpr std::size_t kMaxUnthrown = 64;  // later ones are still logged
  if (refusals_.size() < kMaxUnthrown) refusals_.push_back(std::move(failure));
}

bool Watchdog::halted() const {
  return std::any_of(mailboxes_.begin(), mailboxes_.end(),
                     [](core::Mailbox& mailbox) { return core::load_acquire(mailbox.timed_out) != 0; });
}

void Watchdog::clear() {
  const std::lock_guard lock(mutex_);
  collect();
  refusals_.clear();
  timeout_ = nullptr;
  for (core::Mailbox& mailbox : mailboxes_) core::store_release(mailbox.timed_out, u64{0});
}

void Watchdog::collect() {
  for (i32 lane = 0; lane < std::ssize(mailboxes_); ++lane) {
    core::Mailbox& mailbox = mailboxes_[lane];
    for (u64 next = core::load_relaxed(mailbox.taken); next != core::load_acquire(mailbox.posted); ++next) {
      keep(announce<Refused>(mailbox.refusals[next % core::Mailbox::kRefusals], lane));
      core::store_release(mailbox.taken, next + 1);
    }
    if (!timeout_ && core::load_acquire(mailbox.timed_out) != 0)
      timeout_ = announce<Timeout>(mailbox.timeout, lane);
  }
}

template <class Failure>
std::exception_ptr Watchdog::announce(const core::Report& report, i32 lane) const {
  const Failure failure(describe(report, rank_, lane), report.culprit);
  try {
    options_.log(failure.what());
    if (options_.on_failure) options_.on_failure(failure);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the failure itself matters more, and is about to be thrown
  }
  return std::make_exception_ptr(failure);
}

}  // namespace ferry::runtime
