// A block as a crew of the protocol, and a warp as an agent. See core/frame.hpp.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/mover.cuh"
#include "cuda/plan.cuh"
#include "cuda/warp.cuh"

namespace ferry::gpu {

class Idler {
 public:
  __device__ explicit Idler(byte* /*window*/) {}

  __device__ static void reset() {}
  // Leaves the issue slots, and some of L2's, to the warps that have work.
  __device__ static void pause() { __nanosleep(40); }
  __device__ static void wake(byte* /*window*/) {}
  __device__ static u64 now_ns() { return ::cuda::ptx::get_sreg_globaltimer(); }
};

template <bool kBulk>
class Agent : public Warp {
 public:
  using Idler = gpu::Idler;
  static constexpr i32 kStepsATurn = 1;
  static constexpr bool kKeepsPiece = true;  // in its team's memory

  __device__ Agent(Team team, i32 legs) : desk_(team.desk(), legs, team.streams()), mover_(team) {}

  [[nodiscard]] __device__ const core::Desk& desk() const { return desk_; }
  __device__ Mover<kBulk>& mover() { return mover_; }

 private:
  core::Desk desk_;
  Mover<kBulk> mover_;
};

template <i32 kThreads, bool kBulk>
class Crew {
 public:
  using Lanes = Warp;
  using Idler = gpu::Idler;

  __device__ explicit Crew(const Geometry& geometry) : geometry_(geometry) {}

  __device__ static i32 thread() { return static_cast<i32>(threadIdx.x); }
  __device__ static i32 threads() { return kThreads; }
  __device__ static i32 block() { return static_cast<i32>(blockIdx.x); }
  __device__ static i32 blocks() { return static_cast<i32>(gridDim.x); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static bool any(bool yes) { return __syncthreads_or(yes ? 1 : 0) != 0; }

  __device__ static byte* tables() {
    extern __shared__ __align__(kBufferAlignment) byte shared_memory[];
    return shared_memory;
  }

  __device__ static void scan(i32* values, i32 count) {
    using Scan = cub::BlockScan<i32, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    sync();
    for (i32 base = 0, carried = 0; base < count; base += kThreads) {
      const i32 i = base + thread();
      i32 before = 0;
      i32 total = 0;
      Scan(storage).ExclusiveSum(i < count ? values[i] : 0, before, total);
      if (i < count) values[i] = carried + before;
      carried += total;
      sync();
    }
  }

  __device__ static void count(i32& word, i32 more = 1) { atomicAdd_block(&word, more); }
  __device__ static void await_launch_before() { ptx::wait_for_last_kernel(); }

  // Starts the block's first tokens on their way, for when the headers are in.
  __device__ static void look_ahead(const core::DispatchCall& call) {
    constexpr i32 kTokens = 8;
    const i32 token = (kThreads / kWarp - 2 - warp_id()) * blocks() + block();
    if (!call.steps.open || token < 0 || token >= min(call.header.tokens, kTokens * blocks())) return;
    Mover<kBulk>::prefetch(call.rows.address(token), call.format.source_of(0).size);
    if (call.scales)
      Warp::prefetch_word(
          call.scales.address(token, (call.format.scales_of(0).size - 1) * lane_id() / (kWarp - 1)));
    if (call.weights) Warp::prefetch_word(call.weights.address(token));
  }

  __device__ __forceinline__ core::Planned plan(const core::DispatchCall& call, const core::Frame& frame) {
    return Planner<Crew>(*this, call, geometry_, workspace()).run(frame);
  }

  __device__ __forceinline__ void cast_first_pieces(const core::DispatchCall& call) {
    const Teams& teams = shift(core::Duty::both).senders;
    const i32 warp = warp_id();
    const core::TokenWalk walk({warp * blocks() + block(), 0}, call.header.tokens, call.format.pieces());
    if (warp >= teams.count || walk.done()) return;
    Mover<kBulk> mover(Team(workspace() + warp * teams.bytes, teams, 0));
    core::fetch_piece(mover, call, walk.item());
    mover.await();
    core::quantize_piece(mover, call, walk.item());
    mover.retire();
  }

  [[nodiscard]] __device__ core::Staff staff(core::Duty duty) const {
    return {shift(duty).senders.count * blocks(), shift(duty).receivers.count * blocks(),
            shift(duty).relays.count * blocks()};
  }

  template <template <class> class Sender, template <class> class Receiver, class Call>
  __device__ __forceinline__ void work(const Call& call, const core::Frame& frame, core::Duty duty) {
    constexpr bool kSums = std::is_same_v<Call, core::CombineCall>;
    const Shift& all = shift(duty);
    const i32 warp = warp_id();
    const bool sends = warp < all.receivers.first_warp;
    const bool relays = call.lane.relays() && warp >= all.relays.first_warp;
    const Teams& others = relays ? all.relays : all.receivers;
    const Teams& teams = sends ? all.senders : others;
    const u32 place = warp - teams.first_warp;
    const auto index = static_cast<i32>(kSums ? place / teams.warps : place);
    const auto helper = static_cast<i32>(kSums ? place - index * teams.warps : 0);
    const Team team(workspace() + teams.first_byte + index * teams.bytes, teams, teams.first_barrier + index);

    if (index < teams.count && helper > 0) {
      team.help(helper * kWarp + lane_id());
    } else if (index < teams.count) {
      Agent<kBulk> agent(team, call.legs());
      // Neighboring posts lie on different SMs, so that a small batch spreads over all of them. The two sides
      // of the call start from opposite ends.
      const bool token_side = sends != kSums;
      const core::Post post{index * blocks() + (token_side ? block() : blocks() - 1 - block()),
                            teams.count * blocks()};
      if (duty != core::Duty::receive && sends) {
        core::play(agent, frame, Sender<Agent<kBulk>>(agent, call, frame, post));
      } else if (relays) {
        core::play(agent, frame, core::Guide(agent, call, frame, post),
                   core::Gateway(agent, call, frame, post));
      } else if (duty != core::Duty::send) {
        core::play(agent, frame, Receiver<Agent<kBulk>>(agent, call, frame, post));
      }
      agent.mover().retire();
      if (kSums) team.dismiss();
    }
    ptx::fence_shared_proxy();  // the workspace will have other uses
    sync();
  }

 private:
  [[nodiscard]] __device__ const Shift& shift(core::Duty duty) const {
    return geometry_.shifts[static_cast<i32>(duty)];
  }
  [[nodiscard]] __device__ byte* workspace() const { return tables() + geometry_.table_bytes; }

  const Geometry& geometry_;
};

}  // namespace ferry::gpu
