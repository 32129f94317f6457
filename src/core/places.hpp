// Gives each pick its row in its expert's group, and each row its label.
//
// Each crew takes a stretch of the picks, and none waits for another. It learns of the picks before its own
// from the tallies of an earlier launch, or else counts them by itself. A crew also supplies
// `scan(values, n)`: an exclusive prefix sum in place, between barriers of its own.
#pragma once

#include "core/permute_call.hpp"

namespace ferry::core {

template <class Crew>
class Placer {
 public:
  // Each crew has `stretch` picks. `copy`, if given, gets their places too.
  FERRY_HD Placer(Crew& crew, const PlaceCall& call, i32 stretch, i32* copy = nullptr)
      : crew_(crew),
        call_(call),
        experts_(call.groups.experts),
        starts_(reinterpret_cast<i32*>(crew.tables())),
        rooms_(starts_ + experts_ + 1),
        seen_(rooms_ + experts_),
        copy_(copy),
        first_(std::min(crew.block() * stretch, call.picks.count())),
        end_(std::min(first_ + stretch, call.picks.count())) {}

  FERRY_HD void tally() {
    count_picks(first_, end_);
    crew_.sync();
    for (const i32 expert : by_thread(crew_, experts_))
      call_.tallies[crew_.block() * experts_ + expert] = seen_[expert];
  }

  // Asks for what `place` will read last, so that the loads overlap.
  FERRY_HD void look_ahead() const {
    if (crew_.thread() < experts_) Warp::fetch_word(call_.groups.bounds.address(crew_.thread()));
    if (first_ + crew_.thread() < end_) Warp::fetch_word(call_.picks.ids.address(0, first_ + crew_.thread()));
  }

  // It ends with a barrier.
  FERRY_HD void place() {
    count_picks(0, call_.tallies == nullptr ? first_ : 0);
    if (call_.tallies != nullptr) add_tallies();
    read_groups();
    for (const i32 first : Indices(first_, end_, crew_.threads())) place_picks(first);
    crew_.sync();
  }

  // What no copy waits for.
  FERRY_HD void finish() {
    label_rows();
    if (crew_.block() == crew_.blocks() - 1) close_groups();
  }

 private:
  using Warp = typename Crew::Lanes;

  FERRY_HD void count_picks(i32 first, i32 end) {
    for (const i32 expert : by_thread(crew_, experts_)) seen_[expert] = 0;
    crew_.sync();
    if (call_.picks.ids.wide) return count_ids<i64>(first, end);
    count_ids<i32>(first, end);
  }

  template <class Id>
  FERRY_HD void count_ids(i32 first, i32 end) {
    constexpr i32 kInFlight = 12;
    const auto* const ids = reinterpret_cast<const Id*>(call_.picks.ids.data);
    const i32 stride = crew_.threads();
    for (const i32 base : Indices(first + crew_.thread(), end, kInFlight * stride)) {
      Id loaded[kInFlight];
      FERRY_UNROLL(12)
      for (i32 i = 0; i < kInFlight; ++i) loaded[i] = base + i * stride < end ? ids[base + i * stride] : -1;
      FERRY_UNROLL(12)
      for (const Id id : loaded) {
        if (const i32 expert = call_.picks.expert_of(id); expert >= 0) crew_.count(seen_[expert]);
      }
    }
  }

  FERRY_HD void add_tallies() {
    crew_.await_launch_before();
    for (const u32 i : by_thread(crew_, static_cast<u32>(crew_.block() * experts_)))
      crew_.count(seen_[i % experts_], call_.tallies[i]);
  }

