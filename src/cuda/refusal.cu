#include "core/handshake.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {

__global__ void __launch_bounds__(kWarp, 1)
    refusal(const __grid_constant__ core::RefusalCall call, const __grid_constant__ Geometry geometry) {
  Crew<kWarp, false> crew(geometry);
  core::run(crew, call);
}

}  // namespace

Kernel refusal_kernel() { return {reinterpret_cast<const void*>(&refusal), kWarp}; }

}  // namespace ferry::gpu
