// The two large kernels again, for the usual calls of a group of one node that does not mask.
#define FERRY_LEAN

#include "cuda/call.cuh"

namespace ferry::gpu {

Kernels lean_kernels() { return {kernel_of<core::DispatchCall>(), kernel_of<core::CombineCall>()}; }

}  // namespace ferry::gpu
