// The kernels, for a host compiler to launch. Each takes its call and a `Geometry`.
#pragma once

#include "core/portable.hpp"

namespace ferry::gpu {

struct Kernel {
  const void* function;
  i32 threads;
};

Kernel dispatch_kernel(bool bulk);
Kernel combine_kernel(bool bulk);

// With bulk copies, and without masking. The lean ones lack the network too, and all that only an unusual
// shape needs. A small call spends most of its time fetching code, and each jump over some is a miss.
struct Kernels {
  Kernel dispatch;
  Kernel combine;
};
Kernels unmasked_kernels();
Kernels lean_kernels();
Kernel thrifty_kernel();

Kernel bare_kernel();
Kernel count_kernel();
Kernel roll_kernel();

// The permutes give each warp one piece of a row. They are bound by the instructions that it takes to find a
// piece, so pieces are as long as the registers allow.
inline constexpr i32 kPieceBytes = 3584;
inline constexpr i32 kPorterThreads = 128;
inline constexpr i32 kPlacerThreads = 512;

Kernel scatter_at_once_kernel();
// These take only their call.
Kernel tally_kernel();
Kernel place_kernel();
Kernel scatter_kernel(bool aligned);
Kernel slab_kernel(bool aligned);
Kernel gather_kernel(bool aligned);

}  // namespace ferry::gpu
