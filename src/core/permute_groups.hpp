// Where each expert's rows lie, as a crew of a permute works it out for itself.
#pragma once

#include "core/permute_call.hpp"

namespace ferry::core {

class GroupTable {
 public:
  FERRY_HD GroupTable(byte* memory, const GroupedCall& call)
      : call_(call), experts_(call.groups.experts), starts_(reinterpret_cast<i32*>(memory)) {}

  [[nodiscard]] FERRY_HD i32 start(i32 expert) const { return starts_[expert]; }
  // The rows of a group that are in use, and that lie inside the arrays.
  [[nodiscard]] FERRY_HD i32& room(i32 expert) const { return starts_[experts_ + 1 + expert]; }
  // A counter for the crew's own use.
  [[nodiscard]] FERRY_HD i32& seen(i32 expert) const { return starts_[2 * experts_ + 1 + expert]; }

  // Between barriers of its own. Whatever the bounds hold, no group reaches outside the arrays.
  template <class Crew>
  FERRY_HD void read(Crew& crew) const {
    const GroupBounds& groups = call_.groups;
    for (const i32 expert : by_thread(crew, experts_ + 1)) {
      const i32 rows = expert < experts_ ? rows_of(expert) : 0;
      starts_[expert] = round_up(rows, groups.alignment);
      if (expert < experts_)
        room(expert) = groups.used ? std::min(rows, clamped(groups.used.get(expert))) : rows;
    }
    crew.scan(starts_, experts_ + 1);
    for (const i32 expert : by_thread(crew, experts_)) {
      // A sum that has wrapped comes after a group that is reported.
      const i32 left = start(expert) < 0 ? 0 : std::max(groups.rows - start(expert), 0);
      if (room(expert) > left)
        call_.report(Fault::small_array, expert, i64{start(expert)} + room(expert), groups.rows);
      room(expert) = std::min(room(expert), left);
    }
    crew.sync();
  }

  // The last expert that starts at or before `row`. L: the row lies past every group and its padding.
  [[nodiscard]] FERRY_HD i32 expert_at(i32 row) const {
    i32 low = 0;
    for (i32 high = experts_; low < high;) {
      const i32 middle = (low + high + 1) / 2;
      if (static_cast<u32>(start(middle)) <= static_cast<u32>(row)) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

 private:
  FERRY_HD static i32 clamped(i64 rows) {
    return static_cast<i32>(std::clamp<i64>(rows, 0, kMaxPermuteRows + 1));
  }

  [[nodiscard]] FERRY_HD i32 rows_of(i32 expert) const {
    const GroupBounds& groups = call_.groups;
    const i32 first =
        groups.ends && expert > 0 ? round_up(clamped(groups.bounds.get(expert - 1)), groups.alignment) : 0;
    const i64 bound = groups.bounds.get(expert);
    if (bound < first) call_.report(Fault::bad_bounds, expert, 0, first);
    return bound < first ? 0 : clamped(bound - first);
  }

  const GroupedCall& call_;
  i32 experts_;
  i32* starts_;
};

}  // namespace ferry::core
