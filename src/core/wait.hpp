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
    since_ = 0;
  }

  // Pauses after a poll that found nothing. False: the deadline has passed, here or in another wait.
  FERRY_HD bool pause() {
    // The deadline lies in host memory, so a wait that is soon over never looks at it.
    constexpr u64 kCheckEveryNs = 1'000'000;
    idler_.pause();
    const u64 now = Idler::now_ns();
    if (since_ == 0) since_ = checked_ = now;
    if (now - checked_ < kCheckEveryNs) return true;
    // The deadline counts from the check before, so a thread that was itself paused gets to poll again.
    const u64 waited = checked_ - since_;
    const u64 limit = load_relaxed(frame_.lane.mailbox->timeout_ns);
    checked_ = now;
    if (waited < limit / 2 && now - since_ >= limit / 2) plead_stalled(frame_);
    return waited < limit && load_relaxed<Scope::rank>(*frame_.lane.halted) == 0;
  }

 private:
  const Frame& frame_;
  Idler idler_;
  u64 since_ = 0;
  u64 checked_ = 0;
};

// One thread polls `arrived` until it holds.
template <class Idler, class Arrived>
FERRY_HD bool await(const Frame& frame, Stall stall, Arrived arrived) {
  Patience<Idler> patience(frame);
  for (bool patient = true; !arrived(); patient = patience.pause()) {
    if (patient) continue;
    give_up(frame, stall);
    return false;
  }
  return true;
}

// The crew waits until each rank that is `expected` has reached `milestone` in call `sequence`. What those
// ranks wrote beforehand is then visible to the whole crew.
template <class Crew, class Expected>
FERRY_HD bool await_ranks(Crew& crew, const Frame& frame, Milestone milestone, u64 sequence, Awaited awaited,
                          Expected expected) {
  bool ok = true;
  for (const i32 rank : by_thread(crew, frame.lane.ranks)) {
    if (!ok || !expected(rank)) continue;
    u64& flag = frame.milestone(milestone, rank);
    ok = await<typename Crew::Idler>(frame, {awaited, rank}, [&] { return load_acquire(flag) >= sequence; });
  }
  return !crew.any(!ok);
}

template <class Crew>
FERRY_HD bool await_ranks(Crew& crew, const Frame& frame, Milestone milestone, u64 sequence,
                          Awaited awaited) {
  return await_ranks(crew, frame, milestone, sequence, awaited, [](i32) { return true; });
}

// The crew waits until `blocks` crews of its own grid have added to `counter`.
template <class Crew>
FERRY_HD bool await_blocks(Crew& crew, const Frame& frame, u32& counter, u32 blocks) {
  const bool ok = crew.thread() != 0 ||
                  await<typename Crew::Idler>(frame, {Awaited::own_plan, frame.lane.rank},
                                              [&] { return load_acquire<Scope::rank>(counter) >= blocks; });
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
      if (agent.lane() == 0) give_up(frame, stall);
      return;
    }
  }
}

}  // namespace ferry::core
