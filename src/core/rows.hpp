// Where a dispatch's rows go. Every rank works this out for every rank, from the same counts.
#pragma once

#include "core/handshake.hpp"

namespace ferry::core {

FERRY_HD i32 picks_from(const Frame& frame, i32 rank, i32 seat) {
  return frame.lane.masks() ? frame.peers[rank].picks[seat] : frame.counts(rank).picks_of(seat);
}

// The picks of one expert by the ranks below `end`.
FERRY_HD i32 picks_below(const Frame& frame, i32 seat, i32 end) {
  i32 picks = 0;
  FERRY_UNROLL(4)
  for (i32 rank = 0; rank < end; ++rank) picks += picks_from(frame, rank, seat);
  return picks;
}

// The tokens that `receiver` gets from the ranks below `end`.
FERRY_HD i32 tokens_below(const Frame& frame, i32 receiver, i32 end) {
  u32 tokens = 0;
  FERRY_UNROLL(4)
  for (i32 rank = 0; rank < end; ++rank)
    tokens += frame.present(rank) ? frame.counts(rank).tokens_to(receiver) : 0;
  return static_cast<i32>(tokens);
}

// An absent rank picks nothing in a new route, and keeps its rows in an old one. That knows only this rank's
// experts.
FERRY_HD const i32* picks_of(const DispatchCall& call, const Frame& frame, i32 rank) {
  if (frame.present(rank)) return &frame.counts(rank).picks_of(0);
  if (call.fresh()) return reinterpret_cast<const i32*>(frame.lane.zeros);
  return call.ledger.picks_from(rank, call.header.shape.experts, call.local_experts) - call.first_seat();
}

FERRY_HD i32 tokens_from(const DispatchCall& call, const Frame& frame, i32 rank) {
  if (!call.fresh()) return call.ledger.peer(rank).tokens_from;
  return frame.present(rank) ? frame.counts(rank).tokens_to(frame.lane.rank) : 0;
}

FERRY_HD Ledger::Entry entry_of(const DispatchCall& call, const Frame& frame, i32 rank) {
  if (!call.fresh()) return call.ledger.peer(rank);
  const i32 me = frame.lane.rank;
  return {.tokens_from = tokens_from(call, frame, rank),
          .picks_from = frame.present(rank) ? frame.counts(rank).picks_to(me) : 0,
          .first_here = tokens_below(frame, me, rank),
          .first_there = tokens_below(frame, rank, me)};
}

// Fills the frame's tables from counts that may yet be refused, so sums wrap. In `starts` it leaves each
// expert's own rows.
template <class Crew>
FERRY_HD void add_up_counts(Crew& crew, const DispatchCall& call, const Frame& frame) {
  const Shape& shape = call.header.shape;
  const i32 me = frame.lane.rank;
  const i32 ranks = frame.lane.ranks;
  const i32 first = call.first_seat();
  if (frame.lane.masks()) {
    for (const i32 rank : by_rank(crew, frame.lane)) frame.peers[rank].picks = picks_of(call, frame, rank);
    crew.sync();
  }
  for (const i32 seat : by_thread(crew, shape.experts)) {
    const bool local = seat >= first && seat < first + call.local_experts;
    const bool known = local || call.fresh() || !frame.lane.masks();
    u32 sum = 0;
    u32 lower = 0;
    FERRY_UNROLL(4)
    for (i32 rank = 0; rank < (known ? ranks : 0); ++rank) {
      const i32 picks = picks_from(frame, rank, seat);
      sum += picks;
      lower += rank < me ? picks : 0;
    }
    const auto total = static_cast<i32>(sum);
    frame.starts[seat] = shape.layout == Layout::slabs ? total : call.alignment.round_up(total);
    frame.lower[seat] = static_cast<i32>(lower);
    if (local) frame.totals[seat - first] = total;
  }
  for (const i32 rank : by_rank(crew, frame.lane, 1)) frame.peers[rank].ledger = entry_of(call, frame, rank);
}

// The lanes put a rank's experts one after another, and note the rows that its `max_rows` must cover.
template <class Lanes>
FERRY_HD void line_up_experts(const DispatchCall& call, const Frame& frame, i32 rank) {
  const Seating& seating = call.reader.seating;
  const i32 end = seating.first_seat(rank + 1);
  u32 before = 0;
  u32 fullest = 0;
  for (const i32 first : Indices(seating.first_seat(rank), end, Lanes::kLanes)) {
    const i32 seat = first + Lanes::lane();
    const u32 rows = seat < end ? frame.starts[seat] : 0;
    const u32 start = before + Lanes::total_below(rows);
    if (seat < end) frame.starts[seat] = static_cast<i32>(start);
    before += Lanes::total(rows);
    fullest = std::max(fullest, Lanes::most(rows));
  }
  const Layout layout = call.header.shape.layout;
  const auto rows = static_cast<i32>(layout == Layout::slabs ? fullest : before);
  if (Lanes::lane() == 0)
    frame.needs[rank] = layout == Layout::compact ? tokens_below(frame, rank, frame.lane.ranks) : rows;
}

// The first row of an expert on the rank that holds it.
FERRY_HD i32 first_row(const DispatchCall& call, const Frame& frame, i32 owner, i32 seat) {
  if (call.header.shape.layout != Layout::slabs) return frame.starts[seat];
  return (seat - call.reader.seating.first_seat(owner)) * frame.peers[owner].slab_rows;
}

// The row of a pick whose `in_expert` counts those of the lower ranks too.
FERRY_HD i32 row_of(const DispatchCall& call, const Frame& frame, const Pick& pick) {
  return first_row(call, frame, pick.rank, pick.seat) + pick.in_expert;
}

// Where this rank's last expert ends, with slabs counted as if they had no gaps.
FERRY_HD i32 rows_used(const DispatchCall& call, const Frame& frame) {
  const i32 last = call.local_experts - 1;
  return last < 0 ? 0 : frame.starts[call.first_seat() + last] + frame.totals[last];
}

// Among the rank's own experts.
FERRY_HD i32 fullest_slab(const DispatchCall& call, const Frame& frame, i32 rank) {
  const i32 first = call.reader.seating.first_seat(rank);
  const i32 last = call.reader.seating.first_seat(rank + 1) - 1;
  i32 seat = first;
  while (seat < last && frame.starts[seat + 1] - frame.starts[seat] != frame.needs[rank]) ++seat;
  return seat - first;
}

// The lowest rank with the most tokens.
FERRY_HD i32 busiest_rank(const Frame& frame) {
  i32 busiest = frame.lane.rank;
  i32 most = 0;
  FERRY_UNROLL(4)
  for (i32 rank = 0; rank < frame.lane.ranks; ++rank) {
    const i32 tokens = frame.present(rank) ? frame.header(rank).tokens : 0;
    if (tokens > most) {
      busiest = rank;
      most = tokens;
    }
  }
  return busiest;
}

// Refuses a call that would overflow any rank's output.
template <class Crew>
FERRY_HD bool refuse_overflow(Crew& crew, const DispatchCall& call, const Frame& frame) {
  const auto over_tokens = [&](i32 rank) {
    return frame.header(busiest_rank(frame)).tokens > frame.header(rank).max_tokens;
  };
  return refuse_if(
      crew, frame,
      [&](i32 rank) { return over_tokens(rank) || frame.needs[rank] > frame.header(rank).max_rows; },
      [&](i32 rank, Report& report) {
        if (over_tokens(rank)) {
          report.problem = Problem::too_many_tokens;
          report.culprit = busiest_rank(frame);
          report.witness = rank;
          report.value = frame.header(report.culprit).tokens;
          report.limit = frame.header(rank).max_tokens;
        } else {
          report.problem = Problem::overflow;
          report.value = frame.needs[rank];
          report.place = call.header.shape.layout == Layout::slabs ? fullest_slab(call, frame, rank) : -1;
          report.limit = frame.header(rank).max_rows;
        }
      });
}

// The proxy has checked another node's counts, as far as it can without knowing where the experts are. A
// token with no pick here would get an origin that has no room.
template <class Crew>
FERRY_HD bool refuse_nonsense(Crew& crew, const DispatchCall& call, const Frame& frame) {
  if (!frame.lane.spans_nodes()) return false;
  const i32 first = call.first_seat();
  const i32 end = first + call.local_experts;
  if (frame.tokens_received() <= rows_used(call, frame)) return false;
  const auto has_more_tokens_than_picks = [&](i32 rank) {
    i32 picks = 0;
    for (const i32 seat : Indices(first, end, 1)) picks += frame.counts(rank).picks_of(seat);
    return frame.peers[rank].ledger.tokens_from > picks;
  };
  return refuse_if(crew, frame, has_more_tokens_than_picks,
                   [](i32, Report& report) { report.problem = Problem::nonsense; });
}

}  // namespace ferry::core
