// A dispatch, step by step.
#pragma once

#include "core/dispatch_roles.hpp"
#include "core/ending.hpp"
#include "core/held_rows.hpp"

namespace ferry::core {

// What `crew.plan` returns. Only crew 0 learns `bad_pick`.
struct Planned {
  bool ok;
  i32 bad_pick;
};

// Whether a plan leaves a copy of its counts in `frame.counts(own rank)`, which is quicker to read than the
// ledger and free until the headers are in. It has no room for those of crossings.
FERRY_HD bool copies_counts(const DispatchCall& call, const Frame& frame) {
  return call.fresh() && frame.letter_bytes > 0 && !frame.lane.relays();
}

FERRY_HD void record_count(const DispatchCall& call, const Frame& frame, i32 key, i32 count) {
  call.ledger.sent().words[key] = count;
  if (copies_counts(call, frame)) frame.counts(frame.lane.rank).words[key] = count;
}

template <class Crew>
FERRY_HD void publish_counts(Crew& crew, const DispatchCall& call, const Frame& frame, const Header& header) {
  const Lane& lane = frame.lane;
  const Counts counts = copies_counts(call, frame) ? frame.counts(lane.rank) : call.ledger.sent();
  const i32 words = header.status == Status::ok ? Counts::size(lane.ranks, header.shape.experts) : 0;
  for (const i32 i : by_thread(crew, words)) {
    const i32 count = counts.words[i];
    for (const i32 rank : below(lane.ranks)) {
      if (!is_masked(lane, rank)) frame.notice_for(rank).letter.counts(lane.ranks).words[i] = count;
    }
  }
  publish(crew, frame, header, call.offer, call.ledger, words,
          [&](i32 rank) { return counts.tokens_to(rank) > 0; });
}

// Numbers this rank's picks. Crew 0 then sees the counts, and after its next barrier the whole plan, for
// which its header vouches.
template <class Crew>
FERRY_HD bool plan(Crew& crew, const DispatchCall& call, const Frame& frame, Header& header) {
  // The memory may hold an older route's stamp, and this route is none until its call has ended.
  if (frame.leads && crew.thread() == 0) call.ledger.stamp() = 0;
  const Planned planned = crew.plan(call, frame);
  if (planned.bad_pick != kNoBadPick) [[unlikely]] {
    header.status = Status::bad_id;
    header.bad_pick = planned.bad_pick;
    header.bad_id =
        call.reader.id(planned.bad_pick / header.shape.picks, planned.bad_pick % header.shape.picks);
  }
  return planned.ok;
}

// Senders that go ahead wait for no header, so they acquire the plan here. A barrier after the plan puts all
// of it under this release. Only for a rank with tokens: that a sender has seen it keeps it ahead of `leave`.
template <class Crew>
FERRY_HD void release_plan(Crew& crew, const Frame& frame) {
  if (!frame.leads || !is_scribe(crew)) return;
  add_acq_rel(frame.lane.state->planned, 1U);
  Crew::Idler::wake(frame.lane.window);
}

// Publishes the header, and sends the rows too if they go ahead. They do so even if the plan finds a bad id,
// which only crew 0 learns: no one will take them.
template <class Crew>
FERRY_HD bool open(Crew& crew, const DispatchCall& call, const Frame& frame) {
  look_at_previous_call(crew, frame);
  record_start(crew, frame, call.header.tokens);
  Header header = call.fresh() ? call.header : header_along(call);
  const bool sends = header.ahead && header.status == Status::ok;
  if (call.fresh() && !plan(crew, call, frame, header)) return false;
  if (sends) {
    for (const i32 rank : by_rank(crew, frame.lane)) frame.peers[rank].way_out = way_ahead(call.header);
  }
  if (!await_previous_call(crew, frame)) return false;

  if (sends && call.fresh() && header.tokens > 0) release_plan(crew, frame);
  if (frame.leads) crew.by_clerks(call, [&](auto& clerks) { publish_counts(clerks, call, frame, header); });
  if (sends) crew.template send_ahead<Scatter>(call, frame);
  return true;
}

// Learns where a rank wants its rows. Senders that go ahead are at work by now, and keep their way.
FERRY_HD void take_offer(const DispatchCall& call, const Frame& frame, i32 rank, const Offer& offer) {
  const bool own = rank == frame.lane.rank;
  Peer& peer = frame.peers[rank];
  peer.row_stride = offer.row_stride;
  peer.slab_rows = offer.slab_rows;
  if (call.header.ahead) return;
  // A rank can always write its own output in place.
  peer.way_out = way_with(frame.is_remote(rank), own || offer.in_pool());
  if (peer.way_out == Way::direct) peer.rows = own ? call.out_rows.data : peer.pool + offer.pool_offset;
}

FERRY_HD Duty closing_duty(const DispatchCall& call, bool relayed) {
  if (relayed) return Duty::all;
  return call.header.ahead ? Duty::receive : Duty::both;
}

// Learns how many messages each rank exchanges with this one, and which way they go.
template <class Clerks>
FERRY_HD void read_letters(Clerks& clerks, const DispatchCall& call, const Frame& frame) {
  const i32 me = frame.lane.rank;
  for (const i32 rank : by_rank(clerks, frame.lane, 2)) {
    Peer& peer = frame.peers[rank];
    peer.way_in = way_from(frame, rank, rank == me || call.offer.in_pool());
    peer.queue.tokens = tokens_from(call, frame, rank);
    if (!call.header.ahead) peer.messages_out = frame.counts(me).tokens_to(rank);
  }
  for (const i32 rank : by_rank(clerks, frame.lane, 3)) take_offer(call, frame, rank, frame.offer(rank));
}

// Compares the headers, and deals out the messages that they announce.
template <class Clerks, class Crew>
FERRY_HD Agreement agree(Clerks& clerks, const Crew& crew, const DispatchCall& call, const Frame& frame) {
  if (call.header.host_waits && !call.steps.tally && frame.leads) publish_offer(clerks, frame, call.offer);
  const Shape shape = call.fresh() ? call.header.shape : header_along(call).shape;
  const Outcome outcome = compare_headers(clerks, frame, shape, call.waits, [&] {
    add_up_counts(clerks, call, frame);
    read_letters(clerks, call, frame);
  });
  if (outcome != Outcome::ok) return {outcome};

  const bool relayed = take_up_relays(clerks, call, frame, crew.staff(Duty::all).relays);
  deal_own_streams(clerks, frame, crew.staff(closing_duty(call, relayed)).receivers, call.format.pieces());
  return {Outcome::ok, relayed};
}

// Finds the ranks whose hosts have yet to make their outputs, and returns whether there are any. A barrier.
template <class Crew>
FERRY_HD bool offers_follow(Crew& crew, const Frame& frame) {
  bool some = false;
  for (const i32 rank : by_rank(crew, frame.lane)) {
    const bool waits = frame.present(rank) && frame.header(rank).host_waits;
    some |= frame.peers[rank].offer_follows = waits && !frame.offer(rank).suits(frame.needs[rank]);
  }
  return crew.any(some);
}

// Once the rows have been placed. If not, a later launch ends the call.
FERRY_HD bool moves_rows(const DispatchCall& call, const Frame& frame) {
  return call.steps.exchange && !(call.steps.tally && frame.peers[frame.lane.rank].offer_follows);
}

template <class Crew>
FERRY_HD Outcome await_offers(Crew& crew, const DispatchCall& call, const Frame& frame) {
  const auto follows = [&](i32 rank) { return frame.peers[rank].offer_follows; };
  if (!await_ranks(crew, frame, Milestone::offered, frame.sequence, FERRY_WAIT_FOR(offer), follows) ||
      forsaken(crew, frame, FERRY_WAIT_FOR(company))) {
    return Outcome::halted;
  }
  for (const i32 rank : by_rank(crew, frame.lane)) {
    if (follows(rank)) take_offer(call, frame, rank, frame.late_offer(rank));
  }
  const bool withdrawn = refuse_if(
      crew, frame, [&](i32 rank) { return follows(rank) && frame.late_offer(rank).withdrawn; },
      [&](i32 rank, Report& report) { describe_reason(frame, rank, report); });
  return withdrawn ? Outcome::refused : Outcome::ok;
}

// Works out where each expert's rows start, and waits for the offers that follow their headers.
template <class Clerks>
FERRY_HD Outcome place_rows(Clerks& clerks, const DispatchCall& call, const Frame& frame) {
  if (clerks.thread() == 0) *frame.strides = {call.out_scales.scales.column_stride, call.max_tokens};
  for (const i32 rank : by_warp(clerks, frame.lane))
    line_up_experts<typename Clerks::Lanes>(call, frame, rank);
  clerks.sync();
  if (refuse_overflow(clerks, call, frame) || refuse_nonsense(clerks, call, frame)) return Outcome::refused;
  if (call.steps.tally) [[unlikely]] {
    if (clerks.thread() == 0) *frame.strides = strides_by_counts(call, frame);
    if (frame.leads) post_tally(clerks, call, frame);
  }
  if (FERRY_CAN_LIST && clerks.thread() == 0) frame.strides->listed_rows = rows_to_list(call, frame);
  if (!offers_follow(clerks, frame) || !moves_rows(call, frame)) return Outcome::ok;
  return await_offers(clerks, call, frame);
}

// While the clerks place the rows, the other receivers take in their first messages.
template <class Crew>
FERRY_HD Outcome run_steps(Crew& crew, const DispatchCall& call, const Frame& frame) {
  if (call.steps.open ? !open(crew, call, frame) : halted(crew, frame.lane)) return Outcome::halted;
  if constexpr (FERRY_CAN_HOLD)
    crew.by_holders(call, [&](auto& agent, i32 token) { write_held_row(agent, call, frame, token); });
  if (!call.steps.exchange || crew.only_sends()) return Outcome::ok;
  crew.by_clerks(call, [&](auto& clerks) {
    Agreement found = agree(clerks, crew, call, frame);
    crew.tell(News::queues, found);
    if (found.outcome == Outcome::ok) found.outcome = place_rows(clerks, call, frame);
    crew.tell(News::rows, found);
  });
  const auto [outcome, relayed] = crew.hear(News::queues);
  if (outcome == Outcome::ok) {
    const auto has_places = [&] {
      return crew.hear(News::rows).outcome == Outcome::ok && moves_rows(call, frame);
    };
    crew.by_clerks(call, [&](auto& clerks) {
      if (has_places()) do_paperwork(clerks, call, frame);
    });
    crew.template work<Scatter, Unpack>(call, frame, closing_duty(call, relayed), has_places);
    if constexpr (FERRY_CAN_LIST) {
      crew.by_clerks(call, [&](auto& clerks) {
        if (has_places()) write_columns(clerks, call, frame);
      });
    }
  }
  return crew.hear(News::rows).outcome;
}

template <class Crew>
FERRY_HD void run(Crew& crew, const DispatchCall& call) {
  const Shape& shape = call.header.shape;
  // NOLINTNEXTLINE(misc-const-correctness): one kernel changes it
  Frame frame =
      enter(crew, call.lane, {shape.operation, shape.layout, call.steps.tally, call.header.is_light()},
            shape.experts);
  if constexpr (FERRY_CAN_HOLD) frame.holds_own_rows = crew.holds_own_rows();
  const Outcome own = worst(run_steps(crew, call, frame), [&](bool yes) { return crew.any(yes); });
  const std::optional<Outcome> of_all = leave(crew, frame, own, false);
  if (!of_all) return;
  const Outcome outcome = conclude(crew, frame, *of_all);
  if (outcome != Outcome::ok) [[unlikely]]
    spoil(crew, call);
  if (outcome == Outcome::halted) return abandon(crew, frame);
  if (outcome == Outcome::ok && !moves_rows(call, frame)) return;
  if (outcome == Outcome::ok && frame.lane.masks()) void_lost_rows(crew, call, frame);
  finish(crew, frame, outcome);
}

}  // namespace ferry::core
