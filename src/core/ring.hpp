// Messages between two ranks. Message i of a call takes slot i mod N of the ring, on lap i / N.
//
// Each slot has two flags, so any agent may send or receive any message, and two ranks need not agree on how
// many agents they have. A flag holds the call's sequence number and the lap, so it is never cleared.
#pragma once

#include "core/wait.hpp"

namespace ferry::core {

// One destination or source of the piece that an agent is working on. Neither this nor a `Term` has
// padding, with which a GPU would store them byte by byte.
struct alignas(16) Leg {
  byte* row = nullptr;
  byte* note = nullptr;   // where the leg ends in this rank's output: the row's scales
  u64* gate = nullptr;    // must show its lap before the slot is touched
  u64* signal = nullptr;  // is set to `lap` afterwards
  u32 lap = 0;
  i32 rank = 0;
  Reuse reuse = Reuse::none;
  u32 unused = 0;
};
static_assert(std::has_unique_object_representations_v<Leg>);

struct alignas(16) Term {
  const byte* row;
  float weight;
  u32 closes = 1;  // it is the last of its node
};
static_assert(sizeof(Term) == 16);

// A lone row of weight 1 is its own sum, and keeps its bits.
FERRY_HD bool needs_sum(const Term* terms, i32 count) { return count != 1 || terms->weight != 1; }

// A piece that lasts stays as it is until the next `flush`, and a mover may read it that late.
enum class Source : u8 { passes, lasts };

// By node: each node's terms are summed and rounded, and then those sums are.
enum class Rounding : u8 { once, by_node };

// A position in one peer's queue: see queues.hpp.
struct alignas(16) Cursor {
  i32 rank;
  u32 next;
  u32 stride;
  u32 end;
};

// An agent's own memory.
struct Desk {
  Term* terms;  // a leg each, and the biases
  Cursor* cursors;
  Leg* legs;

  FERRY_HD Desk(byte* memory, i32 most_legs, i32 streams)
      : terms(reinterpret_cast<Term*>(memory)),
        cursors(reinterpret_cast<Cursor*>(terms + most_legs + 2)),
        legs(reinterpret_cast<Leg*>(cursors + streams)) {}

