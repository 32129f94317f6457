// What a rank knows when it gives up on a call. docs/troubleshooting.md says how to read it.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ferry/dispatch.hpp"

namespace ferry {

/// Of a rank's process. `unknown`: it lies in another PID namespace. `unreachable`: it is on another node and
/// has no heartbeat, so it is stopped, or its machine or link is down.
enum class Liveness : std::uint8_t { alive, stopped, dead, unknown, unreachable };

constexpr const char* name_of(Liveness liveness) {
  constexpr std::array kNames{"alive", "stopped", "dead", "unknown", "unreachable"};
  return kNames.at(static_cast<std::size_t>(liveness));
}

struct MissingRank {
  int rank = 0;
  std::string counter;  ///< what it has yet to write
  std::uint64_t expected = 0;
  std::uint64_t seen = 0;
  std::string activity;  ///< the last that was heard of it in this lane
  Liveness liveness = Liveness::unknown;
  bool victim = false;    ///< It is waiting too, or has given up, because of another rank.
  std::string node = {};  ///< if the group has several
};

struct TimeoutRecord {
  int rank = 0;  ///< that reports
  std::string operation;
  std::uint64_t sequence = 0;  ///< of the call in its lane, from 1
  int lane = 0;
  std::optional<Layout> layout;  ///< of a call that moves rows
  bool host_waited = false;      ///< for a dispatch's counts
  /// What the wait was for: "previous call", "plan", "headers", "offers", "rows", "credits" or "pulls". Or
  /// "arrival": this rank came after another had given up. Or "membership": this rank has been masked.
  std::string phase;
  std::string file;  ///< of the wait, in Ferry's sources
  int line = 0;
  std::chrono::nanoseconds waited{};  ///< without progress
  std::chrono::nanoseconds limit{};   ///< 0: the wait was interrupted
  std::vector<MissingRank> missing;   ///< the culprit first
  bool masked = false;                ///< The culprit was masked, and the call went on. No call throws this.
};

}  // namespace ferry
