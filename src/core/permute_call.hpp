// One launch of a permute, as the runtime hands it to a back end.
#pragma once

#include <algorithm>

#include "core/ring.hpp"

namespace ferry::core {

// Row numbers, and the sum of any two, fit in 32 bits.
inline constexpr i32 kMaxPermuteRows = (1 << 30) - (1 << 17);

// What a permute found wrong. It is one word, so any thread may store it and the host needs no flag.
struct Fault {
  enum Kind : u8 { none, bad_bounds, small_group, small_array, small_slab, no_such_row };
  static constexpr i64 kMost = (1 << 24) - 1;  // larger values read as this

  u64 word;

  FERRY_HD static Fault of(Kind kind, i32 expert, i64 value, i64 limit) {
    const auto field = [](i64 number) { return static_cast<u64>(std::clamp<i64>(number, 0, +kMost)); };
    return {kind | static_cast<u64>(expert) << 3U | field(value) << 16U | field(limit) << 40U};
  }
  [[nodiscard]] Kind kind() const { return static_cast<Kind>(word & 7U); }
  [[nodiscard]] u64 expert() const { return (word & 0xffffU) >> 3U; }
  [[nodiscard]] u64 value() const { return word >> 16U & kMost; }
  [[nodiscard]] u64 limit() const { return word >> 40U; }
};

struct GroupBounds {
  Integers<const byte> bounds;
  Integers<const byte> used;
  i32 experts = 0;
  i32 alignment = 1;
  bool ends = false;
  i32 rows = 0;  // of the shortest array that the groups lie in
};

struct PermuteCall {
  u64* fault = nullptr;  // in host memory
  Input rows;
  Output out;
  i32 row_bytes = 0;

  FERRY_HD void report(Fault::Kind kind, i32 expert, i64 value, i64 limit) const {
    store_relaxed(*fault, Fault::of(kind, expert, value, limit).word);
  }
};

struct GroupedCall : PermuteCall {
  GroupBounds groups;
  Input scales;
  ScaleOutput out_scales;
  i32 scale_count = 0;
  i32 scale_size = 0;
};

// With no tokens, it only labels.
struct ScatterCall : GroupedCall {
  Integers<const byte> ids;
  i32 tokens = 0;
  i32 picks = 1;
  i32 first_expert = 0;
  Integers<byte> places;
  Integers<byte> labels;
  i32 label_count = 0;
  Integers<byte> ends;
  Reuse reuse = Reuse::none;
};

struct SlabCall : GroupedCall {
  bool to_slabs = false;
  i32 slab_rows = 0;
  Integers<byte> counts;
  Input weights;
  Type type = Type::byte;
};

struct GatherCall : PermuteCall {
  i32 row_count = 0;
  Type type = Type::byte;
  i32 tokens = 0;
  i32 picks = 1;
  Integers<const byte> places;
  Integers<const byte> ids;
  Input weights;
  Input addends;
  float factor = 1;
};

inline i32 table_bytes(const GroupedCall& call) {
  return round_up((3 * call.groups.experts + 1) * i32{sizeof(i32)}, 128);
}
inline i32 table_bytes(const GatherCall& /*call*/) { return 0; }

// What an agent needs besides a buffer.
struct AgentNeeds {
  i32 terms;
  i32 note_bytes;
};

inline AgentNeeds needs_of(const ScatterCall& call) { return {0, call.picks * i32{sizeof(i32)}}; }
inline AgentNeeds needs_of(const SlabCall& /*call*/) { return {0, 0}; }
inline AgentNeeds needs_of(const GatherCall& call) { return {call.addends ? 2 * call.picks : call.picks, 0}; }

}  // namespace ferry::core
