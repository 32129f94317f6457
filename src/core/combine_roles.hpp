// The two roles that move a combine's rows.
#pragma once

#include <limits>

#include "core/relay.hpp"

namespace ferry::core {

// The caller may have rewritten the origins. A row that it did not pass counts as NaN.
FERRY_HD Term term_of(const CombineCall& call, i32 row, i32 first_byte) {
  if (static_cast<u32>(row) >= static_cast<u32>(call.row_count))
    return {call.rows.data + first_byte, std::numeric_limits<float>::quiet_NaN()};
  return {call.rows.address(row) + first_byte, call.row_weights ? call.row_weights.at<float>(row) : 1};
}

// Lists the rows of a token that this rank received, and returns how many there are.
template <class Agent>
FERRY_HD i32 list_rows(Agent& agent, const CombineCall& call, i32 token, i32 first_byte, Term* terms) {
  const Shape& shape = call.header.shape;
  const bool compact = shape.layout == Layout::compact;
  return pack(
      agent, compact ? 1 : shape.picks, 0,
      [&](i32 k) { return compact ? token : call.origins.at<i32>(token, kFirstRow + k); },
      [](i32 row) { return row >= 0; },
      [&](i32, i32 row, i32 place) { terms[place] = term_of(call, row, first_byte); });
}

// Expert side: sends each received token's rows back to its rank, summed unless every row is to travel.
template <class Agent>
class Reply {
 public:
  FERRY_HD Reply(Agent& agent, const CombineCall& call, const Frame& frame, Post post)
      : agent_(agent),
        call_(call),
        frame_(frame),
        walk_(agent, frame, post, call.format.pieces()),
        legs_(agent, frame, !call.header.ahead && frame.header(frame.lane.rank).wide) {}

  [[nodiscard]] FERRY_HD bool done() const { return walk_.done(); }
  [[nodiscard]] FERRY_HD Stall stall() const { return legs_.stall(FERRY_WAIT_FOR(credit)); }

  FERRY_HD bool step() {
    const bool sent = walk_.step([&] { return serve(walk_.rank(), walk_.item()); });
    legs_.settle(call_.format, !sent || done());
    return sent;
  }

 private:
  // An agent with no other stream loads the token's first row before the credits are in, which keeps the trip
  // to memory out of a slot's cycle. If they are late, it holds that row and resumes there.
  FERRY_HD bool serve(i32 rank, Item item) {
    const Shape& shape = call_.header.shape;
    const Peer& peer = frame_.peers[rank];
    const i32 token = peer.ledger.first_here + item.token;
    const Format::Span span = call_.format.bytes_of(item.piece);
    const i32 bytes = peer.way_out == Way::direct ? 0 : span.size;  // pulled rows leave only the note to send
    auto& mover = agent_.mover();
    if (!holds_row_) {
      terms_ = list_rows(agent_, call_, token, span.first, agent_.desk().terms);
      list_legs(rank, item, token);
      if (!walk_.alone() && !legs_.open()) return false;
    }
    for (const i32 i : below(legs_.size())) {
      if (!holds_row_) {
        mover.recycle();
        if (shape.weights && i == 0) write_note(token);
        load(i, shape.each_row ? 1 : terms_, bytes);
      }
      holds_row_ = i == 0 && !legs_.open();
      if (holds_row_) return false;
      mover.store(legs_.data() + i, 1, bytes, call_.format.note_bytes());
    }
    legs_.defer(call_.format, bytes, 0);
    return true;
  }

  FERRY_HD void list_legs(i32 rank, Item item, i32 token) {
    const bool each_row = call_.header.shape.each_row;
    const i32 first = each_row ? call_.origins.at<i32>(token, kFirstInRank) : item.token;
    const i32 count = each_row ? terms_ : 1;
    const Peer& peer = frame_.peers[rank];
    const Track track = track_of_source(frame_, rank, peer.way_out);
    for (const i32 i : by_pick(agent_, count)) {
      legs_.data()[i] = outgoing(frame_, call_.format, track, item.piece * peer.messages_out + first + i);
    }
    legs_.set(count);
  }

  FERRY_HD void write_note(i32 token) {
    const Shape& shape = call_.header.shape;
    auto* const note = reinterpret_cast<float*>(agent_.mover().note());
    for (const i32 k : by_pick(agent_, shape.picks)) {
      if (shape.layout == Layout::compact) {
        note[k] = call_.values.at<float>(token, k);
      } else {
        const i32 row = call_.origins.at<i32>(token, kFirstRow + k);
        note[k] = row >= 0 && row < call_.row_count ? call_.values.at<float>(row) : 0;
      }
    }
  }

