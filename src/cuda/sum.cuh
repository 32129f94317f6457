// The weighted sum of rows that lie in shared memory. It gives the bits of cpu/sum.hpp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/ring.hpp"

namespace ferry::gpu {

// `count` rows lie `stride` bytes apart. Their sum replaces the first.
struct Summands {
  i32 offset;  // of the first row in the team's buffer
  i32 stride;
  i32 first_term;
  i32 count;
  Type type;
  core::Rounding rounding;
};

// The one or two elements of a word.
template <Type type>
__device__ __forceinline__ float2 widen(u32 word) {
  if (type == Type::float32) return {__uint_as_float(word), 0};
  if (type == Type::bfloat16) return {__uint_as_float(word << 16U), __uint_as_float(word & 0xffff'0000U)};
  return __half22float2(__half2(__half2_raw{static_cast<u16>(word), static_cast<u16>(word >> 16U)}));
}

// The running sums of 16 bytes of a row.
template <Type type>
class Accumulator {
 public:
  __device__ __forceinline__ void add(float weight, uint4 vector) {
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (i32 i = 0; i < 4; ++i) {
      const float2 value = widen<type>(words[i]);
      sums_[i].x = __fmaf_rn(weight, value.x, sums_[i].x);
      if (type != Type::float32) sums_[i].y = __fmaf_rn(weight, value.y, sums_[i].y);
    }
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (float2& sum : sums_) sum = {__fmul_rn(sum.x, factor), __fmul_rn(sum.y, factor)};
  }

  [[nodiscard]] __device__ __forceinline__ uint4 rounded() const {
    return {narrow(sums_[0]), narrow(sums_[1]), narrow(sums_[2]), narrow(sums_[3])};
  }

 private:
  __device__ __forceinline__ static u32 narrow(float2 value) {
    if (type == Type::float32) return __float_as_uint(value.x);
    return type == Type::bfloat16 ? bits_of(__float22bfloat162_rn(value)) : bits_of(__float22half2_rn(value));
  }

  template <class Pair>
  __device__ __forceinline__ static u32 bits_of(const Pair& pair) {
    return reinterpret_cast<const u32&>(pair);
  }

  float2 sums_[4] = {};
};

template <Type type>
__device__ __forceinline__ void sum_as(const Summands& rows, byte* buffer, const core::Term* terms,
                                       i32 thread, i32 threads) {
  auto* const first = reinterpret_cast<uint4*>(buffer + rows.offset);
  const i32 vectors = rows.stride / 16;
  for (i32 i = thread; i < vectors; i += threads) {
    Accumulator<type> sum;
    FERRY_UNROLL(2)
    for (i32 row = 0; row < rows.count; ++row)
      sum.add(terms[rows.first_term + row].weight, first[row * vectors + i]);
    first[i] = sum.rounded();
  }
}

template <Type type>
__device__ __forceinline__ void sum_by_node(const Summands& rows, byte* buffer, const core::Term* terms,
                                            i32 thread, i32 threads) {
  auto* const first = reinterpret_cast<uint4*>(buffer + rows.offset);
  const i32 vectors = rows.stride / 16;
  for (i32 i = thread; i < vectors; i += threads) {
    Accumulator<type> sum;
    Accumulator<type> of_node;
    for (const i32 row : core::below(rows.count)) {
      const core::Term& term = terms[rows.first_term + row];
      of_node.add(term.weight, first[row * vectors + i]);
      if (term.closes == 0) continue;
      sum.add(1, of_node.rounded());
      of_node = {};
    }
    first[i] = sum.rounded();
  }
}

// Whatever lies past a row's end, up to the stride, is summed too and never stored.
__device__ __forceinline__ void sum_share(Summands rows, byte* buffer, const core::Term* terms, i32 thread,
                                          i32 threads) {
  if (FERRY_IS_LEAN) return sum_as<Type::bfloat16>(rows, buffer, terms, thread, threads);
  core::with_float(rows.type, [&]<Type kType>() {
    if (rows.rounding == core::Rounding::once) return sum_as<kType>(rows, buffer, terms, thread, threads);
    sum_by_node<kType>(rows, buffer, terms, thread, threads);
  });
}

}  // namespace ferry::gpu
