#include "core/roll.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {

constexpr i32 kThreads = 256;

__global__ void __launch_bounds__(kThreads, 1)
    roll(const __grid_constant__ core::RollCall call, const __grid_constant__ Geometry geometry) {
  Crew<kThreads, false> crew(geometry);
  core::run(crew, call);
}

}  // namespace

Kernel roll_kernel() { return {reinterpret_cast<const void*>(&roll), kThreads}; }

}  // namespace ferry::gpu
