// A sender that goes ahead with a single token still has the row in its buffer when the headers come. So it
// may *hold* the row: only the note goes into this rank's own ring, and the sender writes the row to each of
// its places in the output. The receiver does the rest of the message's work.
#pragma once

#include "core/ring.hpp"
#include "core/rows.hpp"

namespace ferry::core {

// After `News::rows`.
template <class Agent>
FERRY_HD void write_held_row(Agent& agent, const DispatchCall& call, const Frame& frame, i32 token) {
  const Shape& shape = call.header.shape;
  const i32 me = frame.lane.rank;
  const bool compact = shape.layout == Layout::compact;
  Leg* const places = agent.desk().legs;
  const i32 count = pack(
      agent, shape.picks, 0, [&](i32 k) { return call.picks_of(token)[k]; },
      [&](const Pick& pick) { return pick.valid() && pick.rank == me && (!compact || pick.last != 0); },
      [&](i32, const Pick& pick, i32 place) {
        const i32 row = compact ? frame.peers[me].ledger.first_here + pick.token_in_rank
                                : row_of(call, frame, pick) + frame.lower[pick.seat];
        places[place].row = call.out_rows.address(row);
        places[place].reuse = Reuse::none;
      });
  agent.sync();
  agent.mover().store(places, count, shape.row_bytes, 0);
}

}  // namespace ferry::core
