// What a lane's calls tell the host. It lies in host memory, so it can be read while kernels run.
#pragma once

#include "core/era.hpp"
#include "core/stall.hpp"

namespace ferry::core {

enum class Problem : u8 {
  bad_argument,
  bad_id,
  failed_route,
  stale_route,
  mismatch,
  too_many_tokens,
  overflow,
  called_off,
  nonsense
};

struct Report {
  u64 sequence;
  Operation operation;
  Problem problem;
  i32 culprit;
  // mismatch: a rank of the majority. too_many_tokens: the rank with the limit.
  i32 witness;
  i32 agreeing;
  i64 value;
  i64 limit;
  i64 place;  // bad_id: the pick; overflow of a slab: the local expert
  Shape culprit_shape;
  Shape witness_shape;
  Reason reason;
};

// What a launch is doing.
struct Errand {
  Operation operation;
  Layout layout;
  bool host_waits = false;
  bool light = false;
};

// Whom a rank that has halted blames. 0: it has not halted.
struct Verdict {
  static constexpr u64 kDead = 1U << 16U;

  u64 word = 0;

  FERRY_HD static Verdict against(i32 culprit, bool dead = false) {
    return {static_cast<u64>(culprit + 1) | (dead ? kDead : 0)};
  }
  FERRY_HD explicit operator bool() const { return word != 0; }
  [[nodiscard]] FERRY_HD i32 culprit() const { return static_cast<i32>(word & (kDead - 1)) - 1; }
  [[nodiscard]] FERRY_HD bool dead() const { return (word & kDead) != 0; }
};

struct TimeoutReport {
  u64 sequence;
  Errand errand;
  Stall stall;
  i32 culprit;
  u64 waited_ns;
  u64 limit_ns;
  bool found_dead = false;  // here or by another rank
};

// A rank's milestones, as they stood in this rank's window at a timeout.
struct Sighting {
  u64 words[static_cast<i32>(Milestone::count)];

  [[nodiscard]] u64 operator[](Milestone which) const { return words[static_cast<i32>(which)]; }
};

// Why a rank was masked.
enum class Cause : u8 {
  missed,     // it is dead, or has missed the deadline
  followed,   // a witness had masked it
  rejoining,  // it has gone on to a later era
  asked,      // by the caller
};

struct Loss {
  u64 mark;  // released last
  TimeoutReport report;
  Sighting sighting;
  Cause cause;
  i32 witness;
};

// What the host needs to size the outputs of a dispatch.
struct Tally {
  u32 agreed;  // released last
  i32 tokens;
  i32 max_tokens;  // the route's
  i32 expert_counts[kMaxExperts];
};

struct Mailbox {
  static constexpr u64 kRefusals = 8;

  u64 timeout_ns;
  u64 posted;  // refusals written by the device; it drops any that would overwrite one not yet taken
  u64 taken;   // refusals read by the host
  u64 timed_out;
  u32 waiting;  // set by a long wait, so that the host looks whether the peers are alive
  u32 lost;     // set after a `Loss` has been written
  Report refusals[kRefusals];
  TimeoutReport timeout;
  Tally tally;
};

}  // namespace ferry::core
