#include "core/bare.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {

__global__ void __launch_bounds__(kWarp, 1)
    bare(const __grid_constant__ core::BareCall call, const __grid_constant__ Geometry geometry) {
  Crew<kWarp, false> crew(geometry);
  core::run(crew, call);
}

}  // namespace

Kernel bare_kernel() { return {reinterpret_cast<const void*>(&bare), kWarp}; }

}  // namespace ferry::gpu
