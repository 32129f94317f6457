// The roles that a relayed call adds. See relay.hpp.
#pragma once

#include "core/relay.hpp"

namespace ferry::core {

FERRY_HD i32 itinerary_bytes(const Call& call) { return call.header.shape.picks * i32{sizeof(Stop)}; }

// Itinerary number `index` in a box, with the flag of that box as its `signal` and the other's as its `gate`.
FERRY_HD Leg itinerary(const Call& call, const Frame& frame, i32 rank, u32 index, bool sends) {
  const WindowLayout& layout = frame.lane.layout;
  const Peer& peer = frame.peers[rank];
  const u32 slots = layout.itineraries(itinerary_bytes(call));
  const u32 lap = index / slots;
  const u32 slot = index - lap * slots;
  return {.note = layout.itinerary(sends ? peer.out : peer.in, slot, itinerary_bytes(call)),
          .gate = sends && lap == 0 ? nullptr : layout.itinerary_flag(peer.in, slot, !sends),
          .signal = layout.itinerary_flag(peer.out, slot, sends),
          .lap = lap,
          .rank = rank};
}

// Token side: sends the itineraries. Each lane takes a pick, and the agent moves on when all have gone.
template <class Agent, class AnyCall>
class Guide {
 public:
  FERRY_HD Guide(Agent& agent, const AnyCall& call, const Frame& frame, Post post)
      : agent_(agent),
        call_(call),
        frame_(frame),
        walk_(post, ceil_div(picks(), Agent::kLanes), call.format.pieces()) {}

  [[nodiscard]] FERRY_HD bool done() const { return walk_.done(); }
  [[nodiscard]] FERRY_HD Stall stall() const {
    return Itinerary::stall(FERRY_WAIT_FOR(credit), frame_, leg_of(pick_of(lowest_one(waiting_))));
  }

  // It runs ahead of the rows, as far as it can.
  FERRY_HD bool step() {
    for (bool progress = false;; progress = true) {
      const i32 index = pick_of(agent_.lane());
      const u32 before = waiting_;
      const bool has_work =
          before == 0 ? index < picks() && call_.crossings[index] >= 0 : (before >> agent_.lane() & 1U) != 0;
      waiting_ = agent_.vote(has_work && !send(index));
      if (waiting_ != 0) return progress || waiting_ != before;
      walk_.advance();
      if (done()) return true;
    }
  }

 private:
  using Itinerary = Legs<Agent, Awaited::credit>;

  [[nodiscard]] FERRY_HD i32 picks() const { return call_.header.tokens * call_.header.shape.picks; }
  [[nodiscard]] FERRY_HD i32 pick_of(i32 lane) const { return walk_.item().token * Agent::kLanes + lane; }

  [[nodiscard]] FERRY_HD Leg leg_of(i32 index) const {
    const i32 gateway = frame_.peers[call_.plan[index].rank].gateway;
    const u32 tokens = call_.ledger.sent().tokens_via(gateway, call_.header.shape.experts);
    return itinerary(call_, frame_, gateway, walk_.item().piece * tokens + call_.crossings[index], true);
  }

  FERRY_HD bool send(i32 index) {
    const Leg leg = leg_of(index);
    if (!Itinerary::is_open(frame_, leg)) return false;
    const i32 count = call_.header.shape.picks;
    for (const i32 k : below(count)) {
      const Pick pick = call_.plan[index - index % count + k];
      Stop stop{kNoRank, kNoRank, 0};
      if constexpr (std::is_same_v<AnyCall, CombineCall>) stop.teller = teller_of(call_, pick);
      if (pick.last != 0 && frame_.peers[pick.rank].gateway == leg.rank) {
        const u32 tokens = call_.ledger.sent().tokens_to(pick.rank);
        stop.rank = static_cast<i16>(pick.rank);
        stop.message = walk_.item().piece * tokens + pick.token_in_rank;
      }
      reinterpret_cast<Stop*>(leg.note)[k] = stop;
    }
    frame_.signal<typename Agent::Idler>(leg.rank, *leg.signal, flag_value(frame_.sequence, leg.lap),
                                         {leg.note, itinerary_bytes(call_), Order::loose});
    agent_.meter(frame_.lane.traffic[leg.rank].metadata, itinerary_bytes(call_));
    return true;
  }

  Agent& agent_;
  const AnyCall& call_;
  const Frame& frame_;
  TokenWalk walk_;
  u32 waiting_ = 0;  // the lanes whose slots are still in use
};

// The gateway: passes a dispatch's messages down the chutes, or sums a combine's as they come up. It serves a
// queue for each source, and holds nothing of a message until all of its slots are ready.
template <class Agent, class AnyCall>
class Gateway {
 public:
  FERRY_HD Gateway(Agent& agent, const AnyCall& call, const Frame& frame, Post post)
      : agent_(agent),
        call_(call),
        frame_(frame),
        walk_(agent, frame, post, call.format.pieces()),
        itinerary_(agent, frame, agent.desk().legs),
        wire_(agent, frame, agent.desk().legs + 1),
        chutes_(agent, frame, agent.desk().legs + 2) {}

