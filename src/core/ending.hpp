// How every call ends: the crews leave, and the last of them tells the peers.
#pragma once

#include <optional>

#include "core/handshake.hpp"

namespace ferry::core {

// The worst of the outcomes of the threads for which `any` is a barrier.
template <class Any>
FERRY_HD Outcome worst(Outcome own, Any any) {
  if (!any(own != Outcome::ok)) [[likely]]
    return Outcome::ok;
  return any(own == Outcome::halted) ? Outcome::halted : Outcome::refused;
}

// The last crew to leave waits until it sees all that the grid has written. That needs no deadline, since the
// other crews wait only for memory. A barrier.
template <class Crew>
FERRY_HD void await_writes(Crew& crew, const Frame& frame) {
  Patience<typename Crew::Idler> patience(frame);
  while (crew.any(crew.thread() == 0 && load_acquire<Scope::rank>(frame.lane.state->drained) != 0))
    patience.pause();
}

// The last crew to leave the launch gets its outcome. All crews have then done their reading, but their
// writes may be under way: the usual call ends without waiting for those. It needs a barrier before.
template <class Crew>
FERRY_HD std::optional<Outcome> leave(Crew& crew, const Frame& frame, Outcome own, bool last_will_wait) {
  LaneState& state = *frame.lane.state;
  // While this launch may wait for a peer, the next could take the SMs that the peer needs.
  if (!last_will_wait) crew.release_next_launch();
  u32 left = 0;
  if (crew.thread() == 0) {
    if (own == Outcome::halted) set_bits(state.left, LaneState::kGaveUp);
    left = Crew::Lanes::sign_out(state.left) + 1;
  }
  crew.drain();
  const auto blocks = static_cast<u32>(crew.blocks());
  if (!crew.any((left & ~LaneState::kGaveUp) == blocks)) {
    if (crew.thread() == 0) add_release(state.drained, 1U);
    Crew::Idler::wake(frame.lane.window);
    return std::nullopt;
  }

  if (crew.thread() == 0) add_relaxed(state.drained, 1 - blocks);
  const Outcome outcome = crew.any((left & LaneState::kGaveUp) != 0) ? Outcome::halted : own;
  if (outcome != Outcome::ok || frame.lane.masks() || frame.lane.spans_nodes()) [[unlikely]]
    await_writes(crew, frame);
  if (crew.thread() == 0) state.left = state.counted = state.planned = state.claimed = 0;
  return outcome;
}

// One crew tells the peers of a group that masks that this rank has refused the call, and the host too if
// that was on another rank's word.
template <class Crew>
FERRY_HD void call_off(Crew& crew, const Frame& frame) {
  const Mailbox& mailbox = *frame.lane.mailbox;
  if (crew.thread() == 0) {
    const u64 last = (load_relaxed(frame.lane.mailbox->posted) - 1) % Mailbox::kRefusals;
    i32 culprit = frame.lane.rank;
    for (const i32 rank : below(frame.lane.ranks)) {
      if (load_relaxed(frame.milestone(Milestone::refused, rank)) == frame.sequence) culprit = rank;
    }
    if (mailbox.refusals[last].sequence != frame.sequence)
      post_refusal(frame, culprit, [](Report& report) { report.problem = Problem::called_off; });
  }
  announce(crew, frame, Milestone::refused);
}

// In a group that masks, the last crew may learn of a verdict or a refusal that no wait has met.
template <class Crew>
FERRY_HD Outcome conclude(Crew& crew, const Frame& frame, Outcome outcome) {
  if (!frame.lane.masks()) return outcome;
  if (halted(crew, frame.lane)) return Outcome::halted;
  if (load_relaxed(frame.lane.state->called_off) != frame.sequence) return outcome;
  call_off(crew, frame);
  return Outcome::refused;
}

// Ends the call: this rank will read nothing more of it, so the peers may write the next.
template <class Crew>
FERRY_HD void finish(Crew& crew, const Frame& frame, Outcome outcome) {
  const bool light = frame.errand.light && outcome == Outcome::ok;
  if (crew.thread() == 0) {
    if (light) frame.lane.state->light = frame.sequence;
    if (outcome != Outcome::ok) frame.lane.state->unread = frame.sequence;
  }
  if (frame.lane.masks()) {
    announce(crew, frame, Milestone::finished);
  } else {
    // All that this rank wrote has had a flag of its own, so this one is the credit for the whole box.
    crew.sync();
    for (const i32 rank : by_rank(crew, frame.lane)) {
      frame.credit<typename Crew::Idler, typename Crew::Lanes>(
          rank, WindowLayout::milestone(frame.peers[rank].out, Milestone::finished), frame.sequence,
          light ? Order::patient : Order::strict);
    }
  }
  if (crew.thread() == 0) frame.lane.state->sequence = frame.sequence;
  if (is_scribe(crew)) frame.lane.state->log.end(frame.sequence, Crew::Idler::now_ns());
}

}  // namespace ferry::core
