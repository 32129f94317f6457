#include "core/combine.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {

__global__ void __launch_bounds__(kCombineThreads, 1)
    combine(const __grid_constant__ core::CombineCall call, const __grid_constant__ Geometry geometry) {
  Crew<kCombineThreads> crew(geometry);
  core::run(crew, call);
}

Kernel combine_kernel() { return {reinterpret_cast<const void*>(&combine), kCombineThreads}; }

}  // namespace ferry::gpu
