// The combine of any group.
#include "cuda/call.cuh"

namespace ferry::gpu {

Kernel combine_kernel(bool bulk) {
  return bulk ? kernel_of<core::CombineCall>() : kernel_of<core::CombineCall, false>();
}

}  // namespace ferry::gpu
