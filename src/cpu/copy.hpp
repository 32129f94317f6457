// One piece of a row to several places.
#pragma once

#include <cstdint>
#include <span>

#include "core/portable.hpp"

namespace ferry::cpu {

// A core's own prefetchers stop at each page, and a row spans few. So loops ask for lines this far ahead.
inline constexpr i32 kPrefetchBytes = 2048;
inline constexpr i32 kCacheLine = 64;

// Into the second level of cache only, which is quicker where many lines are on their way.
// GCC drops the calls of a function that only prefetches, unless it has inlined them.
[[gnu::always_inline]] inline void prefetch_line(const byte* line) { __builtin_prefetch(line, 0, 2); }

// Takes the line from the core that has it. A plain prefetch would leave that core a copy, and the store
// would wait for it to go. x86 compilers emit the plain one unless a flag names the processor.
[[gnu::always_inline]] inline void claim_line(const byte* line) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

// A store that bypasses the cache does not read its line first, and no release covers it until `drain`.
enum class Cache : u8 { keep, bypass };

// A place that does not start a line is always kept.
inline bool bypasses(Cache cache, const byte* place) {
  return cache == Cache::bypass && reinterpret_cast<std::uintptr_t>(place) % kCacheLine == 0;
}
void drain();

struct Place {
  byte* row;
  Cache cache = Cache::keep;
};

// It writes the places side by side, so that their misses overlap.
void copy(const byte* from, std::span<const Place> places, i32 bytes);

// The same for bytes `first` to `end` of a piece. Of the source it prefetches from `kPrefetchBytes` to about
// byte `horizon`. `first` is a multiple of `kPartBytes`.
inline constexpr i32 kPartBytes = 4 * kCacheLine;
inline constexpr i32 kNoHorizon = INT32_MAX;
using CopyPart = void (*)(const byte* from, std::span<const Place> places, i32 first, i32 end, i32 horizon);
// A part is too short to pick the instruction set each time.
CopyPart best_copy_part();

}  // namespace ferry::cpu
