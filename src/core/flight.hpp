// The flight recorder: what a lane remembers of its recent calls.
//
// It lies in the device's own memory, since a write to the host's would hold up the next release. The host
// may read it at any time, so every word is atomic.
#pragma once

#include "core/header.hpp"

namespace ferry::core {

struct Flight {
  u64 sequence;
  u64 operation;
  u64 tokens;
  u64 start_ns;
  u64 waited_ns;  // for the peers' headers
  u64 headed_ns;  // when the last launch had them all
  u64 end_ns;     // 0: it has not finished
};

struct FlightLog {
  static constexpr u64 kCalls = 256;

  Flight calls[kCalls];

  FERRY_HD void start(u64 sequence, Operation operation, i32 tokens, u64 now) {
    Flight& flight = calls[sequence % kCalls];
    note(flight.sequence, sequence);
    note(flight.operation, static_cast<u64>(operation));
    note(flight.tokens, tokens);
    note(flight.start_ns, now);
    note(flight.waited_ns, 0);
    note(flight.headed_ns, 0);
    note(flight.end_ns, 0);
  }

  FERRY_HD void headed(u64 sequence, u64 since, u64 now, bool all_came) {
    add_relaxed(calls[sequence % kCalls].waited_ns, now - since);
    if (all_came) note(calls[sequence % kCalls].headed_ns, now);
  }

  FERRY_HD void end(u64 sequence, u64 now) { note(calls[sequence % kCalls].end_ns, now); }

 private:
  FERRY_HD static void note(u64& word, u64 value) {
    AtomicRef<u64, Scope::rank>(word).store(value, atomics::memory_order_relaxed);
  }
};

}  // namespace ferry::core
