// Every wait of the protocol, and its deadline.
#pragma once

#include "core/frame.hpp"

namespace ferry::core {

// What a waiting thread lacks, and from whom.
struct Stall {
  Awaited awaited;
  i32 rank;
};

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
    checked_ = now;
    return load_relaxed<Scope::rank>(*frame_.lane.halted) == 0 &&
           now - since_ < load_relaxed(frame_.lane.mailbox->timeout_ns);
  }

  // Halts the rank. Only the first wait to give up reports: the others gave up because of it.
  FERRY_HD void give_up(Stall stall) const {
    if (exchange_relaxed(*frame_.lane.halted, 1U) != 0) return;
    Mailbox& mailbox = *frame_.lane.mailbox;
    Report& report = mailbox.timeout;
    report.sequence = frame_.sequence;
    report.operation = frame_.operation;
    report.problem = Problem::timeout;
    report.awaited = stall.awaited;
    report.culprit = stall.rank;
    report.value = static_cast<i64>(checked_ - since_);
    report.limit = static_cast<i64>(load_relaxed(mailbox.timeout_ns));
    store_release(mailbox.timed_out, u64{1});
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
  while (!arrived()) {
    if (!patience.pause()) {
      patience.give_up(stall);
      return false;
    }
  }
  return true;
}

// The crew waits until each rank that is `expected` has reached `milestone` in call `sequence`. What those
// ranks wrote beforehand is then visible to the whole crew.
template <class Crew, class Expected>
FERRY_HD bool await_ranks(Crew& crew, const Frame& frame, Milestone milestone, u64 sequence, Awaited awaited,
                          Expected expected) {
  const Lane& lane = frame.lane;
  bool ok = true;
  for (const i32 rank : by_thread(crew, lane.ranks)) {
    if (!ok || !expected(rank)) continue;
    u64& flag = lane.layout.milestone(lane.window, milestone, rank);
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
      if (agent.lane() == 0) patience.give_up(stall);
      return;
    }
  }
}

}  // namespace ferry::core
