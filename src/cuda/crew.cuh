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

  __device__ static void fill(byte* bytes, byte value, i64 count) {
    const u32 word = static_cast<u32>(value) * 0x0101'0101U;
    const i64 vectors = misalignment(bytes) == 0 ? count / 16 : 0;
    for (const i64 i : core::Indices<i64>(thread(), vectors, kThreads))
      reinterpret_cast<uint4*>(bytes)[i] = {word, word, word, word};
    for (const i64 i : core::Indices<i64>(vectors * 16 + thread(), count, kThreads)) bytes[i] = value;
  }

  __device__ __forceinline__ core::Planned plan(const core::DispatchCall& call, const core::Frame& frame) {
    return Planner<Crew>(*this, call, geometry_, workspace()).run(frame);
  }

  [[nodiscard]] __device__ core::Staff staff(core::Duty duty) const {
    return {shift(duty).senders.count * blocks(), shift(duty).receivers.count * blocks(),
            shift(duty).relays.count * blocks()};
  }

  template <template <class> class Sender, template <class> class Receiver, class Call>
  __device__ __forceinline__ void work(const Call& call, const core::Frame& frame, core::Duty duty) {
    const Teams& senders = shift(duty).senders;
    const Teams& receivers = shift(duty).receivers;
    const Teams& relays = shift(duty).relays;
    // The shuffle tells the compiler that the whole warp takes one branch.
    const i32 warp = __shfl_sync(kAllLanes, thread() / kWarp, 0);
    const i32 sender_warps = senders.count * senders.warps;
    const i32 first_relay = sender_warps + receivers.count * receivers.warps;
    ptx::fence_shared_proxy();  // the workspace has had other uses
    sync();
    if (warp < sender_warps) {
      join<Sender<Agent<kBulk>>>(call, frame, senders, warp, workspace(), 1);
    } else if (duty != core::Duty::send && warp < first_relay) {
      join<Receiver<Agent<kBulk>>>(call, frame, receivers, warp - sender_warps,
                                   workspace() + senders.count * senders.bytes, 1 + senders.barriers());
    } else if (call.lane.relays() && warp - first_relay < relays.count * relays.warps) {
      join<core::Guide<Agent<kBulk>, Call>, core::Gateway<Agent<kBulk>, Call>>(
          call, frame, relays, warp - first_relay,
          workspace() + senders.count * senders.bytes + receivers.count * receivers.bytes,
          1 + senders.barriers() + receivers.barriers());
    }
    sync();
  }

 private:
  [[nodiscard]] __device__ const Shift& shift(core::Duty duty) const {
    return geometry_.shifts[static_cast<i32>(duty)];
  }
  [[nodiscard]] __device__ byte* workspace() const { return tables() + geometry_.table_bytes; }

  template <class... Roles, class Call>
  __device__ __forceinline__ void join(const Call& call, const core::Frame& frame, const Teams& teams,
                                       i32 warp, byte* memory, i32 first_barrier) {
    constexpr bool kSums = std::is_same_v<Call, core::CombineCall>;
    const i32 index = kSums ? warp / teams.warps : warp;
    const Team team(memory + index * teams.bytes, teams, first_barrier + index);
    if (const i32 helper = warp - index * teams.warps; kSums && helper > 0)
      return team.help(helper * kWarp + lane_id());

    Agent<kBulk> agent(team, call.legs());
    // Neighboring posts lie on different SMs, so that a small batch spreads over all of them.
    const core::Post post{index * blocks() + block(), teams.count * blocks()};
    core::play(agent, frame, Roles(agent, call, frame, post)...);
    agent.mover().retire();
    if (kSums) team.dismiss();
  }

  const Geometry& geometry_;
};

}  // namespace ferry::gpu
