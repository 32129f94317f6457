// What a lane's calls tell the host. It lies in host memory, so it can be read while kernels run.
#pragma once

#include "core/header.hpp"

namespace ferry::core {

// What a wait was for.
enum class Awaited : u8 { previous_call, own_plan, header, offer, rows, credit, pulls, company };

enum class Problem : u8 { bad_argument, bad_id, failed_route, mismatch, too_many_tokens, overflow, timeout };

struct Report {
  u64 sequence;
  Operation operation;
  Problem problem;
  Awaited awaited;
  i32 culprit;
  // mismatch: a rank of the majority. too_many_tokens: the rank with the limit. timeout: the rank waited for.
  i32 witness;
  i32 agreeing;
  i64 value;
  i64 limit;
  i64 place;  // bad_id: the pick; overflow of a slab: the local expert
  Shape culprit_shape;
  Shape witness_shape;
  Reason reason;
};

// What the host needs to size the outputs of a dispatch.
struct Tally {
  u32 agreed;  // released last
  i32 tokens;
  i32 max_tokens;
  i32 expert_counts[kMaxExperts];
};

struct Mailbox {
  static constexpr u64 kRefusals = 8;

  u64 timeout_ns;
  u64 posted;  // refusals written by the device; it drops any that would overwrite one not yet taken
  u64 taken;   // refusals read by the host
  u64 timed_out;
  Report refusals[kRefusals];
  Report timeout;
  Tally tally;
};

}  // namespace ferry::core
