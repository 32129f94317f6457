// The lean dispatch again, for a call that may list its rows. In the other, that code would cost a small call
// 0.4 us of jumps.
#define FERRY_LEAN
#define FERRY_LISTING

#include "cuda/call.cuh"

namespace ferry::gpu {

Kernel listing_kernel() { return kernel_of<core::DispatchCall>(); }

}  // namespace ferry::gpu