  FERRY_HD void load(i32 first, i32 count, i32 bytes) {
    const Term* const terms = agent_.desk().terms + first;
    auto& mover = agent_.mover();
    if (!needs_sum(terms, count)) {
      mover.fetch(terms->row, bytes, Source::lasts);
      mover.await();
    } else {
      mover.sum(terms, count, bytes, call_.header.shape.type, Rounding::once);
    }
  }

  Agent& agent_;
  const CombineCall& call_;
  const Frame& frame_;
  QueueWalk<Agent> walk_;
  Deliveries<Agent> legs_;
  i32 terms_ = 0;
  bool holds_row_ = false;
};

// Token side: sums the biases and then what came back for each token, in the order of its picks.
template <class Agent>
class Gather {
 public:
  FERRY_HD Gather(Agent& agent, const CombineCall& call, const Frame& frame, Post post)
      : agent_(agent),
        call_(call),
        frame_(frame),
        walk_(post, call.header.tokens * static_cast<i32>(call.slices.value()), call.format.pieces()),
        legs_(agent, frame, agent.desk().legs) {}

  [[nodiscard]] FERRY_HD bool done() const { return walk_.done(); }
  [[nodiscard]] FERRY_HD Stall stall() const { return legs_.stall(FERRY_WAIT_FOR(rows)); }

  FERRY_HD bool step() {
    const Item item{walk_.item().piece, token_of(walk_.item())};
    const auto slice = static_cast<i32>(call_.slices.divide(walk_.item().token).remainder);
    const Format::Span bytes = slice_of(item.piece, slice);
    if (!listed_) list_terms(item, bytes);
    listed_ = true;
    if (!legs_.open()) return false;

    auto& mover = agent_.mover();
    if (!walk_.last() && agent_.lane() < call_.header.shape.picks)
      agent_.prefetch_word(call_.picks_of(token_of(walk_.upcoming())) + agent_.lane());
    if (frame_.lane.masks()) drop_lost_terms();
    if (call_.out_values && item.piece == 0 && slice == 0) read_notes(item.token);
    mover.recycle();
    mover.sum(agent_.desk().terms, terms_, bytes.size, call_.header.shape.type,
              by_node() ? Rounding::by_node : Rounding::once);
    mover.store(call_.out.address(item.token) + bytes.first, bytes.size);
    legs_.release();
    listed_ = false;
    walk_.advance();
    return true;
  }

 private:
  static constexpr i32 kEveryNode = -1;

  // The walk counts slices where others count tokens.
  [[nodiscard]] FERRY_HD i32 token_of(Item step) const {
    return static_cast<i32>(call_.slices.divide(step.token).quotient);
  }
  [[nodiscard]] FERRY_HD Format::Span slice_of(i32 piece, i32 slice) const {
    const Format::Span whole = call_.format.bytes_of(piece);
    const i32 skipped = slice * call_.slice_bytes;
    return {whole.first + skipped, std::min(call_.slice_bytes, whole.size - skipped)};
  }

  // Whether or not gateways have summed the other nodes' rows, the bits are the same.
  [[nodiscard]] FERRY_HD bool by_node() const {
    return frame_.lane.sums_by_node() && !call_.header.shape.each_row;
  }
  [[nodiscard]] FERRY_HD i32 node_of(const Pick& pick) const {
    return pick.valid() ? frame_.lane.map.ranks[pick.rank].node : -1;
  }

  [[nodiscard]] FERRY_HD Pick pick_of(i32 token, i32 k) const {
    const i64 index = i64{token} * call_.header.shape.picks + k;
    return as_it_crosses(call_, frame_, call_.plan[index], index);
  }

  [[nodiscard]] FERRY_HD Leg leg_of(const Pick& pick, i32 piece) const {
    const Shape& shape = call_.header.shape;
    // A rank whose rows are pulled sends nothing at all, unless there are notes.
    const Peer& peer = frame_.peers[pick.rank];
    if (peer.way_in == Way::direct && !shape.weights) return {.rank = pick.rank};
    return incoming(frame_, call_.format, frame_.track(pick.rank, peer.way_in),
                    piece * peer.messages_in + (shape.each_row ? pick.in_rank : pick.token_in_rank),
                    call_.format.pieces() * peer.messages_in);
  }

  // Returns how many there are.
  FERRY_HD i32 list_biases(i32 token, i32 first_byte) {
    const i32 first = call_.biases[0] ? 0 : 1;
    const i32 count = (call_.biases[1] ? 2 : 1) - first;
    for (const i32 i : by_pick(agent_, count))
      agent_.desk().terms[i] = {call_.biases[first + i].address(token) + first_byte, 1};
    return count;
  }

