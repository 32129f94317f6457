// What a wait does when it goes on for too long: it says so to the peers, finds the rank at fault, and halts.
#pragma once

#include "core/frame.hpp"

namespace ferry::core {

// What a waiting thread lacks, and from whom.
struct Stall {
  Awaited awaited;
  i32 rank;
};

// Tells every rank that this one is not the cause, should they be waiting for it.
FERRY_HD void plead_stalled(const Frame& frame) {
  const Lane& lane = frame.lane;
  for (const i32 rank : below(lane.ranks)) {
    store_relaxed(lane.layout.milestone(frame.peers[rank].window, Milestone::stalled, lane.rank),
                  frame.sequence);
  }
}

FERRY_HD bool is_waiting(const Frame& frame, i32 rank) {
  return load_relaxed(frame.milestone(Milestone::stalled, rank)) >
         load_relaxed(frame.milestone(Milestone::finished, rank));
}

FERRY_HD Verdict verdict_of(const Frame& frame, i32 rank) {
  return {load_acquire(frame.milestone(Milestone::abandoned, rank))};
}

FERRY_HD bool has_given_up(const Frame& frame, i32 rank) {
  return verdict_of(frame, rank).sequence() >= frame.sequence;
}

// `awaited` itself, unless it is waiting too. Then the rank that is furthest behind without waiting.
FERRY_HD i32 culprit_behind(const Frame& frame, i32 awaited) {
  if (has_given_up(frame, awaited)) return verdict_of(frame, awaited).culprit();
  i32 culprit = awaited;
  u64 least = frame.sequence;
  for (const i32 rank : below(frame.lane.ranks)) {
    if (is_waiting(frame, rank)) continue;
    if (rank == awaited) return rank;
    const u64 finished = load_relaxed(frame.milestone(Milestone::finished, rank));
    if (finished < least) {
      culprit = rank;
      least = finished;
    }
  }
  return culprit;
}

// Halts the rank. Only the first wait to give up reports: the others gave up because of it.
FERRY_HD void give_up(const Frame& frame, Stall stall) {
  const i32 culprit = culprit_behind(frame, stall.rank);
  if (!claim(*frame.lane.halted, static_cast<u32>(culprit) + 1)) return;
  Mailbox& mailbox = *frame.lane.mailbox;
  Report& report = mailbox.timeout;
  report.sequence = frame.sequence;
  report.operation = frame.operation;
  report.problem = Problem::timeout;
  report.awaited = stall.awaited;
  report.culprit = culprit;
  report.witness = stall.rank;
  report.limit = static_cast<i64>(load_relaxed(mailbox.timeout_ns));
  store_release(mailbox.timed_out, u64{1});
}

// One crew of a halted rank tells the peers. A late one must not trust what this rank offered, since the
// caller is about to get that memory back.
template <class Crew>
FERRY_HD void abandon(Crew& crew, const Frame& frame) {
  const Lane& lane = frame.lane;
  const auto culprit = static_cast<i32>(load_relaxed<Scope::rank>(*lane.halted)) - 1;
  for (const i32 rank : by_thread(crew, lane.ranks)) {
    byte* const window = frame.peers[rank].window;
    store_release(lane.layout.milestone(window, Milestone::abandoned, lane.rank),
                  Verdict::of(frame.sequence, culprit).word);
    Crew::Idler::wake(window);
  }
}

// Halts this rank too if a rank that `matters` has given up on the call. A barrier.
template <class Crew, class Matters>
FERRY_HD bool forsaken(Crew& crew, const Frame& frame, Matters matters) {
  bool found = false;
  for (const i32 rank : by_thread(crew, frame.lane.ranks)) {
    if (!matters(rank) || !has_given_up(frame, rank)) continue;
    give_up(frame, {Awaited::company, rank});
    found = true;
  }
  return crew.any(found);
}

}  // namespace ferry::core