  // Whatever the bounds hold, no group's room reaches outside the arrays.
  FERRY_HD void read_groups() {
    const GroupBounds& groups = call_.groups;
    for (const i32 expert : by_thread(crew_, experts_ + 1)) {
      const i32 rows = expert < experts_ ? call_.extent_of(groups, expert).size : 0;
      starts_[expert] = round_up(rows, groups.alignment);
      if (expert < experts_)
        rooms_[expert] = groups.used ? std::min(rows, PlaceCall::clamped(groups.used.get(expert))) : rows;
    }
    crew_.scan(starts_, experts_ + 1);
    for (const i32 expert : by_thread(crew_, experts_)) {
      // The sum cannot wrap without passing this.
      if (static_cast<u32>(starts_[expert + 1]) > kMaxPermuteRows)
        call_.report(Fault::small_array, expert, Fault::kMost, groups.rows);
      const i32 left = starts_[expert] < 0 ? 0 : std::max(groups.rows - starts_[expert], 0);
      if (rooms_[expert] <= left) continue;
      call_.report(Fault::small_array, expert, i64{starts_[expert]} + rooms_[expert], groups.rows);
      rooms_[expert] = left;
    }
    crew_.sync();
  }

  // A pick a thread. The warps take turns, which keeps the order.
  FERRY_HD void place_picks(i32 first) {
    const i32 index = first + crew_.thread();
    const i32 expert = index < end_ ? call_.picks.expert_at(index) : -1;
    const u32 alike = Warp::alike(expert);
    const i32 before = ones_below(alike, Warp::lane());
    i32 place = before;
    for (const i32 turn : Indices(0, std::min(end_ - first, crew_.threads()), Warp::kLanes)) {
      const bool mine = turn == crew_.thread() - Warp::lane() && expert >= 0;
      if (mine) place += seen_[expert];
      Warp::sync();
      if (mine && before == 0) seen_[expert] = place + count_ones(alike);
      crew_.sync();
    }
    if (index >= end_) return;
    const i32 row = expert >= 0 && place < rooms_[expert] ? starts_[expert] + place : -1;
    if (copy_ != nullptr) copy_[index - first_] = row;
    const u32 picks = call_.picks.picks;
    call_.places.set(index / picks, index % picks, row);
  }

  // The crew's last threads come first, as they are the likeliest to have no row to copy.
  FERRY_HD void label_rows() {
    const i32 first = (crew_.block() + 1) * crew_.threads() - 1 - crew_.thread();
    for (const i32 row : Indices(first, call_.label_count, crew_.blocks() * crew_.threads())) {
      const i32 expert = expert_at(row);
      const bool used = expert < experts_ && (!call_.groups.used || row - starts_[expert] < rooms_[expert]);
      call_.labels.set(row, 0, used ? expert : -1);
    }
  }

  // The last expert that starts at or before `row`. L: the row lies past every group and its padding.
  [[nodiscard]] FERRY_HD i32 expert_at(u32 row) const {
    i32 low = 0;
    for (i32 high = experts_; low < high;) {
      const i32 middle = (low + high + 1) / 2;
      if (static_cast<u32>(starts_[middle]) <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // The last crew has seen every pick.
  FERRY_HD void close_groups() {
    for (const i32 expert : by_thread(crew_, experts_)) {
      const i64 start = starts_[expert];
      const i32 seen = seen_[expert];
      const i32 room = rooms_[expert];
      if (call_.ends) call_.ends.set(expert, 0, static_cast<i32>(start + std::min(seen, room)));
      if (seen <= room) continue;
      if (start + room < call_.groups.rows) {
        call_.report(Fault::small_group, expert, seen, room);
      } else {
        call_.report(Fault::small_array, expert, start + seen, call_.groups.rows);
      }
    }
  }

  Crew& crew_;
  const PlaceCall& call_;
  i32 experts_;
  i32* starts_;  // with the end of the last group's padding
  i32* rooms_;   // the rows in use
  i32* seen_;    // picks so far
  i32* copy_;
  i32 first_;
  i32 end_;
};

template <class Crew>
FERRY_HD void run(Crew& crew, const PlaceCall& call) {
  Placer<Crew> placer(crew, call, ceil_div(call.picks.count(), crew.blocks()));
  placer.look_ahead();
  placer.place();
  placer.finish();
}

template <class Crew>
FERRY_HD void run(Crew& crew, const TallyCall& call) {
  Placer<Crew>(crew, call, ceil_div(call.picks.count(), crew.blocks())).tally();
}

}  // namespace ferry::core
