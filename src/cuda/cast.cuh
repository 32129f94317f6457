// A warp's cast of a piece that lies in shared memory, in place. It gives the bits of cpu/cast.hpp.
//
// Each round costs a scale's division and several branches, so a lane takes as many elements as it can.
#pragma once

#include <cuda_fp8.h>

#include "core/quantize.hpp"
#include "cuda/sum.cuh"
#include "cuda/warp.cuh"

namespace ferry::gpu {

// A lane's share of a piece in one round. It lies within one group.
template <Type type, i32 kSize>
class Run {
 public:
  __device__ __forceinline__ Run(const byte* buffer, i32 first) {
#pragma unroll
    for (i32 i = 0; i < kWords / 4; ++i) {
      const uint4 vector = reinterpret_cast<const uint4*>(buffer + first * size_of(type))[i];
      words_[4 * i] = vector.x;
      words_[4 * i + 1] = vector.y;
      words_[4 * i + 2] = vector.z;
      words_[4 * i + 3] = vector.w;
    }
  }

  // In four chains, which overlap.
  [[nodiscard]] __device__ __forceinline__ float largest() const {
    u32 chains[4] = {};
#pragma unroll
    for (i32 i = 0; i < kWords; ++i) chains[i % 4] = larger(chains[i % 4], words_[i]);
    const float2 both = widen<type>(larger(larger(chains[0], chains[1]), larger(chains[2], chains[3])));
    return fmaxf(both.x, both.y);
  }

  __device__ __forceinline__ void put_e4m3(byte* to, float factor) const {
    const auto pair = [&](i32 i) -> u32 {
      return __nv_cvt_float2_to_fp8x2({at(i) * factor, at(i + 1) * factor}, __NV_SATFINITE, __NV_E4M3);
    };
    const auto word = [&](i32 i) { return pair(i) | pair(i + 2) << 16U; };
#pragma unroll
    for (i32 i = 0; i < kSize; i += 16)
      *reinterpret_cast<uint4*>(to + i) = {word(i), word(i + 4), word(i + 8), word(i + 12)};
  }

  // The product is rounded by itself: fused into the encoder's addition, it would give other bits.
  __device__ __forceinline__ void put_e2m1(byte* to, float factor) const {
    static_assert(kSize == 16);
    u32 codes[2] = {};
#pragma unroll
    for (i32 i = 0; i < kSize; ++i)
      codes[i / 8] |= core::E2m1::encode(__fmul_rn(at(i), factor)) << 4 * (i % 8);
    *reinterpret_cast<uint2*>(to) = {codes[0], codes[1]};
  }

 private:
  static constexpr i32 kInWord = 4 / size_of(type);
  static constexpr i32 kWords = kSize / kInWord;

  [[nodiscard]] __device__ __forceinline__ float at(i32 i) const {
    const float2 both = widen<type>(words_[i / kInWord]);
    return i % kInWord == 0 ? both.x : both.y;
  }

  // For each element of a word: the larger of a magnitude and that of a value. A NaN loses.
  __device__ __forceinline__ static u32 larger(u32 magnitudes, u32 values) {
    if constexpr (type == Type::float32) {
      return __float_as_uint(fmaxf(__uint_as_float(magnitudes), fabsf(__uint_as_float(values))));
    } else {
      using Pair = std::conditional_t<type == Type::bfloat16, __nv_bfloat162, __half2>;
      const Pair most =
          __hmax2(reinterpret_cast<Pair&>(magnitudes), __habs2(reinterpret_cast<Pair&>(values)));
      return reinterpret_cast<const u32&>(most);
    }
  }

  u32 words_[kWords];
};

inline constexpr i32 kLargestGroup = 128;
// The elements of a run. A long one is FP8's smallest group, and a buffer holds a whole number of them. A run
// of over 64 bytes would make the kernel that calls this spill its registers.
inline constexpr i32 kShortRun = 16;
inline constexpr i32 kLongRun = 32;

// Zeroes the elements from `first` up to `end`.
__device__ __forceinline__ void pad(byte* buffer, i32 first, i32 end, Type type) {
  for (const i32 i : core::Indices(first * size_of(type) + lane_id(), end * size_of(type), kWarp))
    buffer[i] = {};
  __syncwarp();
}

// Over the lanes that share a group. Magnitudes that are not NaN are ordered as their bits are.
template <i32 kSize>
__device__ __forceinline__ float largest_of_group(float mine, i32 group) {
  u32 bits = __float_as_uint(mine);
#pragma unroll
  for (i32 step = 1; step < kLargestGroup / kSize; step *= 2)
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, step * kSize < group ? step : 0));
  return __uint_as_float(bits);
}

__device__ __noinline__ inline float largest_in(byte* buffer, i32 elements, Type type) {
  __builtin_assume(__isShared(buffer));
  pad(buffer, elements, round_up(elements, kShortRun), type);
  float largest = 0;
  core::with_float(type, [&]<Type kType>() {
    for (const i32 first : core::Indices(kShortRun * lane_id(), elements, kShortRun * kWarp))
      largest = fmaxf(largest, Run<kType, kShortRun>(buffer, first).largest());
  });
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
}

// The bytes that are written lie before those that are still to be read.
template <Type type, bool kFourBits>
__device__ __forceinline__ void cast_as(core::Cast cast, byte* buffer, i32 end) {
  constexpr i32 kSize = kFourBits || type == Type::float32 ? kShortRun : kLongRun;
  __builtin_assume((cast.how.kind == Quantizer::nvfp4) == kFourBits);
  const i32 group = cast.how.group;
  if (group == 0 && lane_id() == 0) core::GroupScale(cast.largest, cast).write_word(cast.scales, 0);
  for (const i32 base : core::Indices(0, end, kSize * kWarp)) {
    const i32 first = base + kSize * lane_id();
    const Run<type, kSize> run(buffer, min(first, end - kSize));
    const float largest = kFourBits ? run.largest() : largest_of_group<kSize>(run.largest(), group);
    __syncwarp();
    if (first >= end) continue;
    const core::GroupScale scale(fmaxf(cast.largest, largest), cast);
    if constexpr (kFourBits) {
      run.put_e2m1(buffer + first / 2, scale.factor());
    } else {
      run.put_e4m3(buffer + first, scale.factor());
    }
    if (group != 0 && (first & (group - 1)) == 0) scale.write(cast.scales, first >> (__ffs(group) - 1));
  }
}

// Not inlined, so that it lies outside the loop of a dispatch that does not cast.
__device__ __noinline__ inline void cast_piece(core::Cast cast, byte* buffer) {
  __builtin_assume(__isShared(buffer) && __isShared(cast.scales));
  const i32 end = cast.how.group == 0 ? round_up(cast.elements, kLongRun) : cast.groups() * cast.how.group;
  pad(buffer, cast.elements, end, cast.type);
  core::with_float(cast.type, [&]<Type kType>() {
    cast.how.kind == Quantizer::nvfp4 ? cast_as<kType, true>(cast, buffer, end)
                                      : cast_as<kType, false>(cast, buffer, end);
  });
}

}  // namespace ferry::gpu
