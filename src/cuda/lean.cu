// The two large kernels again, for a group of one node that does not mask.
#define FERRY_LEAN

#include "core/combine.hpp"
#include "core/dispatch.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {

template <class Call>
__global__ void __launch_bounds__(kCallThreads, 1)
    lean(const __grid_constant__ Call call, const __grid_constant__ Geometry geometry) {
  Crew<kCallThreads, true> crew(geometry);
  if constexpr (std::is_same_v<Call, core::DispatchCall>) decltype(crew)::look_ahead(call);
  core::run(crew, call);
}

}  // namespace

Kernel lean_dispatch_kernel() {
  return {reinterpret_cast<const void*>(&lean<core::DispatchCall>), kCallThreads};
}

Kernel lean_combine_kernel() {
  return {reinterpret_cast<const void*>(&lean<core::CombineCall>), kCallThreads};
}

}  // namespace ferry::gpu
