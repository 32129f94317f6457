// The kernels, for a host compiler to launch. Each takes its call and a `Geometry`.
#pragma once

#include "core/call.hpp"

namespace ferry::gpu {

struct Kernel {
  const void* function;
  i32 threads;
};

Kernel dispatch_kernel(bool bulk);
Kernel combine_kernel(bool bulk);
Kernel bare_kernel();
Kernel count_kernel();
Kernel scatter_kernel(bool bulk);
Kernel slab_kernel(bool bulk);
Kernel gather_kernel();

}  // namespace ferry::gpu
