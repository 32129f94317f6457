// A warp as a porter of the permutes: it holds a piece in registers. See core/permute.hpp.
#pragma once

#include "cuda/kernels.hpp"
#include "cuda/sum.cuh"
#include "cuda/vector_copy.cuh"

namespace ferry::gpu {

// The linter's host pass knows neither intrinsic.
#ifdef __CUDA_ARCH__
__device__ __forceinline__ uint4 load_cached(const uint4* vector) { return __ldca(vector); }
__device__ __forceinline__ uint4 load_streaming(const uint4* vector) { return __ldcs(vector); }
#else
__device__ inline uint4 load_cached(const uint4* vector) { return *vector; }
__device__ inline uint4 load_streaming(const uint4* vector) { return *vector; }
#endif

// A piece of a row that lies at a multiple of 16 bytes. A lane's loads are all in flight together.
class Vectors {
 public:
  static constexpr i32 kCount = kPieceBytes / (16 * kWarp);

  template <class Load>
  __device__ __forceinline__ Vectors(const byte* row, i32 bytes, Load load) : bytes_(bytes) {
#pragma unroll
    for (i32 i = 0; i < kCount; ++i) {
      if (offset_of(i) < bytes) vectors_[i] = load(reinterpret_cast<const uint4*>(row + offset_of(i)));
    }
  }

  __device__ __forceinline__ void put(byte* row) const {
#pragma unroll
    for (i32 i = 0; i < kCount; ++i) {
      if (offset_of(i) < bytes_) *reinterpret_cast<uint4*>(row + offset_of(i)) = vectors_[i];
    }
  }

  // It gives the bits of cpu/sum.hpp.
  template <Type type>
  __device__ __forceinline__ static void sum(byte* out, const core::Term* terms, i32 count, i32 bytes,
                                             float factor) {
    Accumulator<type> sums[kCount];
    for (const i32 index : core::below(count)) {
      const core::Term term = terms[index];
      const Vectors row(term.row, bytes, [](const uint4* vector) { return load_cached(vector); });
#pragma unroll
      for (i32 i = 0; i < kCount; ++i) sums[i].add(term.weight, row.vectors_[i]);
    }
#pragma unroll
    for (i32 i = 0; i < kCount; ++i) {
      sums[i].scale(factor);
      if (offset_of(i) < bytes) *reinterpret_cast<uint4*>(out + offset_of(i)) = sums[i].rounded();
    }
  }

 private:
  __device__ static i32 offset_of(i32 vector) { return 16 * (vector * kWarp + lane_id()); }

  uint4 vectors_[kCount] = {};
  i32 bytes_;
};

// A piece at any address. It is read each time that it is put.
class Skewed {
 public:
  template <class Load>
  __device__ Skewed(const byte* row, i32 bytes, Load /*load*/) : row_(row), bytes_(bytes) {}

  __device__ __forceinline__ void put(byte* row) const { vector_store(row, row_, bytes_); }

  template <Type type>
  __device__ __forceinline__ static void sum(byte* out, const core::Term* terms, i32 count, i32 bytes,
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

 private:
  const byte* row_;
  i32 bytes_;
};

template <class Held>
class Porter : public Warp {
 public:
  using Piece = Held;

  __device__ explicit Porter(core::Term* list) : list_(list) {}

  template <class Entry>
  [[nodiscard]] __device__ Entry* list() const {
    return reinterpret_cast<Entry*>(list_);
  }

  // No row is read twice.
  __device__ __forceinline__ static Piece take(const byte* row, i32 bytes) {
    return {row, bytes, [](const uint4* vector) { return load_streaming(vector); }};
  }

  __device__ __forceinline__ static void sum(byte* out, const core::Term* terms, i32 count, i32 bytes,
                                             Type type, float factor) {
    core::with_float(type,
                     [&]<Type kType>() { Piece::template sum<kType>(out, terms, count, bytes, factor); });
  }

  __device__ static void await_launch_before() { ptx::wait_for_last_kernel(); }

 private:
  core::Term* list_;
};

}  // namespace ferry::gpu
