// The launches that take no lane.
#include "core/count.hpp"
#include "core/permute.hpp"
#include "cuda/crew.cuh"
#include "cuda/kernels.hpp"

namespace ferry::gpu {
namespace {

template <class Call, i32 kThreads, bool kBulk>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    local(const __grid_constant__ Call call, const __grid_constant__ Geometry geometry) {
  Crew<kThreads, kBulk> crew(geometry);
  core::run(crew, call);
}

template <class Call, i32 kThreads, bool kBulk = false>
Kernel kernel_of() {
  return {reinterpret_cast<const void*>(&local<Call, kThreads, kBulk>), kThreads};
}

template <class Call>
Kernel copier(bool bulk) {
  return bulk ? kernel_of<Call, kCopyThreads, true>() : kernel_of<Call, kCopyThreads>();
}

}  // namespace

Kernel count_kernel() { return kernel_of<core::CountCall, kDispatchThreads>(); }
Kernel scatter_kernel(bool bulk) { return copier<core::ScatterCall>(bulk); }
Kernel slab_kernel(bool bulk) { return copier<core::SlabCall>(bulk); }
Kernel gather_kernel() { return kernel_of<core::GatherCall, kGatherThreads>(); }

}  // namespace ferry::gpu
