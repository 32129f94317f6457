// What suits this processor, where makes differ.
#pragma once

#include "core/portable.hpp"

namespace ferry::cpu {

// Less far than a copy looks, as a sum reads rows side by side.
inline constexpr i32 kSumAheadBytes = 1024;

// Whether a large call's stores bypass the cache, and how far ahead a sum of many rows prefetches each.
struct Tuning {
  bool bypasses_outputs = false;
  bool bypasses_rings = false;  // those of other ranks
  i32 sum_ahead_bytes = kSumAheadBytes;
};

inline Tuning tuning() {
#if defined(__x86_64__)
  // Few of AMD's cores share an L3. Between the others, a stream is twice as quick by way of memory.
  if (__builtin_cpu_is("amd"))
    return {.bypasses_outputs = true, .bypasses_rings = true, .sum_ahead_bytes = 2048};
  // Of Intel's, Ice Lake and Emerald Rapids gain, and Skylake does not. AVX512-VBMI2 tells them apart.
  if (__builtin_cpu_supports("avx512vbmi2")) return {.bypasses_outputs = true};
#endif
  return {};
}

}  // namespace ferry::cpu
