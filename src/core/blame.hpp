// What a long wait does where a loss is fatal: it says so to the peers, finds the rank at fault, and halts.
#pragma once

#include "core/frame.hpp"

namespace ferry::core {

// Tells every rank that this one is not the cause, should they be waiting for it.
FERRY_HD void plead_stalled(const Site& site) {
  const Lane& lane = site.lane;
  if (!raise_to(lane.state->pleaded, site.sequence)) return;
  for (const i32 rank : below(lane.ranks))
    lane.tell(rank, WindowLayout::milestone(lane.outbox(rank), Milestone::stalled), site.sequence);
}

FERRY_HD bool is_waiting(const Site& site, i32 rank) {
  return load_relaxed(site.milestone(Milestone::stalled, rank)) >
         load_relaxed(site.milestone(Milestone::finished, rank));
}

FERRY_HD Verdict verdict_of(const Site& site, i32 rank) {
  return {load_acquire(site.milestone(Milestone::halted, rank))};
}

FERRY_HD bool has_given_up(const Frame& frame, i32 rank) {
  return load_acquire(frame.reached(Milestone::abandoned, rank)) >= frame.sequence;
}

// How much of the wait has passed since this rank's proxy last stood still. A kernel runs on while its
// process is stopped, and the silence of other nodes is then no fault of theirs.
FERRY_HD u64 time_in_touch(const Lane& lane, const Stretch& stretch) {
  if (!lane.spans_nodes()) return stretch.waited();
  constexpr u64 kLeastStandstillNs = 400'000'000;
  Tickets& seen = *lane.tickets;
  const u64 rounds = load_relaxed(lane.parcels->rounds);
  if (rounds != load_acquire<Scope::rank>(seen.rounds)) {
    raise_to(seen.ran_ns, stretch.now);
    store_release(seen.rounds, rounds);
  }
  const u64 idle = std::min(stretch.waited(), stretch.after(load_relaxed(seen.ran_ns)));
  if (idle >= kLeastStandstillNs && idle >= load_relaxed(lane.mailbox->timeout_ns) / 2)
    store_relaxed(seen.still_ns, stretch.now);
  return std::min(stretch.waited(), stretch.after(load_relaxed(seen.still_ns)));
}

// Whomever a rank that has halted blames, since a wait that it ends early has had no time to plead. Otherwise
// this rank, if it has been out of touch. Otherwise `awaited` itself, unless it is waiting too. Then the rank
// that is furthest behind without waiting.
FERRY_HD Verdict culprit_behind(const Site& site, i32 awaited, bool out_of_touch) {
  for (const i32 rank : below(site.lane.ranks)) {
    if (const Verdict verdict = verdict_of(site, rank)) return verdict;
  }
  if (out_of_touch) return Verdict::against(site.lane.rank);
  i32 culprit = awaited;
  u64 least = site.sequence;
  for (const i32 rank : below(site.lane.ranks)) {
    if (is_waiting(site, rank)) continue;
    if (rank == awaited) return Verdict::against(rank);
    const u64 finished = load_relaxed(site.milestone(Milestone::finished, rank));
    if (finished < least) {
      culprit = rank;
      least = finished;
    }
  }
  return Verdict::against(culprit);
}

// The lowest rank that died before it finished this call, and not because it had given up. Or -1.
FERRY_HD i32 dead_rank(const Site& site) {
  const Lane& lane = site.lane;
  for (const i32 rank : below(load_acquire(lane.dead[lane.ranks]) != 0 ? lane.ranks : 0)) {
    // In this order: a rank that finishes and then exits has done no harm.
    if (load_acquire(lane.dead[rank]) == 0) continue;
    const u64 finished = load_acquire(site.milestone(Milestone::finished, rank));
    if (finished < site.sequence && !verdict_of(site, rank)) return rank;
  }
  return -1;
}

// Whether some rank will never finish this call, so that there is no use in waiting out the deadline.
FERRY_HD bool is_doomed(const Site& site) {
  for (const i32 rank : below(site.lane.ranks)) {
    if (verdict_of(site, rank) && load_relaxed(site.milestone(Milestone::finished, rank)) < site.sequence)
      return true;
  }
  return dead_rank(site) >= 0;
}

FERRY_HD void sight(const Site& site, i32 rank, Sighting& sighting) {
  for (const i32 which : below(static_cast<i32>(Milestone::count)))
    sighting.words[which] = load_relaxed(site.milestone(static_cast<Milestone>(which), rank));
}

// Halts the rank. Only the first wait to give up reports: the others gave up because of it.
FERRY_HD void halt(const Site& site, const TimeoutReport& report) {
  const Lane& lane = site.lane;
  if (!claim(*lane.halted, static_cast<u32>(Verdict::against(report.culprit, report.found_dead).word)))
    return;
  for (const i32 rank : below(lane.ranks)) sight(site, rank, lane.sightings[rank]);
  lane.mailbox->timeout = report;
  store_release(lane.mailbox->timed_out, u64{1});
}

FERRY_HD void give_up(const Site& site, Stall stall, u64 waited_ns, bool out_of_touch = false) {
  const i32 dead = dead_rank(site);
  const Verdict verdict =
      dead >= 0 ? Verdict::against(dead, true) : culprit_behind(site, stall.rank, out_of_touch);
  halt(site, {site.sequence, site.errand, stall, verdict.culprit(), waited_ns,
              load_relaxed(site.lane.mailbox->timeout_ns), verdict.dead()});
}

// One look at a wait that has not ended. False: the deadline has passed, here or in another wait, or the call
// cannot end.
FERRY_HD bool has_hope(const Site& site, const Stretch& stretch) {
  const Lane& lane = site.lane;
  const u64 waited = stretch.waited();
  const u64 limit = load_relaxed(lane.mailbox->timeout_ns);
  if (waited < limit / 2 && stretch.now - stretch.since >= limit / 2) plead_stalled(site);
  if (waited >= kSuspiciousNs) {
    store_relaxed(lane.mailbox->waiting, 1U);
    if (is_doomed(site)) return false;
  }
  return waited < limit && !is_halted(lane);
}

// One crew of a halted rank tells the peers. A late one must not trust what this rank offered, since the
// caller is about to get that memory back.
template <class Crew>
FERRY_HD void abandon(Crew& crew, const Frame& frame) {
  const Lane& lane = frame.lane;
  if (lane.masks()) return;  // it has offered nothing, and its mask tells them
  const u64 verdict = load_relaxed<Scope::rank>(*lane.halted);
  for (const i32 rank : by_rank(crew, lane)) {
    for (const i32 index : below(lane.count)) {
      byte* const box = lane.peers[rank].out + index * lane.layout.box_bytes();
      lane.tell(rank, WindowLayout::milestone(box, Milestone::halted), verdict);
    }
    u64& abandoned = WindowLayout::milestone(frame.peers[rank].out, Milestone::abandoned);
    frame.signal<typename Crew::Idler>(rank, abandoned, frame.sequence);
  }
}

FERRY_COLD void follow_suit(Site site, Wait wait, i32 rank) { give_up(site, {wait, rank, 0, 0}, 0); }

// Halts this rank too if a rank that `matters` has given up on the call. A barrier.
template <class Crew, class Matters>
FERRY_HD bool forsaken(Crew& crew, const Frame& frame, Wait wait, Matters matters) {
  bool found = false;
  for (const i32 rank : by_rank(crew, frame.lane)) {
    if (!matters(rank) || !has_given_up(frame, rank)) continue;
    follow_suit(frame, wait, rank);
    found = true;
  }
  return crew.any(found);
}

template <class Crew>
FERRY_HD bool forsaken(Crew& crew, const Frame& frame, Wait wait) {
  return forsaken(crew, frame, wait, [](i32) { return true; });
}

}  // namespace ferry::core
