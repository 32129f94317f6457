#include "cpu/copy.hpp"

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstring>

// Highway compiles the rest of this file once for each instruction set, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/copy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ferry::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <Cache cache, i32 kBytes>
HWY_INLINE void copy_lines(const byte* from, byte* to) {
  const hn::CappedTag<u8, kCacheLine> tag;
  for (i32 line = 0; line < kBytes; line += kCacheLine) {
    if (cache == Cache::keep) __builtin_prefetch(to + line + kPrefetchBytes, 1);
    for (std::size_t i = 0; i < kCacheLine; i += hn::Lanes(tag)) {
      const auto part = hn::LoadU(tag, reinterpret_cast<const u8*>(from + line) + i);
      u8* const there = reinterpret_cast<u8*>(to + line) + i;
      cache == Cache::bypass ? hn::Stream(part, tag, there) : hn::StoreU(part, tag, there);
    }
  }
}

// The places take turns at runs of `kBytes`. It prefetches up to `horizon`, and returns where the last whole
// run ends.
template <i32 kBytes>
HWY_INLINE i32 copy_runs(const byte* from, std::span<const Place> places, i32 done, i32 end, i32 horizon) {
  for (; done + kBytes <= end; done += kBytes) {
    if (const i32 ahead = done + kPrefetchBytes; ahead < horizon) {
      for (i32 line = 0; line < kBytes; line += kCacheLine) prefetch_line(from + ahead + line);
    }
    for (const Place place : places) {
      bypasses(place.cache, place.row) ? copy_lines<Cache::bypass, kBytes>(from + done, place.row + done)
                                       : copy_lines<Cache::keep, kBytes>(from + done, place.row + done);
    }
  }
  return done;
}

// In runs of `kBytes`, then in lines, and then what is left.
template <i32 kBytes>
HWY_INLINE void copy_all(const byte* from, std::span<const Place> places, i32 done, i32 end, i32 horizon) {
  done = copy_runs<kBytes>(from, places, done, end, horizon);
  if (done == end) return;
  done = copy_runs<kCacheLine>(from, places, done, end, horizon);
  for (const Place& place : places) std::memcpy(place.row + done, from + done, end - done);
}

void copy_for_target(const byte* from, std::span<const Place> places, i32 bytes) {
  // Stores that bypass the cache are quicker in long runs, and the others in single lines.
  const bool bypass = std::ranges::find(places, Cache::bypass, &Place::cache) != places.end();
  bypass ? copy_all<8 * kCacheLine>(from, places, 0, bytes, kNoHorizon)
         : copy_all<kCacheLine>(from, places, 0, bytes, kNoHorizon);
}

void copy_part(const byte* from, std::span<const Place> places, i32 first, i32 end, i32 horizon) {
  copy_all<kPartBytes>(from, places, first, end, horizon);
}

CopyPart copy_part_for_target() { return copy_part; }

}  // namespace
}  // namespace ferry::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry::cpu {

HWY_EXPORT(copy_for_target);
HWY_EXPORT(copy_part_for_target);

void drain() { hwy::FlushStream(); }

void copy(const byte* from, std::span<const Place> places, i32 bytes) {
  HWY_DYNAMIC_DISPATCH(copy_for_target)(from, places, bytes);
}

CopyPart best_copy_part() { return HWY_DYNAMIC_DISPATCH(copy_part_for_target)(); }

}  // namespace ferry::cpu
#endif
