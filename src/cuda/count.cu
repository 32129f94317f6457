#include "core/count.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {

__global__ void __launch_bounds__(kDispatchThreads, 1)
    count(const __grid_constant__ core::CountCall call, const __grid_constant__ Geometry geometry) {
  Crew<kDispatchThreads, false> crew(geometry);
  core::run(crew, call);
}

}  // namespace

Kernel count_kernel() { return {reinterpret_cast<const void*>(&count), kDispatchThreads}; }

}  // namespace ferry::gpu
