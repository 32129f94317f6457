// A group that masks starts a new *era* each time that ranks rejoin. Each era has its own range of sequence
// numbers, so ranks that have made different numbers of calls fall into step without a word.
#pragma once

#include "core/window.hpp"

namespace ferry::core {

// A ring's flag keeps only the low 40 bits of a sequence number. The second term, the golden section of 2^40,
// holds the eras apart in those too.
inline constexpr u64 kCallsAnEra = (u64{1} << 42U) + 0x9e'3779'b97f;
inline constexpr u64 kMaxEra = u64{1} << 17U;

FERRY_HD u64 era_of(u64 sequence) { return sequence / kCallsAnEra; }
// As a caller counts them: from 1 in each era.
FERRY_HD u64 number_of(u64 sequence) { return sequence % kCallsAnEra; }

// The call in which a rank was masked: number 0 if a rejoin has carried that over. The word 0 means none.
struct Mark {
  u64 word;

  FERRY_HD static Mark of(u64 sequence, i32 lane) { return {sequence * kMaxLanes + lane}; }
  [[nodiscard]] FERRY_HD u64 sequence() const { return word / kMaxLanes; }
  [[nodiscard]] FERRY_HD i32 lane() const { return static_cast<i32>(word % kMaxLanes); }
  [[nodiscard]] FERRY_HD bool in(u64 era) const { return word != 0 && era_of(sequence()) == era; }
  [[nodiscard]] FERRY_HD bool since(u64 era) const { return word != 0 && era_of(sequence()) >= era; }
};

}  // namespace ferry::core
