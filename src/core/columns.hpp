// The scales of slabs, by column. Written token by token, each is alone in its 32-byte sector, and all those
// stores take a GPU a quarter as long as the rows do. But rows that went ahead stay in their rings. So
// receivers only list which message each row came in, and clerks write the scales of neighboring rows
// together.
#pragma once

#include "core/dispatch_outputs.hpp"
#include "core/ring.hpp"

namespace ferry::core {

// An entry of the list. Like a flag it names its call, but it vouches for no write.
struct Listing {
  static constexpr u32 kField = 1U << 12U;
  static_assert(kMaxRanks <= kField && LaneState::kListedRows <= kField);

  u64 word;

  FERRY_HD static Listing of(const Frame& frame, i32 source, i32 message) {
    return {flag_value(frame.sequence, source * kField + message)};
  }
  [[nodiscard]] FERRY_HD i32 source() const { return static_cast<i32>(word / kField % kField); }
  [[nodiscard]] FERRY_HD i32 message() const { return static_cast<i32>(word % kField); }
  [[nodiscard]] FERRY_HD bool is_of(const Frame& frame) const {
    return word == of(frame, source(), message()).word;
  }
};

// All of this rank's rows, or 0 if its receivers are to write the scales.
FERRY_HD i32 rows_to_list(const DispatchCall& call, const Frame& frame) {
  const i32 rows = rows_used(call, frame);
  bool lists = call.may_list_rows && rows <= LaneState::kListedRows;
  for (const i32 rank : below(frame.lane.ranks)) lists &= frame.peers[rank].way_in == Way::ahead;
  return lists ? rows : 0;
}

// The list has the experts' rows one after another, without the gaps between slabs.
FERRY_HD i32 gaps_before(const DispatchCall& call, const Frame& frame, i32 seat) {
  return first_row(call, frame, frame.lane.rank, seat) - frame.starts[seat];
}

FERRY_HD void list_row(const DispatchCall& call, const Frame& frame, i32 seat, i32 row, Listing listing) {
  store_relaxed<Scope::rank>(frame.lane.state->listed[row - gaps_before(call, frame, seat)], listing.word);
}

// A binary search. With nvcc, that of libstdc++ compiles and is wrong: its `std::advance` does nothing.
FERRY_HD i32 row_listed_at(const DispatchCall& call, const Frame& frame, i32 place) {
  i32 seat = call.first_seat();
  for (i32 left = call.local_experts; left > 1; left -= left / 2)
    seat += frame.starts[seat + left / 2] <= place ? left / 2 : 0;
  return place + gaps_before(call, frame, seat);
}

// Copies every `kStep`-th scale of a row. Its loads are in flight together.
template <i32 kStep>
FERRY_HD void spread_scales(const u32* from, Output to, i32 first, i32 end) {
  constexpr i32 kAtOnce = 16;
  for (const i32 column : Indices(first, end, kAtOnce * kStep)) {
    const i32 left = end - column;
    u32 words[kAtOnce];
    FERRY_UNROLL_FULLY
    for (i32 i = 0; i < kAtOnce; ++i) words[i] = i * kStep < left ? from[column + i * kStep] : 0;
    const Output rest{to.address(0, column), 0, kStep * to.column_stride};
    FERRY_UNROLL_FULLY
    for (i32 i = 0; i < kAtOnce; ++i) {
      if (i * kStep < left) rest.at<u32>(0, i) = words[i];
    }
  }
}

// A warp of clerks takes a run of the list at a time. Its scales of one column share about two sectors.
template <class Lanes>
class Transpose {
 public:
  FERRY_HD Transpose(const DispatchCall& call, const Frame& frame, Post post)
      : call_(call),
        frame_(frame),
        rows_(Lanes::common(frame.listed_rows())),
        first_(post.index * kRun),
        stride_(post.count * kRun) {}

  [[nodiscard]] FERRY_HD bool done() const { return first_ >= rows_; }

  // A message that has not come. If all have, one of this rank's crews has not run.
  [[nodiscard]] FERRY_HD Stall stall() const {
    for (const i32 source : below(frame_.lane.ranks)) {
      for (const i32 message : below(frame_.peers[source].queue.tokens)) {
        const Leg leg = leg_of(source, message);
        if (!Message::is_open(frame_, leg)) return Message::stall(FERRY_WAIT_FOR(rows), frame_, leg);
      }
    }
    return {FERRY_WAIT_FOR(own_plan), frame_.lane.rank, 1, 0};
  }

  // Each lane reads its row's entry, and acquires that message.
  FERRY_HD bool step() {
    const i32 wanted = first_ + Lanes::lane() % kRun;
    const i32 place = std::min(wanted, rows_ - 1);
    const Listing listing{load_relaxed<Scope::rank>(frame_.lane.state->listed[place])};
    const Output to = scales_of_row(call_, frame_, row_listed_at(call_, frame_, place));
    if (Lanes::vote(!listing.is_of(frame_)) != 0) return false;
    const Leg leg = leg_of(listing.source(), listing.message());
    if (Lanes::vote(!Message::is_open(frame_, leg)) != 0) return false;

    const Shape& shape = call_.header.shape;
    spread_scales<Lanes::kLanes / kRun>(Note<const byte>{leg.note, shape.picks}.scales<u32>(), to,
                                        Lanes::lane() / kRun, wanted < rows_ ? shape.scales : 0);
    Lanes::converge();
    first_ += stride_;
    return true;
  }

 private:
  using Message = Legs<Lanes, Awaited::rows>;
  static constexpr i32 kRun = std::min(+Lanes::kLanes, 8);

  [[nodiscard]] FERRY_HD Leg leg_of(i32 source, i32 message) const {
    return incoming(frame_, call_.format, frame_.track(source, Way::ahead), message, 0);
  }

  const DispatchCall& call_;
  const Frame& frame_;
  i32 rows_, first_, stride_;
};

// As much of an agent as `play` needs.
template <class Clerks>
struct Clerk : Clerks::Lanes {
  using Idler = typename Clerks::Idler;
  static constexpr i32 kStepsATurn = 1;
};

template <class Clerks>
FERRY_HD void write_columns(const Clerks& clerks, const DispatchCall& call, const Frame& frame) {
  // The last warps have had the fewest messages.
  const Share warp = among_warps(clerks);
  const Post post{warp.index * clerks.blocks() + clerks.block(), warp.count * clerks.blocks()};
  Clerk<Clerks> clerk;
  play(clerk, frame, Transpose<typename Clerks::Lanes>(call, frame, post));
}

}  // namespace ferry::core
