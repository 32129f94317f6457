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

  FERRY_HD void report(Fault::Kind kind, i32 expert, i64 value, i64 limit) const {
    store_relaxed(*fault, Fault::of(kind, expert, value, limit).word);
  }

  // A group's rows. Their start is known only where the bounds are ends. Bad bounds give no rows.
  [[nodiscard]] FERRY_HD Format::Span extent_of(const GroupBounds& groups, i32 expert) const {
    const i64 bound = groups.bounds.get(expert);
    const i32 first =
        groups.ends && expert > 0 ? round_up(clamped(groups.bounds.get(expert - 1)), groups.alignment) : 0;
    if (bound < first) report(Fault::bad_bounds, expert, 0, first);
    return {first, bound < first ? 0 : clamped(bound - first)};
  }

  FERRY_HD static i32 clamped(i64 rows) {
    return static_cast<i32>(std::clamp<i64>(rows, 0, kMaxPermuteRows + 1));
  }
};

// A rank's picks, in a dense array.
struct LocalPicks {
  Integers<const byte> ids;  // one row of them all
  i32 tokens = 0;
  i32 picks = 1;
  i32 first_expert = 0;
  i32 experts = 0;

  [[nodiscard]] FERRY_HD i32 count() const { return tokens * picks; }
  // -1 for none, or another rank's.
  [[nodiscard]] FERRY_HD i32 expert_of(i64 id) const {
    const u64 expert = static_cast<u64>(id) - first_expert;
    return expert < static_cast<u64>(experts) ? static_cast<i32>(expert) : -1;
  }
  [[nodiscard]] FERRY_HD i32 expert_at(i32 index) const { return expert_of(ids.get(0, index)); }
};

// The first half of a scatter. With no tokens, it only labels.
struct PlaceCall : PermuteCall {
  LocalPicks picks;
  GroupBounds groups;
  Integers<byte> places;
  Integers<byte> labels;
  i32 label_count = 0;
  Integers<byte> ends;
  // If set, a `TallyCall` has left each stretch's count of each expert here.
  i32* tallies = nullptr;
};

// Comes before a `PlaceCall`, on the same grid.
struct TallyCall : PlaceCall {};

inline constexpr i32 kMaxStretches = 128;

inline i32 table_bytes(const PlaceCall& call) { return (3 * call.groups.experts + 1) * i32{sizeof(i32)}; }

// The calls that move rows. Each has `items` of work that depend on no other, and so do the pieces of an
// item.
struct RowCall : PermuteCall {
  Input rows;
  Output out;
  i32 items = 0;
  i32 row_bytes = 0;
};

struct ScaleCopy {
  Input from;
  ScaleOutput to;
  i32 count = 0;
  i32 size = 0;
};

// An item is a token. A back end runs `place` first.
struct ScatterCall : RowCall {
  PlaceCall place;
  ScaleCopy scales;
};

// An item is every `sharers`-th row of one expert.
struct SlabCall : RowCall {
  GroupBounds groups;
  bool to_slabs = false;
  i32 slab_rows = 0;
  i32 sharers = 1;
  ScaleCopy scales;
  Integers<byte> counts;
  Input weights;
  Type type = Type::byte;
};

// An item is a token.
struct GatherCall : RowCall {
  i32 row_count = 0;
  i32 picks = 1;
  float factor = 1;
  Type type = Type::byte;
  Integers<const byte> places;
  Integers<const byte> ids;
  Input weights;
  Input addends;
};

// The length of the list that a porter keeps.
FERRY_HD i32 terms_of(const ScatterCall& call) { return call.place.picks.picks; }
FERRY_HD i32 terms_of(const SlabCall& /*call*/) { return 0; }
FERRY_HD i32 terms_of(const GatherCall& call) { return call.addends ? 2 * call.picks : call.picks; }

}  // namespace ferry::core
