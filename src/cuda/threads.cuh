// The threads of a block, or its last few warps, with barriers of their own. See core/frame.hpp.
#pragma once

#include "cuda/geometry.hpp"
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

template <i32 kThreads, i32 kFirst = 0>
class Threads {
 public:
  using Lanes = Warp;
  using Idler = gpu::Idler;

  __device__ static i32 thread() { return static_cast<i32>(threadIdx.x) - kFirst; }
  __device__ static i32 threads() { return kThreads; }
  __device__ static i32 block() { return static_cast<i32>(blockIdx.x); }
  __device__ static i32 blocks() { return static_cast<i32>(gridDim.x); }
  __device__ static void sync() { kFirst == 0 ? __syncthreads() : ptx::sync_team(kClerksBarrier, kThreads); }
  __device__ static bool any(bool yes) {
    return ptx::any_in_team(kFirst == 0 ? 0 : kClerksBarrier, kThreads, yes);
  }

  // CUB's scan of a block takes all of its threads.
  __device__ static void scan(i32* values, i32 count) {
    constexpr i32 kWarps = kThreads / kWarp;
    __shared__ u32 totals[kWarps];
    const i32 warp = thread() / kWarp;
    sync();
    u32 carried = 0;
    for (const i32 base : core::Indices(0, count, kThreads)) {
      const i32 i = base + thread();
      const u32 value = i < count ? values[i] : 0;
      u32 before = Warp::total_below(value);
      if (lane_id() == kWarp - 1) totals[warp] = before + value;
      sync();
      const u32 total = lane_id() < kWarps ? totals[lane_id()] : 0;
      before += carried + Warp::total(lane_id() < warp ? total : 0);
      carried += Warp::total(total);
      if (i < count) values[i] = static_cast<i32>(before);
      sync();
    }
  }

  __device__ static void count(i32& word, i32 more = 1) { atomicAdd_block(&word, more); }
};

}  // namespace ferry::gpu
