// A warp's cast of a piece that lies in shared memory, in place. It gives the bits of cpu/cast.hpp.
#pragma once

#include <cuda_fp8.h>

#include "core/quantize.hpp"
#include "cuda/sum.cuh"
#include "cuda/vector_copy.cuh"

namespace ferry::gpu {

template <Type type>
__device__ __forceinline__ void widen_eight(const byte* from, float (&values)[8]) {
  constexpr i32 kInWord = 4 / size_of(type);
#pragma unroll
  for (i32 vector = 0; vector < 2 / kInWord; ++vector) {
    const uint4 loaded = reinterpret_cast<const uint4*>(from)[vector];
    const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (i32 i = 0; i < 4; ++i) {
      const float2 value = widen<type>(words[i]);
      values[(4 * vector + i) * kInWord] = value.x;
      if constexpr (kInWord == 2) values[2 * i + 1] = value.y;
    }
  }
}

// Each lane takes 8 elements at a time, so half a warp has a group. The bytes that are written lie before
// those that are still to be read.
template <Type type>
__device__ __forceinline__ void cast_as(const core::Cast& cast, byte* buffer) {
  constexpr i32 kEach = 8;
  constexpr i32 kLanesAGroup = core::kScaleGroup / kEach;
  const i32 end = cast.groups() * core::kScaleGroup;
  for (const i32 base : core::Indices(0, end, kEach * kWarp)) {
    const i32 first = base + kEach * lane_id();
    float values[kEach] = {};
    if (first < cast.elements) widen_eight<type>(buffer + first * size_of(type), values);
    float largest = 0;
#pragma unroll
    for (i32 i = 0; i < kEach; ++i)
      largest = fmaxf(largest, first + i < cast.elements ? fabsf(values[i]) : 0);
#pragma unroll
    for (i32 step = 1; step < kLanesAGroup; step *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));

    const core::GroupScale scale(largest, cast.quantizer);
    if (first < end && first % core::kScaleGroup == 0) scale.write(cast.scales, first / core::kScaleGroup);
    const auto pair = [&](i32 i) -> u32 {
      const float2 scaled{values[i] * scale.factor(), values[i + 1] * scale.factor()};
      return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
    };
    __syncwarp();
    if (first < cast.elements)
      *reinterpret_cast<uint2*>(buffer + first) = {pair(0) | pair(2) << 16U, pair(4) | pair(6) << 16U};
  }
}

__device__ __forceinline__ void cast_piece(const core::Cast& cast, byte* buffer) {
  if (cast.type == Type::bfloat16) return cast_as<Type::bfloat16>(cast, buffer);
  if (cast.type == Type::float16) return cast_as<Type::float16>(cast, buffer);
  cast_as<Type::float32>(cast, buffer);
}

}  // namespace ferry::gpu