  FERRY_HD void list_terms(Item item, Format::Span bytes) {
    const i32 picks = call_.header.shape.picks;
    const i32 biases = terms_ = list_biases(item.token, bytes.first);
    if (!by_node()) list_picks(item, bytes, biases, picks, kEveryNode);
    for (const i32 k : below(by_node() ? picks : 0)) {
      if (const i32 node = node_that_ends_at(item.token, k); node >= 0)
        list_picks(item, bytes, biases, k + 1, node);
    }
    legs_.set(terms_ - biases);
  }

  // Adds a leg and a term for each pick below `end` that lies on `node` and has a row to send back.
  FERRY_HD void list_picks(Item item, Format::Span bytes, i32 biases, i32 end, i32 node) {
    const auto has_row = [&](const Pick& pick) {
      if (call_.header.shape.each_row) return pick.valid();
      return pick.last != 0 && (node < 0 || node_of(pick) == node);
    };
    const auto add = [&](i32 k, const Pick& pick, i32 place) {
      const Leg leg = leg_of(pick, item.piece);
      legs_.data()[place - biases] = leg;
      Term term = leg.row != nullptr
                      ? Term{leg.row + (bytes.first - call_.format.bytes_of(item.piece).first), 1}
                      : pull(pick, k, bytes);
      if (call_.pick_weights) term.weight *= call_.pick_weights.at<float>(item.token, k);
      term.closes = node < 0 || k == end - 1 ? 1 : 0;
      agent_.desk().terms[place] = term;
    };
    terms_ = pack(agent_, end, terms_, [&](i32 k) { return pick_of(item.token, k); }, has_row, add);
  }

  // -1 unless pick `k` is the token's last on its node.
  [[nodiscard]] FERRY_HD i32 node_that_ends_at(i32 token, i32 k) const {
    const i32 picks = call_.header.shape.picks;
    const Pick* const plan = call_.picks_of(token);
    const i32 node = node_of(plan[k]);
    bool again = false;
    for (const i32 later : Indices(k + 1 + agent_.lane(), picks, Agent::kLanes))
      again |= node_of(plan[later]) == node;
    return agent_.vote(again) == 0 ? node : -1;
  }

  [[nodiscard]] FERRY_HD Term* leg_terms() const { return agent_.desk().terms + terms_ - legs_.size(); }

  // A weight of its own might be infinite.
  FERRY_HD void drop_lost_terms() {
    Term* const terms = leg_terms();
    for (const i32 i : by_lane(agent_, legs_.size())) {
      if (legs_.data()[i].row == frame_.lane.zeros) terms[i] = {frame_.lane.zeros, 0, terms[i].closes};
    }
    agent_.sync();
  }

  // The owner's header has vouched for its rows, and it keeps them until this rank has finished. Where every
  // row travels, or rows must be summed first, only this rank's own are pulled.
  [[nodiscard]] FERRY_HD Term pull(const Pick& pick, i32 k, Format::Span bytes) const {
    const Peer& peer = frame_.peers[pick.rank];
    const i32 token = peer.ledger.first_there + pick.token_in_rank;
    if (call_.header.shape.each_row)
      return term_of(call_, call_.origins.at<i32>(token, kFirstRow + k), bytes.first);
    if constexpr (Agent::kSumsAside) {
      if (pick.rank == frame_.lane.rank && !call_.pullable) return own_reply(token, bytes);
    }
    if (pick.rank != frame_.lane.rank) agent_.meter(frame_.lane.traffic[pick.rank].pulled, bytes.size);
    return {peer.rows + token * peer.row_stride + bytes.first, 1};
  }

  // What `Reply` would have sent.
  [[nodiscard]] FERRY_HD Term own_reply(i32 token, Format::Span bytes) const {
    Term rows[kMaxPicks];
    const i32 count = list_rows(agent_, call_, token, bytes.first, rows);
    if (!needs_sum(rows, count)) return *rows;
    return {agent_.mover().sum_aside(rows, count, bytes.size, call_.header.shape.type), 1};
  }

  FERRY_HD void read_notes(i32 token) {
    for (const i32 k : by_pick(agent_, call_.header.shape.picks)) {
      call_.out_values.at<float>(token, k) =
          pick_value(legs_.data(), leg_terms(), legs_.size(), k, teller_of(call_, pick_of(token, k)));
    }
  }

  Agent& agent_;
  const CombineCall& call_;
  const Frame& frame_;
  TokenWalk walk_;
  Legs<Agent, Awaited::rows> legs_;
  i32 terms_ = 0;
  bool listed_ = false;
};

}  // namespace ferry::core
