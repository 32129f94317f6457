// The two large kernels again, for any group that does not mask.
#define FERRY_UNMASKED

#include "cuda/call.cuh"

namespace ferry::gpu {

Kernels unmasked_kernels() { return {kernel_of<core::DispatchCall>(), kernel_of<core::CombineCall>()}; }

}  // namespace ferry::gpu
