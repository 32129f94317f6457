// Numbers a rank's picks by prefix sums: within each warp's stretch, over the warps, and over the blocks.
#pragma once

#include "core/dispatch.hpp"
#include "cuda/geometry.hpp"
#include "cuda/warp.cuh"

namespace ferry::gpu {

template <class Crew>
class Planner {
 public:
  __device__ Planner(Crew& crew, const core::DispatchCall& call, const Geometry& geometry, byte* memory)
      : crew_(crew),
        call_(call),
        picks_(geometry.picks),
        blocks_(geometry.plan_blocks),
        warps_(geometry.plan_warps),
        keys_(call.keys()),
        counters_(reinterpret_cast<i32*>(memory)) {
    const i32 picks = call.header.tokens * call.reader.picks;
    first_ = warp_ < warps_ ? min(picks, (crew.block() * warps_ + warp_) * geometry.plan_stretch) : picks;
    end_ = first_ + min(picks - first_, geometry.plan_stretch);
  }

  __device__ __forceinline__ core::Planned run(const core::Frame& frame) {
    constexpr core::Planned kFailed{false, core::kNoBadPick};
    if (crew_.block() >= blocks_) return {true, core::kNoBadPick};
    if (warp_ < warps_) number_stretch();
    crew_.sync();
    i32 bad_pick =
        __reduce_min_sync(kAllLanes, lane_id() < warps_ ? bad_pick_of(lane_id()) : core::kNoBadPick);
    scan_warps(frame);
    if (blocks_ == 1) {
      add_bases();
      return {true, bad_pick};
    }
    if (!scan_blocks(frame, bad_pick)) return kFailed;
    add_bases();
    if (!meet(frame, 2, crew_.block() == 0)) return kFailed;
    return {true, crew_.block() == 0 ? bad_pick : core::kNoBadPick};
  }

 private:
  [[nodiscard]] __device__ core::Counts my_counts() const {
    return {counters_ + warp_ * keys_, call_.lane.ranks};
  }
  [[nodiscard]] __device__ i32& bad_pick_of(i32 warp) const { return counters_[warps_ * keys_ + warp]; }
  // A block's count of each key, and then its first bad pick.
  [[nodiscard]] __device__ i32* totals_of(i32 block) const {
    return call_.lane.state->scratch + block * (keys_ + 1);
  }

  // For a lane with a pick: the lanes with the same seat. `__match_any_sync` would take a turn for each of up
  // to 32 values.
  [[nodiscard]] __device__ __forceinline__ u32 same_seat(i32 seat) const {
    u32 same = __ballot_sync(kAllLanes, seat >= 0);
#pragma unroll 1
    for (i32 bit = 1; bit < call_.reader.experts; bit *= 2) {
      const u32 set = __ballot_sync(kAllLanes, (seat & bit) != 0);
      same &= (seat & bit) != 0 ? set : ~set;
    }
    return same;
  }

  // The warp takes its picks in rounds of 32.
  __device__ __forceinline__ void number_stretch() {
    const core::PickReader& reader = call_.reader;
    i32 bad_pick = core::kNoBadPick;
    // The rounds follow each other, but their trips to memory need not.
    for (const i32 index : core::Indices(first_ + lane_id() * 4, end_, kWarp * 4)) {
      const auto [token, k] = picks_.divide(index);
      Warp::fetch_word(reader.ids.address(token, k));
    }
    for (const i32 key : core::Indices(lane_id(), keys_, kWarp)) my_counts().words[key] = 0;
    __syncwarp();
    for (const i32 base : core::Indices(first_, end_, kWarp)) {
      const i32 index = base + lane_id();
      const auto token = static_cast<i32>(picks_.divide(index).quotient);
      const i32 k = index - token * reader.picks;
      const i64 id = index < end_ ? reader.id(token, k) : -1;
      if (reader.is_bad(id)) bad_pick = min(bad_pick, index);
      if (base >= first_ + 2 * kWarp) call_.plan[index - 2 * kWarp] = last_but_one_;
      last_but_one_ = last_;
      last_ = numbered(reader.locate(id), token, k);
      if (call_.lane.relays()) number_crossing(index, core::gateway_of(call_, last_, token, k));
    }
    bad_pick = __reduce_min_sync(kAllLanes, bad_pick);
    if (lane_id() == 0) bad_pick_of(warp_) = bad_pick;
  }

  // `Counts::number`, for a pick in each lane.
  __device__ __forceinline__ core::Pick numbered(core::Pick pick, i32 token, i32 k) const {
    const core::PickReader& reader = call_.reader;
    const core::Counts counts = my_counts();
    const auto before = [](u32 lanes) { return core::ones_below(lanes, lane_id()); };
    const u32 same_expert = same_seat(pick.seat);
    const u32 same_rank = __match_any_sync(kAllLanes, pick.valid() ? i32{pick.rank} : -1);
    // The token's later picks lie in the next lanes, and perhaps past the last.
    const i32 next_alike = __ffs(same_rank >> lane_id() >> 1U);
    const bool again = next_alike != 0 && k + next_alike < reader.picks;
    pick.last = pick.valid() && !again && !reader.reaches(pick.rank, token, k + kWarp - lane_id());
    const u32 tokens = __ballot_sync(kAllLanes, pick.last != 0) & same_rank;
    if (pick.valid()) {
      pick.in_expert = counts.picks_of(pick.seat) + before(same_expert);
      pick.in_rank = counts.picks_to(pick.rank) + before(same_rank);
      pick.token_in_rank = counts.tokens_to(pick.rank) + before(tokens);
    }
    __syncwarp();
    // The first of each kind counts them all.
    if (pick.valid() && before(same_expert) == 0)
      counts.picks_of(pick.seat) = pick.in_expert + __popc(same_expert);
    if (pick.valid() && before(same_rank) == 0) {
      counts.picks_to(pick.rank) = pick.in_rank + __popc(same_rank);
      counts.tokens_to(pick.rank) = pick.token_in_rank + __popc(tokens);
    }
    __syncwarp();
    return pick;
  }

