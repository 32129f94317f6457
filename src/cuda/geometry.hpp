// How a block divides its warps and its shared memory.
//
// Warps form teams. A team's first warp is an agent of the protocol and drives the copies. In a combine a
// team may have more, and all of them sum.
#pragma once

#include "core/frame.hpp"

namespace ferry::gpu {

inline constexpr i32 kWarp = 32;
// Of a block that dispatches or combines. With more, a thread would have too few registers.
inline constexpr i32 kCallThreads = 768;
inline constexpr i32 kCombineClerks = 4 * kWarp;
// A sum's rows lie in the buffer at multiples of this.
inline constexpr i32 kBufferAlignment = 128;
// At the start of a team's memory: its mbarrier, and the sum that its helpers are to take part in.
inline constexpr i32 kTeamControlBytes = 32;

// A block's last named barrier.
inline constexpr i32 kClerksBarrier = 15;
// No team that sends ahead takes this one, so it is free until the headers have been compared.
inline constexpr i32 kLastTeamBarrier = kClerksBarrier - 1;

// The teams that play one role. Each has its control words, then a desk, a note and a buffer.
struct Teams {
  i32 count = 0;
  i32 warps = 1;
  i32 streams = 0;
  i32 batch = 1;
  i32 note_offset = 0;
  i32 buffer_offset = 0;
  i32 bytes = 0;
  i32 first_block = 0;  // those before it have none. Only for the senders of a dispatch.
  bool prefetches = true;
  // Where they start within the block.
  i32 first_warp = 0;
  i32 first_byte = 0;
  i32 first_barrier = 0;

  // A team of several warps takes one of the named barriers below `kClerksBarrier`.
  [[nodiscard]] FERRY_HD i32 barriers() const { return warps > 1 ? count : 0; }
};

struct Shift {
  Teams senders;
  Teams receivers;
  Teams relays;
};

struct Geometry {
  i32 table_bytes = 0;
  i32 shared_bytes = 0;
  // The planning warps keep their counters where the teams will later work.
  i32 plan_blocks = 1;
  i32 plan_warps = 1;
  i32 plan_stretch = 0;  // the picks of each
  core::Divisor picks;   // of a token
  i32 block_tokens = 0;  // of a scatter in one launch
  Shift shifts[4];       // by `Duty`
  // See core/held_rows.hpp. Only the kernel of thrifty.cu acts on it.
  bool holds_own_rows = false;
};

struct Resources {
  i32 blocks;
  i32 filling_blocks;  // those that fill the link
  i32 shared_bytes;    // of one block
  i32 warps;
};

Geometry geometry_of(const core::DispatchCall& call, Resources resources);
Geometry geometry_of(const core::CombineCall& call, Resources resources);
Geometry geometry_of(const core::BareCall& call, Resources resources);

}  // namespace ferry::gpu
