// A warp's lanes, as the code in core sees them.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cub/warp/warp_scan.cuh>

#include "cuda/geometry.hpp"
#include "cuda/ptx.cuh"

namespace ferry::gpu {

inline constexpr u32 kAllLanes = 0xffff'ffff;

__device__ inline i32 lane_id() { return static_cast<i32>(threadIdx.x % kWarp); }

struct Warp {
  static constexpr i32 kLanes = kWarp;
  static constexpr bool kSumsAside = false;

  __device__ static i32 lane() { return lane_id(); }
  __device__ static void sync() { __syncwarp(); }
  __device__ static u32 vote(bool yes) { return __ballot_sync(kAllLanes, yes); }
  // As `sync`, and the compiler knows afterwards that the lanes run together. It stops believing so once some
  // of them have polled or made a call, and the code that follows then checks at each vote and sync.
  __device__ static void converge() { ptx::converge(); }
  // Lane 0's value. Where the lanes have the same, this tells the compiler.
  __device__ static i32 common(i32 value) { return __shfl_sync(kAllLanes, value, 0); }
  __device__ static u32 total(u32 value) { return __reduce_add_sync(kAllLanes, value); }
  __device__ static u32 most(u32 value) { return __reduce_max_sync(kAllLanes, value); }
  __device__ static u32 total_below(u32 value) {
    cub::WarpScan<u32>::TempStorage unused;  // a whole warp scans by shuffles
    cub::WarpScan<u32>(unused).ExclusiveSum(value, value);
    return value;
  }
  __device__ static u32 alike(i32 key) { return __match_any_sync(kAllLanes, key); }
  __device__ static void prefetch_word(const void* word) { ptx::prefetch(word); }
  __device__ static void fetch_word(const void* word) { ptx::prefetch_to_l1(word); }

  __device__ static void start_copy(byte* table, const byte* from, i32 bytes) {
    for (const i32 i : core::Indices(16 * lane(), bytes, 16 * kWarp))
      __pipeline_memcpy_async(table + i, from + i, 16);
  }
  __device__ static void await_copies() {
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  // A credit publishes no write. Every byte that was read has by now arrived, so no later write can change
  // it. A release would add a fence of 2 us to each call, and to each cycle of a slot.
  __device__ static void credit(u64& flag, u64 value) { core::store_relaxed(flag, value); }
  __device__ static u32 sign_out(u32& word) { return core::add_relaxed(word, 1U); }
};

__device__ inline i32 warp_id() { return Warp::common(static_cast<i32>(threadIdx.x / kWarp)); }

}  // namespace ferry::gpu
