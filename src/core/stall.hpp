// A wait that has not ended: where it is in the source, and what it lacks from whom.
#pragma once

#include <array>
#include <string_view>
#include <type_traits>

#include "core/portable.hpp"

namespace ferry::core {

enum class Awaited : u8 { previous_call, own_plan, header, offer, rows, credit, pulls, company, membership };

// A kernel cannot hand the host a string, so a file goes by its place here.
inline constexpr std::array<std::string_view, 9> kWaitingFiles{
    "core/columns.hpp",     "core/combine.hpp",        "core/combine_roles.hpp",
    "core/dispatch.hpp",    "core/dispatch_roles.hpp", "core/handshake.hpp",
    "core/relay_roles.hpp", "core/roll.hpp",           "cuda/plan.cuh"};

// It does not compile for a file that is not listed.
constexpr u8 waiting_file(std::string_view path) {
  u8 index = 0;
  while (!path.ends_with(kWaitingFiles.at(index))) ++index;
  return index;
}

struct Wait {
  Awaited awaited;
  u8 file;
  u16 line;
};

#define FERRY_WAIT_FOR(what)                                                                        \
  ::ferry::core::Wait {                                                                             \
    ::ferry::core::Awaited::what,                                                                   \
        std::integral_constant<::ferry::u8, ::ferry::core::waiting_file(__FILE__)>::value, __LINE__ \
  }

struct Stall {
  Wait wait;
  i32 rank;
  u64 expected;  // of the flag that the rank has yet to write
  u64 seen;
};

// The time of a wait without progress, at one of its checks.
struct Stretch {
  u64 since;
  u64 checked;  // the check before
  u64 now;

  // Up to the check before, so that a thread that was itself paused gets to poll again.
  [[nodiscard]] FERRY_HD u64 waited() const { return checked - since; }
  // Likewise. Another thread may have taken `time` later.
  [[nodiscard]] FERRY_HD u64 after(u64 time) const { return checked > time ? checked - time : 0; }
};

// A wait this long has the host look whether the peers are alive.
inline constexpr u64 kSuspiciousNs = 20'000'000;

}  // namespace ferry::core
