// How every call begins: publish a header, and compare all of them.
#pragma once

#include "core/wait.hpp"

namespace ferry::core {

// Reads the lane's state into a frame. No kernel writes the peers' addresses, so they need not wait for the
// launch before.
template <class Crew>
FERRY_HD Frame enter(Crew& crew, const Lane& lane, Errand errand, i32 experts) {
  const Tables tables(crew.tables(), lane.ranks, experts);
  for (const i32 rank : by_rank(crew, lane)) {
    Peer& peer = tables.peers[rank];
    peer.in = lane.inbox(rank);
    peer.out = lane.outbox(rank);
    peer.pool = lane.peers[rank].pool;
    if (lane.spans_nodes()) peer.remote = lane.is_remote(rank);
    if (lane.relays()) peer.gateway = peer.forwarder = kNoRank;
  }
  crew.await_launch_before();
  const u64 last = lane.state->sequence;
  const Frame frame{
      tables, {lane, errand, last + 1}, crew.block() == 0, errand.light && lane.state->light == last};
  if (!FERRY_IS_LEAN) {  // see `Frame::letter`
    for (const i32 rank : by_rank(crew, lane)) {
      frame.peers[rank].letter =
          frame.letter_bytes == 0 ? &frame.notice(rank).letter : frame.copy_of_letter(rank);
    }
  }
  return frame;
}

// A barrier, after which the whole crew knows whether a wait of this rank has timed out.
template <class Crew>
FERRY_HD bool halted(Crew& crew, const Lane& lane) {
  return crew.any(crew.thread() == 0 && is_halted(lane));
}

// The thread that keeps the flight recorder. It holds up neither the flags nor the first rows.
template <class Crew>
FERRY_HD bool is_scribe(const Crew& crew) {
  return crew.thread() == (crew.threads() - 1) / 2;
}

template <class Crew>
FERRY_HD void record_start(Crew& crew, const Frame& frame, i32 tokens = 0) {
  if (frame.leads && is_scribe(crew) && !is_halted(frame.lane))
    frame.lane.state->log.start(frame.sequence, frame.errand.operation, tokens, Crew::Idler::now_ns());
}

// Comes before `await_previous_call`, and mostly leaves it nothing to load. So the load can overlap with
// other work.
template <class Crew>
FERRY_HD void look_at_previous_call(Crew& crew, const Frame& frame) {
  for (const i32 rank : by_rank(crew, frame.lane)) {
    const bool halted = is_halted(frame.lane);
    const bool done = frame.follows_light_call ||
                      load_acquire(frame.reached(Milestone::finished, rank)) >= frame.sequence - 1;
    frame.peers[rank].ready = done && !halted;
  }
}

// No one may write a header or a ring until the peer has read what lay there: that of the last call, unless
// both are light. A barrier. False: this rank has halted.
template <class Crew>
FERRY_HD bool await_previous_call(Crew& crew, const Frame& frame) {
  const u64 last = frame.sequence - 1;
  bool ok = true;
  for (const i32 rank : by_rank(crew, frame.lane)) {
    if (ok && !frame.peers[rank].ready)
      ok = !is_halted(frame.lane) &&
           await<typename Crew::Idler>(frame, FERRY_WAIT_FOR(previous_call), rank, last, [&] {
             return load_acquire(frame.reached(Milestone::finished, rank));
           });
  }
  if (crew.any(!ok)) return false;
  if (!frame.lane.spans_nodes() || frame.follows_light_call) return true;
  // A rank finishes a call that is refused without waiting for its bytes, which could then land on this
  // call's.
  const auto may_be_in_flight = [&](i32 rank) {
    return frame.is_remote(rank) &&
           (frame.lane.state->unread == last ||
            (frame.lane.masks() && load_relaxed(frame.reached(Milestone::refused, rank)) == last));
  };
  return await_ranks(crew, frame, Milestone::delivered, last, FERRY_WAIT_FOR(previous_call),
                     may_be_in_flight);
}

// The bytes from `first` up to `end`.
FERRY_HD Cargo cargo_of(const void* first, const void* end, Order order = Order::strict) {
  return {first, static_cast<i32>(static_cast<const byte*>(end) - static_cast<const byte*>(first)), order};
}

// `write(notice, rank)` leaves a cargo in every outbox; then the flag follows. The barrier puts whatever else
// the crew wrote under the same release.
template <class Crew, class Write>
FERRY_HD void announce(Crew& crew, const Frame& frame, Milestone milestone, Write write) {
  const u64 value = milestone == Milestone::headed ? Heading::of(frame.sequence, frame.errand.operation).word
                                                   : frame.sequence;
  crew.sync();
  for (const i32 rank : by_rank(crew, frame.lane)) {
    if (is_masked(frame.lane, rank)) continue;
    frame.signal<typename Crew::Idler>(rank, WindowLayout::milestone(frame.peers[rank].out, milestone), value,
                                       write(frame.notice_for(rank), rank));
  }
}

template <class Crew>
FERRY_HD void announce(Crew& crew, const Frame& frame, Milestone milestone) {
  announce(crew, frame, milestone, [](WindowLayout::Notice&, i32) { return Cargo{}; });
}

// The crew has written `counts` words of counts, or the reason for a bad argument. The header of a light call
// crosses the wire together with any rows that follow it.
template <class Crew, class RowsFollow>
FERRY_HD void publish(Crew& crew, const Frame& frame, const Header& header, const Offer& offer,
                      const Ledger& ledger, i32 counts, RowsFollow rows_follow) {
  const bool ok = header.status == Status::ok;
  for (const i32 rank : by_rank(crew, frame.lane)) {
    if (is_masked(frame.lane, rank)) continue;
    Letter& letter = frame.notice_for(rank).letter;
    letter = {offer, header};
    if (frame.lane.relays() && header.relays && ok)
      letter.header.crossings = ledger.sent().tokens_via(rank, header.shape.experts);
  }
  announce(crew, frame, Milestone::headed, [&](WindowLayout::Notice& notice, i32 rank) {
    return cargo_of(
        header.status == Status::bad_argument ? static_cast<void*>(&notice.reason) : &notice.letter,
        notice.letter.counts(frame.lane.ranks).words + counts,
        header.is_light() && ok && rows_follow(rank) ? Order::patient : Order::strict);
  });
}

// For a call without rows.
template <class Crew>
FERRY_HD void publish(Crew& crew, const Frame& frame, const Header& header) {
  publish(crew, frame, header, {}, {}, 0, [](i32) { return false; });
}

template <class Crew>
FERRY_HD void publish_offer(Crew& crew, const Frame& frame, const Offer& offer) {
  announce(crew, frame, Milestone::offered, [&](WindowLayout::Notice& notice, i32) {
    notice.late_offer = offer;
    return cargo_of(offer.withdrawn ? static_cast<void*>(&notice.reason) : &notice.late_offer,
                    &notice.letter);
  });
}

// The header of a call that follows a route.
FERRY_HD Header header_along(const Call& call) {
  Header header = call.header;
  header.shape.route = call.ledger.stamp();
  header.status = status_of(call.ledger, call.lane);
  // The route of another group may have no crossings, or those of other nodes.
  if (call.lane.relays()) header.relays = header.relays && call.ledger.map() == call.lane.map.name;
  return header;
}

template <class Describe>
FERRY_HD void post_refusal(const Frame& frame, i32 culprit, Describe describe) {
  Mailbox& mailbox = *frame.lane.mailbox;
  const u64 posted = load_relaxed(mailbox.posted);
  if (posted - load_acquire(mailbox.taken) == Mailbox::kRefusals) return;
  Report& report = mailbox.refusals[posted % Mailbox::kRefusals];
  report.sequence = frame.sequence;
  report.operation = frame.errand.operation;
  report.culprit = culprit;
  describe(report);
  store_release(mailbox.posted, posted + 1);
}

// If any rank is `wrong`, tells the host what `describe(rank, report)` says of the lowest, and returns true.
// Every crew of every rank sees the same headers, so all reach the same verdict. For the exception, see
// `Inquiry::is_called_off`.
template <class Crew, class Wrong, class Describe>
FERRY_HD bool refuse_if(Crew& crew, const Frame& frame, Wrong wrong, Describe describe) {
  const Lane& lane = frame.lane;
  const auto at_fault = [&](i32 rank) { return frame.present(rank) && wrong(rank); };
  bool found = false;
  for (const i32 rank : by_rank(crew, lane)) found |= at_fault(rank);
  if (!crew.any(found)) [[likely]]
    return false;
  const bool reports = crew.thread() == 0;
  if (reports && lane.masks()) store_relaxed(lane.state->called_off, frame.sequence);
  for (const i32 rank : below(reports && frame.leads ? lane.ranks : 0)) {
    if (!at_fault(rank)) continue;
    post_refusal(frame, rank, [&](Report& report) { describe(rank, report); });
    break;
  }
  Crew::Lanes::converge();
  return true;
}

FERRY_HD void describe_reason(const Frame& frame, i32 rank, Report& report) {
  report.problem = Problem::bad_argument;
  frame.notice(rank).reason.copy_to(report.reason);
}

FERRY_HD void describe_status(const Frame& frame, i32 rank, Report& report) {
  const Header& header = frame.header(rank);
  if (header.status == Status::bad_argument) return describe_reason(frame, rank, report);
  report.problem = Problem::bad_id;
  if (header.status == Status::failed_route) report.problem = Problem::failed_route;
  if (header.status == Status::stale_route) report.problem = Problem::stale_route;
  report.value = header.bad_id;
  report.place = header.bad_pick;
  report.culprit_shape = header.shape;
}

// Blames the lowest rank outside the largest set that agrees.
FERRY_HD void describe_mismatch(const Frame& frame, Report& report) {
  const auto same = [&](i32 a, i32 b) {
    return frame.present(a) && frame.present(b) && frame.header(a).shape == frame.header(b).shape;
  };
  i32 witness = 0;
  i32 most = 0;
  for (const i32 rank : below(frame.lane.ranks)) {
    if (2 * most > frame.lane.ranks) break;
    i32 agreeing = 0;
    for (const i32 other : below(frame.lane.ranks)) agreeing += same(rank, other) ? 1 : 0;
    if (agreeing > most) {
      witness = rank;
      most = agreeing;
    }
  }
  i32 culprit = 0;
  while (!frame.present(culprit) || same(culprit, witness)) ++culprit;
  report.problem = Problem::mismatch;
  report.culprit = culprit;
  report.witness = witness;
  report.agreeing = most;
  report.culprit_shape = frame.header(culprit).shape;
  report.witness_shape = frame.header(witness).shape;
}

// As `await_ranks`. One crew also records how long each rank kept it waiting, and adds that to `waits`.
template <class Crew>
FERRY_HD bool await_headers(Crew& crew, const Frame& frame, Output waits) {
  using Idler = typename Crew::Idler;
  const bool records = frame.leads && is_scribe(crew);
  const u64 start = records ? Idler::now_ns() : 0;
  bool ok = true;
  for (const i32 rank : by_rank(crew, frame.lane)) {
    u64 waited = 0;
    const auto read = [&] { return load_acquire(frame.reached(Milestone::headed, rank)); };
    ok = ok &&
         await<Idler>(frame, FERRY_WAIT_FOR(header), rank, Heading::of(frame.sequence).word, read, &waited);
    if (frame.lane.masks()) frame.peers[rank].absent = ok && is_absent(frame, rank);
    if (!frame.leads || waited == 0 || rank == frame.lane.rank) continue;
    add_relaxed(frame.lane.traffic[rank].waited_ns, waited);
    if (waits) add_relaxed(waits.at<u64>(rank), waited);
  }
  ok = !crew.any(!ok);
  if (records) frame.lane.state->log.headed(frame.sequence, start, Idler::now_ns(), ok);
  Crew::Lanes::converge();
  return ok;
}

// Copies the ranks' letters to the tables, and returns whether any of those ranks has given up. A barrier.
template <class Crew>
FERRY_HD bool take_letters(Crew& crew, const Frame& frame) {
  using Lanes = typename Crew::Lanes;
  for (const i32 rank : by_warp(crew, frame.lane)) {
    if (!frame.present(rank)) continue;
    Lanes::start_copy(reinterpret_cast<byte*>(&frame.letter(rank)),
                      reinterpret_cast<const byte*>(&frame.notice(rank).letter), frame.letter_bytes);
  }
  bool gone = false;
  for (const i32 rank : by_thread(crew, frame.lane.ranks).once_if_lean())
    gone |= frame.present(rank) && load_relaxed(frame.reached(Milestone::abandoned, rank)) >= frame.sequence;
  Lanes::await_copies();
  return crew.any(gone);
}

// Whether the call is as most are: every rank has this `shape` and no complaint. A barrier.
template <class Crew>
FERRY_HD bool all_is_well(Crew& crew, const Frame& frame, const Shape& shape) {
  bool wrong = false;
  for (const i32 rank : by_rank(crew, frame.lane)) {
    if (!frame.present(rank)) continue;
    const Header& header = frame.header(rank);
    wrong |= header.status != Status::ok;
    wrong |= !(header.shape == shape);
  }
  return !crew.any(wrong);
}

// `shape` is this rank's own. `meanwhile()` reads the letters, whatever they hold, and writes only tables. A
// barrier follows it.
template <class Crew, class Meanwhile>
FERRY_HD Outcome compare_headers(Crew& crew, const Frame& frame, const Shape& shape, Output waits,
                                 Meanwhile meanwhile) {
  if (!await_headers(crew, frame, waits)) return Outcome::halted;
  const bool gone = take_letters(crew, frame);
  meanwhile();
  if (all_is_well(crew, frame, shape) && !gone) [[likely]]
    return Outcome::ok;

  if (forsaken(crew, frame, FERRY_WAIT_FOR(company))) return Outcome::halted;
  const bool refused =
      refuse_if(
          crew, frame, [&](i32 rank) { return frame.header(rank).status != Status::ok; },
          [&](i32 rank, Report& report) { describe_status(frame, rank, report); }) ||
      refuse_if(
          crew, frame,
          [&](i32 rank) { return !(frame.header(rank).shape == frame.header(frame.lane.rank).shape); },
          [&](i32, Report& report) { describe_mismatch(frame, report); });
  return refused ? Outcome::refused : Outcome::ok;
}

// For rows that are not sent ahead. They go in place where that is on offer, inside a node.
FERRY_HD Way way_with(bool remote, bool in_place, bool wide = false) {
  if (remote) return Way::networked;
  if (in_place) return Way::direct;
  return wide ? Way::wide : Way::streamed;
}

FERRY_HD Way way_from(const Frame& frame, i32 sender, bool in_place) {
  if (!frame.present(sender)) return way_with(frame.is_remote(sender), in_place);
  const Header& header = frame.header(sender);
  return header.ahead ? way_ahead(header) : way_with(frame.is_remote(sender), in_place, header.wide);
}

}  // namespace ferry::core
