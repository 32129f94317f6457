// A warp's copies between global and shared memory, where bulk copies do not exist or cannot take the row.
#pragma once

#include "cuda/warp.cuh"

namespace ferry::gpu {

__device__ inline u32 misalignment(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % 16;
}

// 16 bytes from any address. It reads the whole words that hold them.
__device__ __forceinline__ uint4 load_skewed(const byte* from) {
  const u32 skew = misalignment(from) % 4;
  const auto* const words = reinterpret_cast<const u32*>(from - skew);
  const u32 w[] = {words[0], words[1], words[2], words[3], skew == 0 ? 0 : words[4]};
  const auto shifted = [&](i32 i) { return __funnelshift_r(w[i], w[i + 1], 8 * skew); };
  return {shifted(0), shifted(1), shifted(2), shifted(3)};
}

// Writes 16 bytes at a time. `move(to, from)` takes each vector where both sides are aligned.
template <class Move>
__device__ __forceinline__ void copy_vectors(byte* to, const byte* from, i32 bytes, Move move) {
  const bool alike = misalignment(to) == misalignment(from);
  // Single bytes at both ends, enough that `load_skewed` stays inside the row.
  const i32 margin = alike ? 0 : 3;
  const i32 head = min(bytes, margin + static_cast<i32>((16 - misalignment(to + margin)) % 16));
  const i32 end = head + max(0, bytes - head - margin) / 16 * 16;
  if (lane_id() < head) to[lane_id()] = from[lane_id()];
  if (end + lane_id() < bytes) to[end + lane_id()] = from[end + lane_id()];

  const core::Indices offsets(head + 16 * lane_id(), end, 16 * kWarp);
  if (alike) {
    for (const i32 i : offsets)
      move(reinterpret_cast<uint4*>(to + i), reinterpret_cast<const uint4*>(from + i));
  } else {
    for (const i32 i : offsets) *reinterpret_cast<uint4*>(to + i) = load_skewed(from + i);
  }
}

// The bytes are there after `Warp::await_copies`.
__device__ __forceinline__ void vector_load(byte* shared, const byte* global, i32 bytes) {
  __builtin_assume(__isGlobal(global));
  copy_vectors(shared, global, bytes,
               [](uint4* to, const uint4* from) { __pipeline_memcpy_async(to, from, 16); });
}

__device__ __forceinline__ void vector_store(byte* global, const byte* source, i32 bytes) {
  __builtin_assume(__isGlobal(global));
  copy_vectors(global, source, bytes, [](uint4* to, const uint4* from) { *to = *from; });
}

}  // namespace ferry::gpu
