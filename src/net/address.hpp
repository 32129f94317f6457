// What a rank needs in order to write to another's memory.
#pragma once

#include <array>
#include <optional>

#include "core/portable.hpp"

namespace ferry::net {

struct Entrance {
  u64 base = 0;  // the memory's start, where writes go by address and not by offset
  u64 key = 0;
};

struct Address {
  std::array<char, 128> name{};  // in the provider's format
  Entrance porch;                // where any rank of the job may leave a greeting
  u64 life = 0;                  // tells this endpoint from any other that has had the rank
};

// It opens a channel, at set-up and when a replacement has come.
struct Greeting {
  Address from;
  Entrance berth;                                // for the reader alone
  u32 tenancy = 0;                               // for the reader's immediates
  std::optional<Entrance> rings = std::nullopt;  // if they lie apart from the berth
};

}  // namespace ferry::net
