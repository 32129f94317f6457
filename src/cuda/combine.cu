#include "core/combine.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {

template <bool kBulk>
__global__ void __launch_bounds__(kCallThreads, 1)
    combine(const __grid_constant__ core::CombineCall call, const __grid_constant__ Geometry geometry) {
  Crew<kCallThreads, kBulk> crew(geometry);
  core::run(crew, call);
}

}  // namespace

Kernel combine_kernel(bool bulk) {
  return {reinterpret_cast<const void*>(bulk ? &combine<true> : &combine<false>), kCallThreads};
}

}  // namespace ferry::gpu
