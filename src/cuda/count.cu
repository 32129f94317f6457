#include "core/count.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {

constexpr i32 kThreads = 1024;

__global__ void __launch_bounds__(kThreads, 1)
    count(const __grid_constant__ core::CountCall call, const __grid_constant__ Geometry geometry) {
  Crew<kThreads, false> crew(geometry);
  core::run(crew, call);
}

}  // namespace

Kernel count_kernel() { return {reinterpret_cast<const void*>(&count), kThreads}; }

}  // namespace ferry::gpu
