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

  __device__ static byte* tables() {
    extern __shared__ __align__(kBufferAlignment) byte shared_memory[];
    return shared_memory;
  }

  __device__ static void await_launch_before() { ptx::wait_for_last_kernel(); }
  __device__ static void release_next_launch() { ptx::release_next_kernel(); }

  __device__ static void count(i32& word, i32 more = 1) { atomicAdd_block(&word, more); }
};

}  // namespace ferry::gpu
