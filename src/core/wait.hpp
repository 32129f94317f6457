// Every wait of the protocol, and its deadline.
#pragma once

#include "core/blame.hpp"

namespace ferry::core {

// Measures one stretch without progress.
template <class Idler>
class Patience {
 public:
  FERRY_HD explicit Patience(const Frame& frame) : frame_(frame), idler_(frame.lane.window) {}

  FERRY_HD void reset() {
    idler_.reset();
    since_ = now_ = 0;
  }

  [[nodiscard]] FERRY_HD u64 waited_ns() const { return now_ - since_; }
  // The same once `pause` has returned false. It keeps two registers fewer alive.
  [[nodiscard]] FERRY_HD u64 waited_in_vain_ns() const { return checked_ - since_; }

  // Pauses after a poll that found nothing. False: the deadline has passed, here or in another wait, or the
  // call cannot end.
  FERRY_HD bool pause() {
    // The deadline lies in host memory, so a wait that is soon over never looks at it.
    constexpr u64 kCheckEveryNs = 1'000'000;
    idler_.pause();
    const u64 now = now_ = Idler::now_ns();
    if (since_ == 0) since_ = checked_ = now;
    if (now - checked_ < kCheckEveryNs) return true;
    // The deadline counts from the check before, so a thread that was itself paused gets to poll again.
    const u64 waited = checked_ - since_;
    const u64 limit = load_relaxed(frame_.lane.mailbox->timeout_ns);
    checked_ = now;
    if (waited < limit / 2 && now - since_ >= limit / 2) plead_stalled(frame_);
    constexpr u64 kSuspiciousNs = 20'000'000;
    if (waited >= kSuspiciousNs) {
      store_relaxed(frame_.lane.mailbox->waiting, 1U);
      if (is_doomed(frame_)) return false;
    }
    return waited < limit && load_relaxed<Scope::rank>(*frame_.lane.halted) == 0;
  }

 private:
  const Frame& frame_;
  Idler idler_;
  u64 since_ = 0;
  u64 checked_ = 0;
  u64 now_ = 0;
};

// One thread polls a flag of `rank` until `read()` has reached `expected`.
template <class Idler, class Read>
FERRY_HD bool await(const Frame& frame, Wait wait, i32 rank, u64 expected, Read read,
                    u64* waited_ns = nullptr) {
  Patience<Idler> patience(frame);
  for (bool patient = true;; patient = patience.pause()) {
    const u64 seen = read();
    if (waited_ns != nullptr) *waited_ns = patience.waited_ns();
    if (seen >= expected) return true;
    if (patient) continue;
    give_up(frame, {wait, rank, expected, seen}, patience.waited_in_vain_ns());
    return false;
  }
}

// The crew waits until the `milestone` of each rank that `matters` has reached `expected`. What those ranks
// wrote beforehand is then visible to the whole crew.
template <class Crew, class Matters>
FERRY_HD bool await_ranks(Crew& crew, const Frame& frame, Milestone milestone, u64 expected, Wait wait,
                          Matters matters) {
  bool ok = true;
  for (const i32 rank : by_thread(crew, frame.lane.ranks)) {
    if (!ok || !matters(rank)) continue;
    u64& flag = frame.milestone(milestone, rank);
    ok = await<typename Crew::Idler>(frame, wait, rank, expected, [&] { return load_acquire(flag); });
  }
  return !crew.any(!ok);
}

template <class Crew>
FERRY_HD bool await_ranks(Crew& crew, const Frame& frame, Milestone milestone, u64 expected, Wait wait) {
  return await_ranks(crew, frame, milestone, expected, wait, [](i32) { return true; });
}

// The crew waits until `blocks` crews of its own grid have added to `counter`.
template <class Crew>
FERRY_HD bool await_blocks(Crew& crew, const Frame& frame, u32& counter, u32 blocks, Wait wait) {
  const bool ok =
      crew.thread() != 0 || await<typename Crew::Idler>(frame, wait, frame.lane.rank, blocks,
                                                        [&] { return load_acquire<Scope::rank>(counter); });
  return !crew.any(!ok);
}

// An agent steps its roles in turn until all are done. No step blocks, so one thread can play both.
template <class Agent, class... Roles>
FERRY_HD void play(Agent& agent, const Frame& frame, Roles&... roles) {
  Patience<typename Agent::Idler> patience(frame);
  while ((!roles.done() || ...)) {
    bool progress = false;
    ((progress |= !roles.done() && roles.step()), ...);
    if (progress) {
      patience.reset();
    } else if (agent.vote(!patience.pause()) != 0) {
      Stall stall{};
      ((stall = roles.done() ? stall : roles.stall()), ...);
      if (agent.lane() == 0) give_up(frame, stall, patience.waited_in_vain_ns());
      return;
    }
  }
}

}  // namespace ferry::core
