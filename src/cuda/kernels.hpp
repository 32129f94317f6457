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
Kernel tally_kernel();
Kernel place_kernel();

inline constexpr i32 kWidePorterBytes = 2048;
Kernel scatter_at_once_kernel();

// These take only their call, and give each warp one piece of a row.
inline constexpr i32 kPorterThreads = 128;
inline constexpr i32 kPorterBytes = 1024;

Kernel scatter_kernel(bool aligned);
Kernel slab_kernel(bool aligned);
Kernel gather_kernel(bool aligned);

}  // namespace ferry::gpu