  [[nodiscard]] FERRY_HD bool done() const { return walk_.done(); }
  // Of the message that it tried last.
  [[nodiscard]] FERRY_HD Stall stall() const {
    const Wait for_rows = FERRY_WAIT_FOR(rows);
    const Wait for_credit = FERRY_WAIT_FOR(credit);
    if (chutes_.size() > 0) return chutes_.stall(kSums ? for_rows : for_credit);
    if (wire_.size() > 0) return wire_.stall(kSums ? for_credit : for_rows);
    return itinerary_.stall(for_rows);
  }

  FERRY_HD bool step() {
    return walk_.step([&] {
      wire_.set(0);
      chutes_.set(0);
      if (!open_itinerary() || !open_wire() || !open_chutes()) return false;
      const i32 piece = walk_.item().piece;
      agent_.mover().recycle();
      kSums ? add_up(piece) : pass_on(piece);
      itinerary_.release();
      return true;
    });
  }

 private:
  static constexpr bool kSums = std::is_same_v<AnyCall, CombineCall>;

  [[nodiscard]] FERRY_HD Stop stop(i32 k) const {
    return reinterpret_cast<Stop*>(itinerary_.data()->note)[k];
  }

  FERRY_HD bool open_itinerary() {
    if (agent_.lane() == 0) {
      Leg leg = itinerary(call_, frame_, walk_.rank(), walk_.position(), false);
      if (walk_.position() + frame_.lane.layout.itineraries(itinerary_bytes(call_)) >= walk_.end())
        leg.signal = nullptr;
      *itinerary_.data() = leg;
    }
    itinerary_.set(1);
    return itinerary_.open();
  }

  FERRY_HD bool open_wire() {
    const Track track = frame_.track(walk_.rank(), Way::networked);
    if (agent_.lane() == 0) {
      *wire_.data() = kSums ? outgoing(frame_, call_.format, track, walk_.position())
                            : incoming(frame_, call_.format, track, walk_.position(), walk_.end());
    }
    wire_.set(1);
    return wire_.open();
  }

  FERRY_HD bool open_chutes() {
    const Lane& lane = frame_.lane;
    chutes_.set(pack(
        agent_, call_.header.shape.picks, 0, [&](i32 k) { return stop(k); },
        // An itinerary from the wire may hold anything.
        [&](const Stop& at) { return at.rank >= 0 && at.rank < lane.ranks && !frame_.is_remote(at.rank); },
        [&](i32, const Stop& at, i32 place) {
          const Track track = chute(lane, walk_.rank(), at.rank, true);
          // It is not told how many messages a chute has, so it hands every slot back.
          const Leg leg = kSums ? incoming(frame_, call_.format, track, at.message, UINT32_MAX)
                                : outgoing(frame_, call_.format, track, at.message);
          chutes_.data()[place] = leg;
          if (kSums) agent_.desk().terms[place] = {leg.row, 1};
        }));
    return chutes_.open();
  }

  FERRY_HD void pass_on(i32 piece) {
    const Format& format = call_.format;
    const i32 bytes = format.bytes_of(piece).size;
    auto& mover = agent_.mover();
    mover.fetch(wire_.data()->row, bytes);
    mover.fetch_note(*wire_.data(), format.note_bytes());
    mover.await();
    mover.store(chutes_.data(), chutes_.size(), bytes, format.note_bytes());
    chutes_.deliver(format, bytes, format.scales_of(piece).size * call_.header.shape.scale_size);
    wire_.release();
  }

  FERRY_HD void add_up(i32 piece) {
    const Shape& shape = call_.header.shape;
    const i32 bytes = call_.format.bytes_of(piece).size;
    const Term* const terms = agent_.desk().terms;
    auto& mover = agent_.mover();
    auto* const values = reinterpret_cast<float*>(mover.note());
    for (const i32 k : by_lane(agent_, shape.weights ? shape.picks : 0))
      values[k] = pick_value(chutes_.data(), terms, chutes_.size(), k, stop(k).teller);
    mover.sum(terms, chutes_.size(), bytes, shape.type, Rounding::once);
    mover.store(wire_.data(), 1, bytes, call_.format.note_bytes());
    wire_.deliver(call_.format, bytes, 0);
    chutes_.release();
  }

  Agent& agent_;
  const AnyCall& call_;
  const Frame& frame_;
  QueueWalk<Agent, &Peer::relayed> walk_;
  Legs<Agent, Awaited::rows> itinerary_;
  Legs<Agent, kSums ? Awaited::credit : Awaited::rows> wire_;
  Legs<Agent, kSums ? Awaited::rows : Awaited::credit> chutes_;
};

}  // namespace ferry::core
