// A warp's weighted sum of rows, from global memory to global memory. It gives the bits of cpu/sum.hpp.
#pragma once

#include "cuda/geometry.hpp"
#include "cuda/sum.cuh"
#include "cuda/vector_copy.cuh"

namespace ferry::gpu {

// Each lane has `kVectors` loads of a row in flight.
template <Type type, i32 kVectors>
__device__ __forceinline__ void sum_vectors(byte* out, const core::Term* terms, i32 count, i32 bytes,
                                            float factor) {
  constexpr i32 kStride = 16 * kWarp;
  for (const i32 first : core::Indices(16 * lane_id(), bytes, kVectors * kStride)) {
    Accumulator<type> sums[kVectors];
    for (const i32 term : core::below(count)) {
      const core::Term row = terms[term];
      uint4 vectors[kVectors] = {};
#pragma unroll
      for (i32 i = 0; i < kVectors; ++i) {
        if (first + i * kStride < bytes)
          vectors[i] = __ldcs(reinterpret_cast<const uint4*>(row.row + first + i * kStride));
      }
#pragma unroll
      for (i32 i = 0; i < kVectors; ++i) sums[i].add(row.weight, vectors[i]);
    }
#pragma unroll
    for (i32 i = 0; i < kVectors; ++i) {
      sums[i].scale(factor);
      if (first + i * kStride < bytes)
        *reinterpret_cast<uint4*>(out + first + i * kStride) = sums[i].rounded();
    }
  }
}

// For rows that are not aligned.
template <Type type>
__device__ __forceinline__ void sum_elements(byte* out, const core::Term* terms, i32 count, i32 bytes,
                                             float factor) {
  using Word = std::conditional_t<type == Type::float32, u32, u16>;
  for (const i32 i : core::Indices<i32>(lane_id(), bytes / size_of(type), kWarp)) {
    Accumulator<type> sum;
    for (const i32 term : core::below(count))
      sum.add(terms[term].weight, {reinterpret_cast<const Word*>(terms[term].row)[i], 0, 0, 0});
    sum.scale(factor);
    reinterpret_cast<Word*>(out)[i] = static_cast<Word>(sum.rounded().x);
  }
}

}  // namespace ferry::gpu
