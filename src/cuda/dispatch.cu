// The dispatch of any group.
#include "cuda/call.cuh"

namespace ferry::gpu {

Kernel dispatch_kernel(bool bulk) {
  return bulk ? kernel_of<core::DispatchCall>() : kernel_of<core::DispatchCall, false>();
}

}  // namespace ferry::gpu
