// The lean dispatch again, for a call that saves stores by listing its rows or holding its own. In the other,
// that code would cost a small call over 0.4 us of jumps.
#define FERRY_LEAN
#define FERRY_THRIFTY

#include "cuda/call.cuh"

namespace ferry::gpu {

Kernel thrifty_kernel() { return kernel_of<core::DispatchCall>(); }

}  // namespace ferry::gpu
