// How a block divides its warps and its shared memory.
//
// Warps form teams. A team's first warp is an agent of the protocol and drives the copies; the rest sum.
#pragma once

#include "core/frame.hpp"
#include "core/permute_call.hpp"

namespace ferry::gpu {

inline constexpr i32 kDispatchThreads = 1024;
inline constexpr i32 kCombineThreads = 768;
inline constexpr i32 kCopyThreads = 1024;  // of the permutes that copy
inline constexpr i32 kGatherThreads = 128;
// The 16-byte loads that a lane has in flight, in a sum that takes no buffer.
inline constexpr i32 kSumVectors = 4;
// A sum's rows lie in the buffer at multiples of this.
inline constexpr i32 kBufferAlignment = 128;
// At the start of a team's memory: its mbarrier, and the sum that its helpers are to take part in.
inline constexpr i32 kTeamControlBytes = 32;

// The teams that play one role. Each has its control words, then a desk, a note and a buffer.
struct Teams {
  i32 count = 0;
  i32 warps = 1;
  i32 streams = 0;
  i32 note_offset = 0;
  i32 buffer_offset = 0;
  i32 bytes = 0;
  bool aligned = false;  // a permute's rows lie at multiples of 16 bytes
};

struct Shift {
  Teams senders;
  Teams receivers;
};

struct Geometry {
  i32 table_bytes = 0;
  i32 shared_bytes = 0;
  // The planning warps keep their counters where the teams will later work.
  i32 plan_blocks = 1;
  i32 plan_warps = 1;
  Shift shifts[3];      // by `Duty`. In a permute every warp is a sender.
  i32 piece_bytes = 0;  // of a permute
};

struct Resources {
  i32 blocks;
  i32 filling_blocks;  // those that fill the link
  i32 shared_bytes;    // of one block
};

Geometry geometry_of(const core::DispatchCall& call, Resources resources);
Geometry geometry_of(const core::CombineCall& call, Resources resources);
Geometry geometry_of(const core::BareCall& call, Resources resources);

// A launch that takes no lane chooses its own grid, of which `resources.blocks` fill the GPU.
struct Grid {
  Geometry geometry;
  i32 blocks;
};

Grid grid_of(const core::CountCall& call, Resources resources);
Grid grid_of(const core::ScatterCall& call, Resources resources);
Grid grid_of(const core::SlabCall& call, Resources resources);
Grid grid_of(const core::GatherCall& call, Resources resources);

// Whether bulk copies and 16-byte loads can take rows of `bytes` in these arrays.
template <class... Arrays>
bool aligned(i64 bytes, const Arrays&... arrays) {
  return (bytes | ... | (reinterpret_cast<std::intptr_t>(arrays.data) | arrays.row_stride)) %
             core::kRowAlignment ==
         0;
}

}  // namespace ferry::gpu
