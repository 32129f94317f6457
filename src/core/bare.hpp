// The calls that move no rows. One crew runs each.
#pragma once

#include "core/ending.hpp"

namespace ferry::core {

// Takes a turn in the lane only to say why this rank cannot. It waits for no header.
template <class Crew>
FERRY_HD void publish_refusal(Crew& crew, const BareCall& call, const Frame& frame) {
  const Lane& lane = call.lane;
  for (const i32 rank : by_rank(crew, lane)) {
    if (!is_masked(lane, rank)) call.reason.copy_to(frame.notice_for(rank).reason);
  }
  if (call.steps.open) {
    publish(crew, frame, {.shape = {.operation = call.operation}, .status = Status::bad_argument});
  } else {
    publish_offer(crew, frame, {.withdrawn = true});
  }
}

template <class Crew>
FERRY_HD void run(Crew& crew, const BareCall& call) {
  const Frame frame = enter(crew, call.lane, {call.operation, Layout::compact}, 0);
  record_start(crew, frame);
  look_at_previous_call(crew, frame);
  if (!await_previous_call(crew, frame)) return abandon(crew, frame);
  if (call.refused) {
    publish_refusal(crew, call, frame);
    return finish(crew, frame, Outcome::refused);
  }
  const Header header{.shape = {.operation = Operation::barrier}};
  publish(crew, frame, header);
  const Outcome outcome =
      conclude(crew, frame, compare_headers(crew, frame, header.shape, call.waits, [] {}));
  outcome == Outcome::halted ? abandon(crew, frame) : finish(crew, frame, outcome);
}

}  // namespace ferry::core
