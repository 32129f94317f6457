// A warp's copies between global and shared memory, where bulk copies do not exist or cannot take the row.
//
// Global memory is accessed 16 bytes at a time at any alignment; shared memory takes up the difference.
#pragma once

#include "core/portable.hpp"

namespace ferry::gpu {

inline constexpr i32 kWarp = 32;
inline constexpr u32 kAllLanes = 0xffff'ffff;

__device__ inline i32 lane_id() { return static_cast<i32>(threadIdx.x % kWarp); }

__device__ inline u32 misalignment(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % 16;
}

// Moves 16 bytes between a register and shared memory that is aligned only for `Word`.
template <class Word, bool kToShared>
__device__ __forceinline__ void move_words(uint4& vector, byte* shared) {
  Word words[sizeof(uint4) / sizeof(Word)];
  if (kToShared) memcpy(words, &vector, sizeof vector);
#pragma unroll
  for (u32 i = 0; i < sizeof(uint4) / sizeof(Word); ++i) {
    Word& place = reinterpret_cast<Word*>(shared)[i];
    (kToShared ? place : words[i]) = kToShared ? words[i] : place;
  }
  if (!kToShared) memcpy(&vector, words, sizeof vector);
}

template <class Word, bool kToShared>
__device__ __forceinline__ void move_vectors(uint4* global, byte* shared, i32 count) {
  constexpr i32 kInFlight = kToShared ? 4 : 1;
  for (i32 first = lane_id(); first < count; first += kInFlight * kWarp) {
    uint4 vectors[kInFlight];
#pragma unroll
    for (i32 j = 0; j < kInFlight; ++j) {
      if (kToShared && first + j * kWarp < count) vectors[j] = global[first + j * kWarp];
    }
#pragma unroll
    for (i32 j = 0; j < kInFlight; ++j) {
      const i32 i = first + j * kWarp;
      if (i >= count) break;
      move_words<Word, kToShared>(vectors[j], shared + i * sizeof(uint4));
      if (!kToShared) global[i] = vectors[j];
    }
  }
}

// Not inlined: a kernel has a dozen calls of it.
template <bool kToShared>
__device__ __noinline__ void vector_copy(byte* global, byte* shared, i32 bytes) {
  __builtin_assume(__isGlobal(global));
  __builtin_assume(__isShared(shared));
  const i32 head = min(bytes, static_cast<i32>((16 - misalignment(global)) % 16));
  const i32 count = (bytes - head) / 16;
  // Half of the warp takes the bytes before the first vector, and half those after the last.
  const i32 edge = lane_id() < 16 ? lane_id() : head + count * 16 + lane_id() - 16;
  if (edge < (lane_id() < 16 ? head : bytes))
    (kToShared ? shared : global)[edge] = (kToShared ? global : shared)[edge];

  auto* const vectors = reinterpret_cast<uint4*>(global + head);
  const u32 skew = misalignment(shared + head);
  if (skew == 0) return move_vectors<uint4, kToShared>(vectors, shared + head, count);
  if (skew % 4 == 0) return move_vectors<u32, kToShared>(vectors, shared + head, count);
  if (skew % 2 == 0) return move_vectors<u16, kToShared>(vectors, shared + head, count);
  move_vectors<u8, kToShared>(vectors, shared + head, count);
}

__device__ inline void vector_load(byte* shared, const byte* global, i32 bytes) {
  vector_copy<true>(const_cast<byte*>(global), shared, bytes);
}

__device__ inline void vector_store(byte* global, byte* shared, i32 bytes) {
  vector_copy<false>(global, shared, bytes);
}

}  // namespace ferry::gpu
