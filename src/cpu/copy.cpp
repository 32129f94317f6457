#include "cpu/copy.hpp"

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

HWY_INLINE void copy_line(const byte* from, byte* to) {
  const hn::CappedTag<u8, kCacheLine> tag;
  for (std::size_t i = 0; i < kCacheLine; i += hn::Lanes(tag))
    hn::StoreU(hn::LoadU(tag, reinterpret_cast<const u8*>(from) + i), tag, reinterpret_cast<u8*>(to) + i);
}

void copy_for_target(const byte* from, std::span<byte* const> places, i32 bytes) {
  i32 done = 0;
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    __builtin_prefetch(from + done + kPrefetchBytes);
    for (byte* const place : places) {
      __builtin_prefetch(place + done + kPrefetchBytes, 1);
      copy_line(from + done, place + done);
    }
  }
  if (done == bytes) return;
  for (byte* const place : places) std::memcpy(place + done, from + done, bytes - done);
}

}  // namespace
}  // namespace ferry::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry::cpu {

HWY_EXPORT(copy_for_target);

void copy(const byte* from, std::span<byte* const> places, i32 bytes) {
  HWY_DYNAMIC_DISPATCH(copy_for_target)(from, places, bytes);
}

}  // namespace ferry::cpu
#endif
