// A warp's cast of a piece that lies in shared memory, in place. It gives the bits of cpu/cast.hpp.
#pragma once

#include <cuda_fp8.h>

#include "core/quantize.hpp"
#include "cuda/sum.cuh"
#include "cuda/vector_copy.cuh"

namespace ferry::gpu {

// A lane's share of a piece at any one time.
struct Eight {
  static constexpr i32 kSize = 8;

  // Zeros past the end.
  template <Type type>
  __device__ __forceinline__ static Eight load(const byte* buffer, i32 first, i32 end) {
    constexpr i32 kInWord = 4 / size_of(type);
    Eight eight{};
    if (first >= end) return eight;
#pragma unroll
    for (i32 vector = 0; vector < 2 / kInWord; ++vector) {
      const uint4 loaded = reinterpret_cast<const uint4*>(buffer + first * size_of(type))[vector];
      const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        const float2 value = widen<type>(words[i]);
        eight.values[(4 * vector + i) * kInWord] = value.x;
        if constexpr (kInWord == 2) eight.values[2 * i + 1] = value.y;
      }
    }
    if (first + kSize <= end) return eight;
#pragma unroll
    for (i32 i = 1; i < kSize; ++i) eight.values[i] = first + i < end ? eight.values[i] : 0;
    return eight;
  }

  [[nodiscard]] __device__ __forceinline__ float largest() const {
    float largest = 0;
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
    return largest;
  }

  [[nodiscard]] __device__ __forceinline__ uint2 as_e4m3(float factor) const {
    const auto pair = [&](i32 i) -> u32 {
      return __nv_cvt_float2_to_fp8x2({values[i] * factor, values[i + 1] * factor}, __NV_SATFINITE,
                                      __NV_E4M3);
    };
    return {pair(0) | pair(2) << 16U, pair(4) | pair(6) << 16U};
  }

  // The product is rounded by itself: fused into the encoder's addition, it would give other bits.
  [[nodiscard]] __device__ __forceinline__ u32 as_e2m1(float factor) const {
    u32 word = 0;
#pragma unroll
    for (i32 i = 0; i < kSize; ++i) word |= core::E2m1::encode(__fmul_rn(values[i], factor)) << 4 * i;
    return word;
  }

  float values[kSize];
};

// Over each run of `lanes` lanes. Magnitudes that are not NaN are ordered as their bits are.
__device__ __forceinline__ float largest_among(float mine, i32 lanes) {
  u32 bits = __float_as_uint(mine);
#pragma unroll
  for (i32 step = 1; step < kWarp; step *= 2) {
    if (step < lanes) bits = max(bits, __shfl_xor_sync(kAllLanes, bits, step));
  }
  return __uint_as_float(bits);
}

__device__ __forceinline__ Eight load_eight(const byte* buffer, Type type, i32 first, i32 end) {
  return core::with_float(type, [&]<Type kType>() { return Eight::load<kType>(buffer, first, end); });
}

__device__ __forceinline__ float largest_in(const byte* buffer, i32 elements, Type type) {
  float largest = 0;
  for (const i32 first : core::Indices(Eight::kSize * lane_id(), elements, Eight::kSize * kWarp))
    largest = fmaxf(largest, load_eight(buffer, type, first, elements).largest());
  return largest_among(largest, kWarp);
}

// The bytes that are written lie before those that are still to be read.
__device__ __forceinline__ void cast_piece(const core::Cast& cast, byte* buffer) {
  const i32 group = cast.how.group;
  const i32 end = group == 0 ? cast.elements : cast.groups() * group;
  if (group == 0 && lane_id() == 0) core::GroupScale(cast.largest, cast).write_word(cast.scales, 0);
  for (const i32 base : core::Indices(0, end, Eight::kSize * kWarp)) {
    const i32 first = base + Eight::kSize * lane_id();
    const Eight eight = load_eight(buffer, cast.type, first, cast.elements);
    const core::GroupScale scale(
        group == 0 ? cast.largest : largest_among(eight.largest(), group / Eight::kSize), cast);
    if (group != 0 && first < end && (first & (group - 1)) == 0)
      scale.write(cast.scales, first >> (__ffs(group) - 1));
    __syncwarp();
    if (first >= cast.elements) continue;
    if (cast.how.kind == Quantizer::nvfp4) {
      *reinterpret_cast<u32*>(buffer + first / 2) = eight.as_e2m1(scale.factor());
    } else {
      *reinterpret_cast<uint2*>(buffer + first) = eight.as_e4m3(scale.factor());
    }
  }
}

}  // namespace ferry::gpu
