// A combine, step by step.
#pragma once

#include "core/combine_roles.hpp"
#include "core/ending.hpp"

namespace ferry::core {

// The roles of the launch that ends the call. Nothing is left to send if it went ahead or is pulled.
FERRY_HD Duty closing_duty(const CombineCall& call, bool relayed) {
  if (relayed) return Duty::all;
  const bool sends =
      !call.header.ahead && (!call.offer.in_pool() || call.header.shape.weights || call.lane.spans_nodes());
  return sends ? Duty::both : Duty::receive;
}

// A rank reads its own rows in place, unless it receives in a later launch, or must sum them first and
// lacks `kSumsAside`. Notes that go ahead need the whole ring.
template <class Lanes>
FERRY_HD Way way_to(const CombineCall& call, const Header& header, i32 rank) {
  const bool own = rank == call.lane.rank;
  const bool at_once = call.steps.open && call.steps.exchange && !(header.ahead && header.shape.weights);
  if (own && at_once && (Lanes::kSumsAside || call.pullable || header.shape.each_row)) return Way::direct;
  return header.ahead ? way_ahead(header)
                      : way_with(call.lane.is_remote(rank), !own && call.offer.in_pool(), header.wide);
}

// Sets up this rank's side of each ring from the route alone.
template <class Crew>
FERRY_HD void read_ledger(Crew& crew, const CombineCall& call, const Frame& frame, const Header& header) {
  const Shape& shape = call.header.shape;
  const Counts sent = call.ledger.sent();
  for (const i32 rank : by_thread(crew, frame.lane.ranks).once_if_lean()) {
    Peer& peer = frame.peers[rank];
    peer.ledger = call.ledger.peer(rank);
    peer.messages_out = shape.each_row ? peer.ledger.picks_from : peer.ledger.tokens_from;
    peer.messages_in = shape.each_row ? sent.picks_to(rank) : sent.tokens_to(rank);
    peer.way_out = way_to<typename Crew::Lanes>(call, header, rank);
    peer.queue.tokens = peer.way_out == Way::direct && !shape.weights ? 0 : peer.ledger.tokens_from;
  }
}

template <class Crew>
FERRY_HD void take_offers(Crew& crew, const CombineCall& call, const Frame& frame) {
  for (const i32 rank : by_rank(crew, frame.lane, 1)) {
    const Offer offer = frame.offer(rank);
    const bool own = rank == frame.lane.rank;
    Peer& peer = frame.peers[rank];
    peer.way_in = own ? peer.way_out : way_from(frame, rank, offer.in_pool());
    if (peer.way_in == Way::direct)
      peer.rows = own ? const_cast<byte*>(call.rows.data) : peer.pool + offer.pool_offset;
    peer.row_stride = own ? call.rows.row_stride : offer.row_stride;
  }
}

// Publishes the header, and sends the rows too if they go ahead.
template <class Crew>
FERRY_HD bool open(Crew& crew, const CombineCall& call, const Frame& frame, const Header& header) {
  look_at_previous_call(crew, frame);
  record_start(crew, frame, header.tokens);
  const bool sends = header.ahead && header.status == Status::ok;
  if (sends) {
    crew.sync();
    deal_own_streams(crew, frame, crew.staff(Duty::send).senders, call.format.pieces());
  }
  if (!await_previous_call(crew, frame)) return false;
  const auto rows_follow = [&](i32 rank) { return frame.peers[rank].messages_out > 0; };
  if (frame.leads) publish(crew, frame, header, call.offer, call.ledger, 0, rows_follow);
  if (sends) crew.template send_ahead<Reply>(call, frame);
  return true;
}

// Compares the headers, and learns from them which way each rank's rows come.
template <class Clerks, class Crew>
FERRY_HD Agreement agree(Clerks& clerks, const Crew& crew, const CombineCall& call, const Frame& frame,
                         const Shape& shape) {
  const Outcome outcome =
      compare_headers(clerks, frame, shape, call.waits, [&] { take_offers(clerks, call, frame); });
  if (outcome != Outcome::ok) return {outcome};
  const bool relayed = take_up_relays(clerks, call, frame, crew.staff(Duty::all).relays);
  const Duty duty = closing_duty(call, relayed);
  if (duty != Duty::receive) deal_own_streams(clerks, frame, crew.staff(duty).senders, call.format.pieces());
  return {Outcome::ok, relayed};
}

template <class Crew>
FERRY_HD Outcome run_steps(Crew& crew, const CombineCall& call, const Frame& frame) {
  Header header = header_along(call);
  header.wide = !header.ahead && call.ledger.peer(call.lane.ranks - 1).end_here() > call.fair_share;
  read_ledger(crew, call, frame, header);
  if (call.steps.open ? !open(crew, call, frame, header) : halted(crew, frame.lane)) return Outcome::halted;
  if (!call.steps.exchange || crew.only_sends()) return Outcome::ok;
  Agreement found{};
  crew.by_clerks(call, [&](auto& clerks) { found = agree(clerks, crew, call, frame, header.shape); });
  const auto any = [&](bool yes) { return crew.any_that_remains(yes); };
  const Outcome outcome = worst(found.outcome, any);
  if (outcome != Outcome::ok) return outcome;
  const Duty duty = closing_duty(call, call.lane.relays() && any(found.relayed));
  crew.template work<Reply, Gather>(call, frame, duty, [] { return true; });
  return Outcome::ok;
}

// One crew fills the outputs of a failed call with ones, which read as NaN in every type.
template <class Crew>
FERRY_HD void spoil(Crew& crew, const CombineCall& call) {
  const Shape& shape = call.header.shape;
  for (const i32 token : below(call.header.tokens)) {
    fill(among_threads(crew), call.out.address(token), byte{0xff}, shape.row_bytes);
    for (const i32 k : by_thread(crew, call.out_values ? shape.picks : 0)) {
      call.out_values.at<u32>(token, k) = ~0U;
    }
  }
}

template <class Crew>
FERRY_HD void run(Crew& crew, const CombineCall& call) {
  const Frame frame = enter(crew, call.lane,
                            {Operation::combine, call.header.shape.layout, false, call.header.is_light()}, 0);
  const Outcome own = worst(run_steps(crew, call, frame), [&](bool yes) { return crew.any(yes); });
  const std::optional<Outcome> of_all = leave(crew, frame, own, call.offer.in_pool());
  if (!of_all || !call.steps.exchange) return;
  const Outcome outcome = conclude(crew, frame, *of_all);
  // Rows that were pulled count only if their owner had not yet given them back to its caller.
  const auto pulled_from = [&](i32 rank) {
    return outcome == Outcome::ok && rank != frame.lane.rank && frame.peers[rank].way_in == Way::direct;
  };
  bool stopped = outcome == Outcome::halted || forsaken(crew, frame, FERRY_WAIT_FOR(company), pulled_from);
  if (!stopped) finish(crew, frame, outcome);
  if (!stopped && outcome == Outcome::ok && call.offer.in_pool()) {
    // The caller may overwrite its rows as soon as the call ends.
    stopped = !await_ranks(crew, frame, Milestone::finished, frame.sequence, FERRY_WAIT_FOR(pulls),
                           [&](i32 rank) { return !frame.is_remote(rank); });
  }
  if (stopped || outcome == Outcome::refused) [[unlikely]] {
    await_writes(crew, frame);
    spoil(crew, call);
  }
  if (stopped) abandon(crew, frame);
}

}  // namespace ferry::core
