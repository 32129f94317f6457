// Every wait for a peer or for another crew, and its deadline.
#pragma once

#include "core/masking.hpp"

namespace ferry::core {

// Measures one stretch without progress.
template <class Idler>
class Patience {
 public:
  FERRY_HD explicit Patience(const Site& site) : idler_(site.lane.window) {}

  FERRY_HD void reset() {
    idler_.reset();
    since_ = 0;
  }

  [[nodiscard]] FERRY_HD u64 waited_ns() const { return since_ == 0 ? 0 : Idler::now_ns() - since_; }

  // Pauses after a poll that found nothing. True: it is time for a `check`.
  FERRY_HD bool pause() {
    // The deadline lies in host memory, so a wait that is soon over never looks at it.
    constexpr u64 kCheckEveryNs = 1'000'000;
    idler_.pause();
    const u64 now = Idler::now_ns();
    if (since_ == 0) since_ = checked_ = now;
    return now - checked_ >= kCheckEveryNs;
  }

  FERRY_HD Stretch check() {
    const Stretch stretch{since_, checked_, Idler::now_ns()};
    checked_ = stretch.now;
    return stretch;
  }

 private:
  Idler idler_;
  u64 since_ = 0;
  u64 checked_ = 0;
};

FERRY_COLD bool goes_on_or_masks(Site site, Stall stall, Stretch stretch) {
  return Inquiry(site, stall, stretch).goes_on();
}

FERRY_COLD bool goes_on_or_halts(Site site, Stall stall, Stretch stretch) {
  const bool out_of_touch = time_in_touch(site.lane, stretch) < stretch.waited();
  if (has_hope(site, stretch)) return true;
  give_up(site, stall, stretch.now - stretch.since, out_of_touch);
  return false;
}

// Whether a wait is to go on. This alone decides between a masked loss and a fatal one.
FERRY_HD bool goes_on(const Site& site, const Stall& stall, const Stretch& stretch) {
  return site.lane.masks() ? goes_on_or_masks(site, stall, stretch) : goes_on_or_halts(site, stall, stretch);
}

// One thread polls a flag of `rank` until `read()` has reached `expected`, or that rank is masked.
template <class Idler, class Read>
FERRY_HD bool await(const Frame& frame, Wait wait, i32 rank, u64 expected, Read read,
                    u64* waited_ns = nullptr) {
  Patience<Idler> patience(frame);
  bool ok = true;
  for (bool due = false; ok; due = patience.pause()) {
    const u64 seen = read();
    if (seen >= expected || (rank != frame.lane.rank && is_masked(frame.lane, rank))) break;
    if (due) [[unlikely]]
      ok = goes_on(frame, {wait, rank, expected, seen}, patience.check());
  }
  if (waited_ns != nullptr) *waited_ns = patience.waited_ns();
  return ok;
}

// The crew waits until the `milestone` of each rank that `matters` has reached `expected`. What those ranks
// wrote beforehand is then visible to the whole crew.
template <class Crew, class Matters>
FERRY_HD bool await_ranks(Crew& crew, const Frame& frame, Milestone milestone, u64 expected, Wait wait,
                          Matters matters) {
  bool ok = true;
  for (const i32 rank : by_rank(crew, frame.lane)) {
    if (!ok || !matters(rank)) continue;
    u64& flag = frame.reached(milestone, rank);
    ok = await<typename Crew::Idler>(frame, wait, rank, expected, [&] { return load_acquire(flag); });
  }
  return !crew.any(!ok);
}

// The crew waits until `blocks` crews of its own grid have added to `counter`.
template <class Crew>
FERRY_HD bool await_blocks(Crew& crew, const Frame& frame, u32& counter, u32 blocks, Wait wait) {
  const bool ok =
      crew.thread() != 0 || await<typename Crew::Idler>(frame, wait, frame.lane.rank, blocks,
                                                        [&] { return load_acquire<Scope::rank>(counter); });
  return !crew.any(!ok);
}

// Returns whether the role has moved.
template <i32 kSteps, class Role>
FERRY_HD bool take_turn(Role& role) {
  i32 steps = 0;
  while (steps < kSteps && !role.done() && role.step()) ++steps;
  return steps > 0;
}

// An agent steps its roles in turn until all are done. No step waits for a peer, so one thread can play all.
// If it gives up, `leave` finds out.
template <class Agent, class... Roles>
FERRY_HD void play(Agent& agent, const Frame& frame, Roles&&... roles) {
  Patience<typename Agent::Idler> patience(frame);
  const auto hand_over = [&] {
    if (frame.lane.spans_nodes()) nudge(*frame.lane.parcels);
  };
  for (bool progress = false; (!roles.done() || ...);) {
    const bool before = std::exchange(progress, false);
    ((progress |= take_turn<Agent::kStepsATurn>(roles)), ...);
    if (before && !progress) hand_over();
    if (progress) {
      patience.reset();
    } else if (agent.vote(patience.pause()) != 0) [[unlikely]] {
      const Stretch stretch = patience.check();
      const auto ends = [&](const auto& role) {
        if (agent.lane() != 0 || role.done()) return false;
        const Stall stall = role.stall();
        return stall.seen != stall.expected && !goes_on(frame, stall, stretch);
      };
      const bool ended = (ends(roles) || ...);
      agent.converge();
      if (agent.vote(ended) != 0) return set_bits(frame.lane.state->left, LaneState::kGaveUp);
    }
  }
  hand_over();
}

}  // namespace ferry::core
