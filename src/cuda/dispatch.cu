#include "core/dispatch.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {

template <bool kBulk>
__global__ void __launch_bounds__(kCallThreads, 1)
    dispatch(const __grid_constant__ core::DispatchCall call, const __grid_constant__ Geometry geometry) {
  Crew<kCallThreads, kBulk> crew(geometry);
  crew.look_ahead(call);
  core::run(crew, call);
}

}  // namespace

Kernel dispatch_kernel(bool bulk) {
  return {reinterpret_cast<const void*>(bulk ? &dispatch<true> : &dispatch<false>), kCallThreads};
}

}  // namespace ferry::gpu