  // `most_legs` are those of one piece. A batch of pieces needs `more_legs`.
  static constexpr i32 bytes(i32 most_legs, i32 streams, i32 more_legs) {
    return (most_legs + 2) * i32{sizeof(Term)} + streams * i32{sizeof(Cursor)} +
           (most_legs + more_legs) * i32{sizeof(Leg)};
  }
};

// No agent is 2^24 laps ahead of another, so the low bits of the lap are enough.
FERRY_HD u64 flag_value(u64 sequence, u32 lap) { return sequence << 24U | (lap & 0xff'ffffU); }

// A message's place in the ring of `box`, without its flags. Messages are numbered through all passes.
struct Slot {
  FERRY_HD Slot(const Frame& frame, const Ring& ring, const Track& track, byte* box, u32 message) {
    const auto [lap, slot] = ring.slots.divide(message);
    leg = {.lap = lap, .rank = track.rank};
    number = slot;
    const WindowLayout& layout = frame.lane.layout;
    byte* place = layout.ring(box) + i64{number} * ring.slot_bytes;
    if (frame.is_remote(track.rank)) place += frame.lane.ring_shift;
    if (!FERRY_IS_LEAN && track.way == Way::light && frame.sequence % 2 != 0) {
      place += layout.half_ring_bytes();
      number += static_cast<u32>(layout.max_slots() / 2);
    }
    leg.row = track.way == Way::direct ? nullptr : place;
    leg.note = place + ring.note_offset;
  }

  Leg leg;
  u32 number = 0;  // of its flags
};

FERRY_HD Leg outgoing(const Frame& frame, const Format& format, const Track& track, u32 message) {
  const WindowLayout& layout = frame.lane.layout;
  auto [leg, slot] = Slot(frame, format.ring(track.way), track, track.out, message);
  // The first lap needs no credit: see `await_previous_call`.
  leg.gate = leg.lap == 0 ? nullptr : layout.freed(track.in, slot);
  leg.signal = layout.filled(track.out, slot);
  leg.reuse = track.way == Way::direct ? Reuse::none : Reuse::soon;
  return leg;
}

FERRY_HD Leg incoming(const Frame& frame, const Format& format, const Track& track, u32 message, u32 end) {
  const WindowLayout& layout = frame.lane.layout;
  const Ring& ring = format.ring(track.way);
  auto [leg, slot] = Slot(frame, ring, track, track.in, message);
  leg.gate = layout.filled(track.in, slot);
  leg.signal = message + ring.slots.value() < end ? layout.freed(track.out, slot) : nullptr;
  return leg;
}

// The legs that an agent is working on, in its desk.
template <class Agent, Awaited awaited>
class Legs {
 public:
  FERRY_HD Legs(Agent& agent, const Frame& frame, Leg* legs) : agent_(agent), frame_(frame), legs_(legs) {}

  [[nodiscard]] FERRY_HD Leg* data() const { return legs_; }
  [[nodiscard]] FERRY_HD i32 size() const { return size_; }

  // Once the lanes have written `size` legs.
  FERRY_HD void set(i32 size) {
    size_ = size;
    agent_.sync();
  }

  // Acquires every gate. If all are open, the slots are the whole agent's to read or write.
  [[nodiscard]] FERRY_HD bool open() const {
    bool closed = false;
    for (const i32 i : by_pick(agent_, size_)) {
      if (is_masked(frame_.lane, legs_[i].rank)) cut(legs_[i]);
      closed |= !is_open(frame_, legs_[i]);
    }
    if (agent_.vote(closed) != 0) return false;
    agent_.sync();
    return true;
  }

  // A closed gate: if there are several, one whose rank is not itself waiting. If all have opened by now, it
  // has seen what it expected.
  [[nodiscard]] FERRY_HD Stall stall(Wait wait) const {
    Stall closed{wait, frame_.lane.rank, 0, 0};
    for (const i32 i : below(size_)) {
      if (is_open(frame_, legs_[i])) continue;
      closed = stall(wait, frame_, legs_[i]);
      if (!is_waiting(frame_, legs_[i].rank)) break;
    }
    return closed;
  }

  FERRY_HD static Stall stall(Wait wait, const Frame& frame, const Leg& leg) {
    return {wait, leg.rank, opening(frame, leg), load_relaxed(*leg.gate)};
  }

  // Tells each receiver that its message is whole.
  FERRY_HD void deliver(const Format& format, i32 row_bytes, i32 scale_bytes) const {
    count_bytes(format, row_bytes, scale_bytes);
    set_flags(format, legs_, size_);
  }

  // Hands the slots back to their senders.
  FERRY_HD void release() const {
    agent_.sync();
    for (const i32 i : by_pick(agent_, size_)) credit(frame_, legs_[i]);
    agent_.sync();
  }

  FERRY_HD static bool is_open(const Frame& frame, const Leg& leg) {
    return leg.gate == nullptr || load_acquire(*leg.gate) == opening(frame, leg);
  }

  // For an agent that holds a single leg, which has a gate, in every lane.
  FERRY_HD static bool is_open(Agent& agent, const Frame& frame, const Leg& leg) {
    return agent.vote(load_acquire(*leg.gate) != opening(frame, leg)) == 0;
  }

  FERRY_HD static void credit(const Frame& frame, const Leg& leg) {
    if (leg.signal == nullptr) return;
    frame.credit<typename Agent::Idler, Agent>(leg.rank, *leg.signal, flag_value(frame.sequence, leg.lap),
                                               Order::loose);
  }

 protected:
  FERRY_HD void count_bytes(const Format& format, i32 row_bytes, i32 scale_bytes) const {
    for (const i32 i : by_pick(agent_, size_)) {
      const Leg& leg = legs_[i];
      if (leg.signal == nullptr || leg.rank == frame_.lane.rank) continue;
      LinkCounters& link = frame_.lane.traffic[leg.rank];
      if (leg.row != nullptr) agent_.meter(link.sent, row_bytes + scale_bytes);
      if (format.note_bytes() > 0) agent_.meter(link.metadata, format.note_bytes() - scale_bytes);
    }
  }

  FERRY_HD void set_flags(const Format& format, const Leg* legs, i32 count) const {
    agent_.mover().flush();
    for (const i32 i : by_lane(agent_, count)) {
      const Leg& leg = legs[i];
      if (leg.signal == nullptr) continue;
      // Whole slots go to another node, so that neighbors make one write.
      frame_.signal<typename Agent::Idler>(
          leg.rank, *leg.signal, flag_value(frame_.sequence, leg.lap),
          {leg.row, static_cast<i32>(format.ring(Way::networked).slot_bytes), Order::loose, true});
    }
    agent_.sync();
  }

  Agent& agent_;
  const Frame& frame_;
  Leg* legs_;
  i32 size_ = 0;

 private:
  // Nothing goes to a masked rank, and zeros come from it.
  FERRY_HD void cut(Leg& leg) const {
    byte* const nothing = awaited == Awaited::rows ? frame_.lane.zeros : nullptr;
    leg = {.row = nothing, .note = nothing, .rank = leg.rank};
  }

  // What opens the gate. A sender waits for the receiver to be done with the lap before.
  FERRY_HD static u64 opening(const Frame& frame, const Leg& leg) {
    return flag_value(frame.sequence, awaited == Awaited::credit ? leg.lap - 1 : leg.lap);
  }
};

// The pieces that share a fence.
FERRY_HD i32 batch_for(i32 usual, bool wide) { return wide ? std::max(usual, +kWidening) : usual; }

// A sender's legs. The fence before a flag takes as long as a piece does, so a batch of pieces shares one.
template <class Agent>
class Deliveries : public Legs<Agent, Awaited::credit> {
 public:
  FERRY_HD Deliveries(Agent& agent, const Frame& frame, bool wide = false)
      : Legs<Agent, Awaited::credit>(agent, frame, agent.desk().legs),
        batch_(batch_for(agent.batch(), wide)) {}

  // The piece has been stored. Its legs stay in the desk, and the next one's follow.
  FERRY_HD void defer(const Format& format, i32 row_bytes, i32 scale_bytes) {
    this->count_bytes(format, row_bytes, scale_bytes);
    deferred_ += this->size_;
    this->legs_ += std::exchange(this->size_, 0);
    ++pieces_;
  }

  // After every step. A sender that `pauses`, for a credit or for good, holds no flag back: the credit may
  // depend on it.
  FERRY_HD void settle(const Format& format, bool pauses) {
    const bool full = pieces_ == batch_;
    if (deferred_ > 0 && (full || pauses)) {
      this->set_flags(format, this->legs_ - deferred_, deferred_);
      deferred_ = 0;
    }
    if (!full) return;
    this->legs_ = this->agent_.desk().legs;
    pieces_ = 0;
  }

 private:
  i32 batch_;
  i32 deferred_ = 0;  // legs whose flags are not set
  i32 pieces_ = 0;    // in the desk
};

// The lanes visit `0 <= k < count`, and those for which `read(k)` is `keep` get consecutive places in that
// order, from `first`: `put(k, value, place)`, which sees what `read` wrote up to k. Returns the next place.
template <class Agent, class Read, class Keep, class Put>
FERRY_HD i32 pack(Agent& agent, i32 count, i32 first, Read read, Keep keep, Put put) {
  for (const i32 base : Indices(0, count, Agent::kLanes).once_if_lean()) {
    const i32 k = base + agent.lane();
    const auto value = k < count ? read(k) : decltype(read(k)){};
    agent.sync();
    const bool kept = k < count && keep(value);
    const u32 votes = agent.vote(kept);
    if (kept) put(k, value, first + ones_below(votes, agent.lane()));
    first += count_ones(votes);
  }
  return first;
}

}  // namespace ferry::core
