// The kernels that move no rows. Each runs as one block.
#include "core/bare.hpp"
#include "core/count.hpp"
#include "core/roll.hpp"
#include "cuda/call.cuh"

namespace ferry::gpu {

Kernel bare_kernel() { return kernel_of<core::BareCall, false, kWarp>(); }
Kernel count_kernel() { return kernel_of<core::CountCall, false, 1024>(); }
Kernel roll_kernel() { return kernel_of<core::RollCall, false, 256>(); }

}  // namespace ferry::gpu
