// What a wait does when it goes on for too long: it says so to the peers, finds the rank at fault, and halts.
#pragma once

#include "core/frame.hpp"

namespace ferry::core {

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

// Whom `rank` blames if it has halted, or else -1.
FERRY_HD i32 verdict_of(const Frame& frame, i32 rank) {
  return static_cast<i32>(load_acquire(frame.milestone(Milestone::halted, rank))) - 1;
}

FERRY_HD bool has_given_up(const Frame& frame, i32 rank) {
  return load_acquire(frame.milestone(Milestone::abandoned, rank)) >= frame.sequence;
}

// Whomever a rank that has halted blames, since a wait that it ends early has had no time to plead. Otherwise
// `awaited` itself, unless it is waiting too. Then the rank that is furthest behind without waiting.
FERRY_HD i32 culprit_behind(const Frame& frame, i32 awaited) {
  for (const i32 rank : below(frame.lane.ranks)) {
    if (const i32 verdict = verdict_of(frame, rank); verdict >= 0) return verdict;
  }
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

// The lowest rank that died before it finished this call, and not because it had given up. Or -1.
FERRY_HD i32 dead_rank(const Frame& frame) {
  const Lane& lane = frame.lane;
  for (const i32 rank : below(load_acquire(lane.dead[lane.ranks]) != 0 ? lane.ranks : 0)) {
    // In this order: a rank that finishes and then exits has done no harm.
    if (load_acquire(lane.dead[rank]) == 0) continue;
    const u64 finished = load_acquire(frame.milestone(Milestone::finished, rank));
    if (finished < frame.sequence && verdict_of(frame, rank) < 0) return rank;
  }
  return -1;
}

// Whether some rank will never finish this call, so that there is no use in waiting out the deadline.
FERRY_HD bool is_doomed(const Frame& frame) {
  for (const i32 rank : below(frame.lane.ranks)) {
    if (verdict_of(frame, rank) >= 0 &&
        load_relaxed(frame.milestone(Milestone::finished, rank)) < frame.sequence)
      return true;
  }
  return dead_rank(frame) >= 0;
}

// Halts the rank. Only the first wait to give up reports: the others gave up because of it.
FERRY_HD void give_up(const Frame& frame, Stall stall, u64 waited_ns) {
  const Lane& lane = frame.lane;
  const i32 dead = dead_rank(frame);
  const i32 culprit = dead >= 0 ? dead : culprit_behind(frame, stall.rank);
  if (!claim(*lane.halted, static_cast<u32>(culprit) + 1)) return;
  for (const i32 rank : below(lane.ranks)) {
    for (const i32 which : below(static_cast<i32>(Milestone::count)))
      lane.sightings[rank].words[which] = load_relaxed(frame.milestone(static_cast<Milestone>(which), rank));
  }
  Mailbox& mailbox = *lane.mailbox;
  mailbox.timeout = {frame.sequence, frame.errand, stall,
                     culprit,        waited_ns,    load_relaxed(mailbox.timeout_ns)};
  store_release(mailbox.timed_out, u64{1});
}

// One crew of a halted rank tells the peers. A late one must not trust what this rank offered, since the
// caller is about to get that memory back.
template <class Crew>
FERRY_HD void abandon(Crew& crew, const Frame& frame) {
  const Lane& lane = frame.lane;
  const u64 verdict = load_relaxed<Scope::rank>(*lane.halted);
  for (const i32 rank : by_thread(crew, lane.ranks)) {
    for (const i32 index : below(lane.count)) {
      byte* const part = lane.peers[rank].window + index * lane.layout.bytes();
      store_relaxed(lane.layout.milestone(part, Milestone::halted, lane.rank), verdict);
    }
    byte* const window = frame.peers[rank].window;
    store_release(lane.layout.milestone(window, Milestone::abandoned, lane.rank), frame.sequence);
    Crew::Idler::wake(window);
  }
}

// Halts this rank too if a rank that `matters` has given up on the call. A barrier.
template <class Crew, class Matters>
FERRY_HD bool forsaken(Crew& crew, const Frame& frame, Wait wait, Matters matters) {
  bool found = false;
  for (const i32 rank : by_thread(crew, frame.lane.ranks)) {
    if (!matters(rank) || !has_given_up(frame, rank)) continue;
    give_up(frame, {wait, rank, 0, 0}, 0);
    found = true;
  }
  return crew.any(found);
}

}  // namespace ferry::core
