// What a rank needs in order to write to another's inbound memory.
#pragma once

#include <array>

#include "core/portable.hpp"

namespace ferry::net {

struct Address {
  std::array<char, 128> name{};  // in the provider's format
  u64 base = 0;                  // the memory's start, where writes go by address and not by offset
  u64 key = 0;
};

}  // namespace ferry::net