  __device__ __forceinline__ void number_crossing(i32 index, i32 gateway) {
    const u32 alike = __match_any_sync(kAllLanes, gateway);
    const i32 before = core::ones_below(alike, lane_id());
    const bool crosses = gateway != core::kNoRank;
    if (index < end_) call_.crossings[index] = crosses ? tokens_via(gateway) + before : -1;
    __syncwarp();
    if (crosses && before == 0) tokens_via(gateway) += __popc(alike);
    __syncwarp();
  }

  [[nodiscard]] __device__ i32& tokens_via(i32 gateway) const {
    return my_counts().tokens_via(gateway, call_.reader.experts);
  }

  // Turns each warp's counts into those of the warps before it, and records the block's.
  __device__ __forceinline__ void scan_warps(const core::Frame& frame) {
    constexpr i32 kAtOnce = 4;
    for (const i32 key : core::by_thread(crew_, keys_)) {
      i32 total = 0;
      for (const i32 first : core::Indices(0, warps_, kAtOnce)) {
        i32* const column = counters_ + first * keys_ + key;
        i32 counts[kAtOnce];
#pragma unroll
        for (i32 i = 0; i < kAtOnce; ++i) counts[i] = first + i < warps_ ? column[i * keys_] : 0;
#pragma unroll
        for (i32 i = 0; i < kAtOnce; ++i) {
          if (first + i < warps_) column[i * keys_] = total;
          total += counts[i];
        }
      }
      if (blocks_ == 1) {
        core::record_count(call_, frame, key, total);
      } else {
        totals_of(crew_.block())[key] = total;
      }
    }
  }

  // Arrives at barrier `number` of the planning blocks.
  __device__ __forceinline__ bool meet(const core::Frame& frame, i32 number, bool waits) {
    u32& counted = call_.lane.state->counted;
    crew_.sync();
    if (crew_.thread() == 0) core::add_acq_rel(counted, 1U);
    return !waits || core::await_blocks(crew_, frame, counted, number * blocks_, FERRY_WAIT_FOR(own_plan));
  }

  // Adds the counts of the blocks before this one. Block 0 has none to add, and takes the grand totals.
  __device__ __forceinline__ bool scan_blocks(const core::Frame& frame, i32& bad_pick) {
    if (crew_.thread() == 0) totals_of(crew_.block())[keys_] = bad_pick;
    if (!meet(frame, 1, true)) return false;

    const bool leader = crew_.block() == 0;
    for (const i32 key : core::by_thread(crew_, keys_)) {
      i32 total = 0;
#pragma unroll 4
      for (i32 block = 0; block < (leader ? blocks_ : crew_.block()); ++block) total += totals_of(block)[key];
      if (leader) core::record_count(call_, frame, key, total);
      for (const i32 warp : core::below(leader ? 0 : warps_)) counters_[warp * keys_ + key] += total;
    }
    for (const i32 block : core::Indices(lane_id(), blocks_, kWarp))
      bad_pick = min(bad_pick, totals_of(block)[keys_]);
    bad_pick = __reduce_min_sync(kAllLanes, bad_pick);
    return true;
  }

  __device__ __forceinline__ void add_bases() {
    crew_.sync();
    const core::Counts counts = my_counts();
    for (const i32 index : core::Indices(first_ + lane_id(), end_, kWarp)) {
      const i32 left = end_ - (index - lane_id());
      core::Pick pick = left > kWarp ? last_but_one_ : last_;
      if (left > 2 * kWarp) pick = call_.plan[index];
      if (pick.valid()) {
        pick.in_expert += counts.picks_of(pick.seat);
        pick.in_rank += counts.picks_to(pick.rank);
        pick.token_in_rank += counts.tokens_to(pick.rank);
      }
      call_.plan[index] = pick;
      if (call_.lane.relays() && call_.crossings[index] >= 0)
        call_.crossings[index] += tokens_via(call_.lane.map.ranks[pick.rank].gateway);
    }
  }

  Crew& crew_;
  const core::DispatchCall& call_;
  const core::Divisor& picks_;  // of a token
  i32 warp_ = warp_id();
  i32 blocks_;
  i32 warps_;
  i32 keys_;
  i32* counters_;  // `Counts` for each warp
  i32 first_ = 0;  // this warp's stretch of picks
  i32 end_ = 0;
  core::Pick last_but_one_;  // the last two rounds of them stay in registers
  core::Pick last_;
};

}  // namespace ferry::gpu
