// A warp's lanes, as the code in core sees them.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/vector_copy.cuh"

namespace ferry::gpu {

struct Warp {
  static constexpr i32 kLanes = kWarp;

  __device__ static i32 lane() { return lane_id(); }
  __device__ static void sync() { __syncwarp(); }
  __device__ static u32 vote(bool yes) { return __ballot_sync(kAllLanes, yes); }
  __device__ static u32 alike(i32 key) { return __match_any_sync(kAllLanes, key); }
  __device__ static void prefetch_word(const void* word) { ptx::prefetch(word); }
  __device__ static void fetch_word(const void* word) { ptx::prefetch_to_l1(word); }
};

}  // namespace ferry::gpu
