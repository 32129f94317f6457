// Who is in a group that goes on without its lost ranks. docs/masking.md says how that works.
#pragma once

#include <cstdint>

namespace ferry {

/// What becomes of a group when a rank dies or misses a deadline.
enum class OnLoss : std::uint8_t {
  fail,  ///< Every call throws `Timeout` until `Group::reset`.
  mask,  ///< The others go on without it. Rows are always staged.
};

struct Member {
  bool masked = false;
  /// If it is: the first call that some survivor made without it, counted since ranks last rejoined.
  int lane = 0;
  std::uint64_t sequence = 0;
  /// It waits in `Group::rejoin`, or a replacement does in its place.
  bool rejoining = false;
};

}  // namespace ferry
