// Changes or reads a rank's mask, outside any lane. One crew runs it.
#pragma once

#include "core/masking.hpp"

namespace ferry::core {

// The rank is out from the next call of the first lane.
FERRY_HD void mask_as_asked(const Lane& lane, i32 rank) {
  const u64 next = load_acquire(WindowLayout::milestone(lane.inbox(lane.rank), Milestone::finished)) + 1;
  const Site site{lane, {Operation::unknown, Layout::compact, false}, next};
  const TimeoutReport report{next, site.errand, {FERRY_WAIT_FOR(membership), lane.rank, 0, 0}, rank, 0, 0};
  if (rank == lane.rank) return drop_out(site, report);
  mask(site, report, Cause::asked, lane.rank, 0);
}

template <class Crew>
FERRY_HD void run(Crew& crew, const RollCall& call) {
  const Lane& lane = call.lane;
  if (call.rank_to_mask >= 0 && crew.thread() == 0) mask_as_asked(lane, call.rank_to_mask);
  for (const i32 rank : by_thread(crew, call.masked ? lane.ranks : 0))
    call.masked.at<i32>(rank) = is_masked(lane, rank) ? 1 : 0;

  for (const i32 token : by_thread(crew, call.tokens)) {
    const bool sound = status_of(call.ledger, lane) == Status::ok;
    bool lost = !sound || is_masked(lane, lane.rank);
    for (const i32 k : below(sound ? call.picks : 0)) {
      const Pick pick = call.plan[i64{token} * call.picks + k];
      lost |= pick.valid() && is_masked(lane, pick.rank);
    }
    call.lost.at<u8>(token) = lost ? 1 : 0;
  }
}

}  // namespace ferry::core
