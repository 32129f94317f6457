// One piece of a row to several places.
#pragma once

#include <span>

#include "core/portable.hpp"

namespace ferry::cpu {

// A core's own prefetchers stop at each page, and a row spans few. So loops ask for lines this far ahead.
inline constexpr i32 kPrefetchBytes = 1024;
inline constexpr i32 kCacheLine = 64;

// It writes the places side by side, so that their misses overlap.
void copy(const byte* from, std::span<byte* const> places, i32 bytes);

}  // namespace ferry::cpu
