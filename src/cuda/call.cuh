// The kernel of a call. Each file that includes this compiles it for other calls, or another kind of group.
#pragma once

#include "core/combine.hpp"
#include "core/dispatch.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {  // NOLINT(cert-dcl59-cpp, google-build-namespaces): each file has its own

template <class Call, bool kBulk, i32 kThreads>
__global__ void __launch_bounds__(kThreads, 1)
    run_call(const __grid_constant__ Call call, const __grid_constant__ Geometry geometry) {
  Crew<kThreads, kBulk> crew(geometry);
  if constexpr (std::is_same_v<Call, core::DispatchCall>) decltype(crew)::look_ahead(call);
  run(crew, call);
}

template <class Call, bool kBulk = true, i32 kThreads = kCallThreads>
Kernel kernel_of() {
  return {reinterpret_cast<const void*>(&run_call<Call, kBulk, kThreads>), kThreads};
}

}  // namespace
}  // namespace ferry::gpu
