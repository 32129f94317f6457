// Numbers a rank's picks by prefix sums: within each warp's stretch, over the warps, and over the blocks.
#pragma once

#include "core/dispatch.hpp"
#include "cuda/geometry.hpp"
#include "cuda/vector_copy.cuh"

namespace ferry::gpu {

template <class Crew>
class Planner {
 public:
  __device__ Planner(Crew& crew, const core::DispatchCall& call, const Geometry& geometry, byte* memory)
      : crew_(crew),
        call_(call),
        blocks_(geometry.plan_blocks),
        warps_(geometry.plan_warps),
        keys_(call.keys()),
        counters_(reinterpret_cast<i32*>(memory)) {
    const i32 picks = call.header.tokens * call.reader.picks;
    const i32 stretch = round_up(ceil_div(picks, blocks_ * warps_), kWarp);
    first_ = warp() < warps_ ? min(picks, (crew.block() * warps_ + warp()) * stretch) : picks;
    end_ = min(picks, first_ + stretch);
  }

  __device__ __forceinline__ core::Planned run(const core::Frame& frame) {
    if (crew_.block() >= blocks_) return {true, blocks_, core::kNoBadPick};
    for (const i32 i : core::by_thread(crew_, warps_ * keys_)) counters_[i] = 0;
    if (crew_.thread() == 0) bad_pick() = core::kNoBadPick;
    crew_.sync();
    number_stretch();
    crew_.sync();
    scan_warps(blocks_ == 1 ? call_.ledger.sent().words : totals_of(crew_.block()));
    if (blocks_ > 1 && !scan_blocks(frame)) return {false, blocks_, core::kNoBadPick};
    crew_.sync();
    add_bases();
    return {true, blocks_, bad_pick()};
  }

 private:
  [[nodiscard]] __device__ i32 warp() const { return crew_.thread() / kWarp; }
  [[nodiscard]] __device__ core::Counts my_counts() const {
    return {counters_ + warp() * keys_, call_.lane.ranks};
  }
  [[nodiscard]] __device__ i32& bad_pick() const { return counters_[warps_ * keys_]; }
  // A block's count of each key, and then its first bad pick.
  [[nodiscard]] __device__ i32* totals_of(i32 block) const {
    return call_.lane.state->scratch + block * (keys_ + 1);
  }

  // `Counts::number`, for 32 picks at a time.
  __device__ __forceinline__ void number_stretch() {
    const core::PickReader& reader = call_.reader;
    const core::Counts counts = my_counts();
    const u32 below = (1U << lane_id()) - 1;
    for (i32 base = first_; base < end_; base += kWarp) {
      const i32 index = base + lane_id();
      core::Pick pick;
      if (index < end_) {
        const i32 token = index / reader.picks;
        pick = reader.read(token, index - token * reader.picks);
        if (reader.is_bad(reader.id(token, index - token * reader.picks))) atomicMin(&bad_pick(), index);
      }
      const u32 same_expert = __match_any_sync(kAllLanes, i32{pick.seat});
      const u32 same_rank = __match_any_sync(kAllLanes, pick.valid() ? i32{pick.rank} : -1);
      const u32 tokens = __ballot_sync(kAllLanes, pick.last != 0) & same_rank;
      if (pick.valid()) {
        pick.in_expert = counts.picks_of(pick.seat) + __popc(same_expert & below);
        pick.in_rank = counts.picks_to(pick.rank) + __popc(same_rank & below);
        pick.token_in_rank = counts.tokens_to(pick.rank) + __popc(tokens & below);
      }
      __syncwarp();
      if (pick.valid() && (same_expert & below) == 0) counts.picks_of(pick.seat) += __popc(same_expert);
      if (pick.valid() && (same_rank & below) == 0) {
        counts.picks_to(pick.rank) += __popc(same_rank);
        counts.tokens_to(pick.rank) += __popc(tokens);
      }
      __syncwarp();
      if (index < end_) call_.plan[index] = pick;
      if (call_.lane.relays()) number_crossing(index, pick);
    }
  }

  __device__ __forceinline__ void number_crossing(i32 index, const core::Pick& pick) {
    const i32 token = index / call_.reader.picks;
    const i32 gateway = core::gateway_of(call_, pick, token, index - token * call_.reader.picks);
    const u32 alike = __match_any_sync(kAllLanes, gateway);
    const i32 before = __popc(alike & ((1U << lane_id()) - 1));
    const bool crosses = gateway != core::kNoRank;
    if (index < end_) call_.crossings[index] = crosses ? tokens_via(gateway) + before : -1;
    __syncwarp();
    if (crosses && before == 0) tokens_via(gateway) += __popc(alike);
    __syncwarp();
  }

  [[nodiscard]] __device__ i32& tokens_via(i32 gateway) const {
    return my_counts().tokens_via(gateway, call_.reader.experts);
  }

  // Turns each warp's counts into those of the warps before it.
  __device__ __forceinline__ void scan_warps(i32* totals) {
    for (const i32 key : core::by_thread(crew_, keys_)) {
      i32 total = 0;
      for (i32 warp = 0; warp < warps_; ++warp)
        total += cuda::std::exchange(counters_[warp * keys_ + key], total);
      totals[key] = total;
    }
  }

  // Adds the counts of the blocks before this one. Block 0 has none to add, and takes the grand totals.
  __device__ __forceinline__ bool scan_blocks(const core::Frame& frame) {
    u32& counted = call_.lane.state->counted;
    if (crew_.thread() == 0) totals_of(crew_.block())[keys_] = bad_pick();
    crew_.sync();
    if (crew_.thread() == 0) core::add_acq_rel(counted, 1U);
    if (!core::await_blocks(crew_, frame, counted, blocks_, FERRY_WAIT_FOR(own_plan))) return false;

    const bool leader = crew_.block() == 0;
    for (const i32 key : core::by_thread(crew_, keys_)) {
      i32 total = 0;
      for (i32 block = 0; block < (leader ? blocks_ : crew_.block()); ++block) total += totals_of(block)[key];
      if (leader) call_.ledger.sent().words[key] = total;
      for (i32 warp = 0; !leader && warp < warps_; ++warp) counters_[warp * keys_ + key] += total;
    }
    if (leader && crew_.thread() < blocks_) atomicMin(&bad_pick(), totals_of(crew_.thread())[keys_]);
    return true;
  }

  __device__ __forceinline__ void add_bases() {
    const core::Counts counts = my_counts();
    for (i32 index = first_ + lane_id(); index < end_; index += kWarp) {
      core::Pick pick = call_.plan[index];
      if (!pick.valid()) continue;
      pick.in_expert += counts.picks_of(pick.seat);
      pick.in_rank += counts.picks_to(pick.rank);
      pick.token_in_rank += counts.tokens_to(pick.rank);
      call_.plan[index] = pick;
      if (call_.lane.relays() && call_.crossings[index] >= 0)
        call_.crossings[index] += tokens_via(call_.lane.map.ranks[pick.rank].gateway);
    }
  }

  Crew& crew_;
  const core::DispatchCall& call_;
  i32 blocks_;
  i32 warps_;
  i32 keys_;
  i32* counters_;  // `Counts` for each warp
  i32 first_ = 0;  // this warp's stretch of picks
  i32 end_ = 0;
};

}  // namespace ferry::gpu
