// A warp's cast of a piece that lies in shared memory, in place. It gives the bits of cpu/cast.hpp.
#pragma once

#include <cuda_fp8.h>

#include "core/quantize.hpp"
#include "cuda/sum.cuh"
#include "cuda/vector_copy.cuh"

namespace ferry::gpu {

// A lane's share of a piece at any one time. No group of elements is smaller.
struct Sixteen {
  static constexpr i32 kSize = 16;

  // Zeros past the end.
  template <Type type>
  __device__ __forceinline__ static Sixteen load(const byte* buffer, i32 first, i32 end) {
    constexpr i32 kInWord = 4 / size_of(type);
    Sixteen some{};
    if (first >= end) return some;
#pragma unroll
    for (i32 vector = 0; vector < 4 / kInWord; ++vector) {
      const uint4 loaded = reinterpret_cast<const uint4*>(buffer + first * size_of(type))[vector];
      const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        const float2 value = widen<type>(words[i]);
        some.values[(4 * vector + i) * kInWord] = value.x;
        if constexpr (kInWord == 2) some.values[2 * (4 * vector + i) + 1] = value.y;
      }
    }
    if (first + kSize <= end) [[likely]]
      return some;
#pragma unroll
    for (i32 i = 1; i < kSize; ++i) some.values[i] = first + i < end ? some.values[i] : 0;
    return some;
  }

  // In four chains, which overlap.
  [[nodiscard]] __device__ __forceinline__ float largest() const {
    float largest[4] = {};
#pragma unroll
    for (i32 i = 0; i < kSize; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(values[i]));
    return fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
  }

  [[nodiscard]] __device__ __forceinline__ uint4 as_e4m3(float factor) const {
    const auto pair = [&](i32 i) -> u32 {
      return __nv_cvt_float2_to_fp8x2({values[i] * factor, values[i + 1] * factor}, __NV_SATFINITE,
                                      __NV_E4M3);
    };
    const auto word = [&](i32 i) { return pair(i) | pair(i + 2) << 16U; };
    return {word(0), word(4), word(8), word(12)};
  }

  // The product is rounded by itself: fused into the encoder's addition, it would give other bits.
  [[nodiscard]] __device__ __forceinline__ uint2 as_e2m1(float factor) const {
    u32 words[2] = {};
#pragma unroll
    for (i32 i = 0; i < kSize; ++i)
      words[i / 8] |= core::E2m1::encode(__fmul_rn(values[i], factor)) << 4 * (i % 8);
    return {words[0], words[1]};
  }

  float values[kSize];
};

// Over each run of `lanes` lanes, which are at most 8. Magnitudes that are not NaN are ordered as their bits
// are.
__device__ __forceinline__ float largest_among(float mine, i32 lanes) {
  u32 bits = __float_as_uint(mine);
#pragma unroll
  for (i32 step = 1; step < 8; step *= 2)
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, step < lanes ? step : 0));
  return __uint_as_float(bits);
}

__device__ __noinline__ inline float largest_in(const byte* buffer, i32 elements, Type type) {
  __builtin_assume(__isShared(buffer));
  float largest = 0;
  core::with_float(type, [&]<Type kType>() {
    for (const i32 first : core::Indices(Sixteen::kSize * lane_id(), elements, Sixteen::kSize * kWarp))
      largest = fmaxf(largest, Sixteen::load<kType>(buffer, first, elements).largest());
  });
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
}

// The bytes that are written lie before those that are still to be read.
template <Type type, bool kFourBits>
__device__ __forceinline__ void cast_as(core::Cast cast, byte* buffer) {
  __builtin_assume((cast.how.kind == Quantizer::nvfp4) == kFourBits);
  const i32 group = cast.how.group;
  const i32 end = group == 0 ? cast.elements : cast.groups() * group;
  if (group == 0 && lane_id() == 0) core::GroupScale(cast.largest, cast).write_word(cast.scales, 0);
  for (const i32 base : core::Indices(0, end, Sixteen::kSize * kWarp)) {
    const i32 first = base + Sixteen::kSize * lane_id();
    const Sixteen some = Sixteen::load<type>(buffer, first, cast.elements);
    const core::GroupScale scale(fmaxf(cast.largest, largest_among(some.largest(), group / Sixteen::kSize)),
                                 cast);
    if (group != 0 && first < end && (first & (group - 1)) == 0)
      scale.write(cast.scales, first >> (__ffs(group) - 1));
    __syncwarp();
    if (first >= cast.elements) continue;
    if constexpr (kFourBits) {
      *reinterpret_cast<uint2*>(buffer + first / 2) = some.as_e2m1(scale.factor());
    } else {
      *reinterpret_cast<uint4*>(buffer + first) = some.as_e4m3(scale.factor());
    }
  }
}

// Not inlined, so that it lies outside the loop of a dispatch that does not cast.
__device__ __noinline__ inline void cast_piece(core::Cast cast, byte* buffer) {
  __builtin_assume(__isShared(buffer) && __isShared(cast.scales));
  core::with_float(cast.type, [&]<Type kType>() {
    cast.how.kind == Quantizer::nvfp4 ? cast_as<kType, true>(cast, buffer)
                                      : cast_as<kType, false>(cast, buffer);
  });
}

}  // namespace ferry::gpu
