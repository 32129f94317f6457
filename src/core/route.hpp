// The opaque arrays of a route, and the reading of the caller's picks into them.
#pragma once

#include "core/matrix.hpp"
#include "core/placement.hpp"
#include "ferry/array.hpp"

namespace ferry::core {

// One entry of a route's plan. The three ordinals are prefix sums over this rank's picks, in their order.
struct alignas(16) Pick {
  i16 seat = -1;  // -1: no expert
  u16 rank : 15 = 0;
  u16 last : 1 = 0;   // no later pick of the token is on this rank, so this one stands for the token there
  i32 in_expert = 0;  // earlier picks of the same expert
  i32 in_rank = 0;    // earlier picks on the same rank
  union {
    i32 token_in_rank = 0;  // in a plan: earlier tokens that go to the same rank
    float weight;           // on the wire, where the message's number tells the above
  };

  [[nodiscard]] FERRY_HD bool valid() const { return seat >= 0; }
};
static_assert(sizeof(Pick) == 16);

// The columns of `Route::origins`.
inline constexpr i32 kSourceToken = 0;
inline constexpr i32 kFirstInRank = 1;
inline constexpr i32 kFirstRow = 2;

// What one rank sends in a dispatch. Every rank learns every other's.
struct Counts {
  i32* words;
  i32 ranks;

  FERRY_HD static constexpr i32 size(i32 ranks, i32 experts) { return 2 * ranks + experts; }

  [[nodiscard]] FERRY_HD i32& tokens_to(i32 rank) const { return words[rank]; }
  [[nodiscard]] FERRY_HD i32& picks_to(i32 rank) const { return words[ranks + rank]; }
  [[nodiscard]] FERRY_HD i32& picks_of(i32 seat) const { return words[2 * ranks + seat]; }
  // These follow, in a group that relays. A gateway alone learns its own, from the header.
  [[nodiscard]] FERRY_HD i32& tokens_via(i32 gateway, i32 experts) const {
    return picks_of(experts + gateway);
  }

  // Counts `pick` and gives it its ordinals. Call it for one pick after another.
  FERRY_HD void number(Pick& pick) const {
    pick.in_expert = picks_of(pick.seat)++;
    pick.in_rank = picks_to(pick.rank)++;
    pick.token_in_rank = tokens_to(pick.rank);
    tokens_to(pick.rank) += pick.last;
  }
};

// A route's counts.
struct Ledger {
  struct Entry {
    i32 tokens_from;
    i32 picks_from;
    i32 first_here;   // the tokens that this rank received from lower ranks than the peer
    i32 first_there;  // the tokens that the peer received from lower ranks than this one

    // In the last rank's entry: all that this rank received.
    [[nodiscard]] FERRY_HD i64 end_here() const { return i64{first_here} + tokens_from; }
  };
  static constexpr i32 kEntryWords = sizeof(Entry) / sizeof(i32);

  i32* words = nullptr;
  i32 ranks = 0;

  static constexpr i64 size(i32 ranks, i32 experts, i32 local_experts) {
    return kEntryWords * ranks + 3 + Counts::size(ranks, experts) + i64{ranks} * (local_experts + 1);
  }

  [[nodiscard]] FERRY_HD Entry& peer(i32 rank) const { return reinterpret_cast<Entry*>(words)[rank]; }
  // Names the dispatch that made the route, alike on every rank. 0: that dispatch failed.
  [[nodiscard]] FERRY_HD i32& stamp() const { return words[i64{kEntryWords} * ranks]; }
  // `LaneState::era` at that dispatch.
  [[nodiscard]] FERRY_HD i32& era() const { return (&stamp())[1]; }
  // `Map::name` at that dispatch.
  [[nodiscard]] FERRY_HD i32& map() const { return (&stamp())[2]; }
  [[nodiscard]] FERRY_HD Counts sent() const { return {&stamp() + 3, ranks}; }
  // Kept by a group that masks: the picks of each local expert by one rank, which may not be there to say
  // them again.
  [[nodiscard]] FERRY_HD i32* picks_from(i32 rank, i32 experts, i32 local_experts) const {
    return sent().words + Counts::size(ranks, experts) + i64{rank} * local_experts;
  }
};

// Where the parts of `Route::table` start, in words. The rank ends come first, and the plan last.
struct TableLayout {
  TableLayout(i32 ranks, i32 experts, i32 local_experts, i64 picks)
      : expert_counts(round_up(ranks, 4)),
        expert_ends(expert_counts + round_up(local_experts, 4)),
        ledger(expert_ends + round_up(local_experts, 4)),
        crossings(ledger + round_up<i64>(Ledger::size(ranks, experts, local_experts), 4)),
        plan(crossings + round_up<i64>(picks, 4)),
        words(plan + picks * i64{sizeof(Pick) / sizeof(i32)}) {}

  i64 expert_counts, expert_ends, ledger, crossings, plan, words;
};

// The caller's expert ids, or its mask of ranks: there, column r picks the one expert of rank r.
struct PickReader {
  Input ids;
  Type type = Type::int32;
  i32 picks = 0;
  i32 experts = 0;
  Seating seating;

  [[nodiscard]] FERRY_HD bool is_mask() const { return !FERRY_IS_LEAN && type == Type::byte; }

  [[nodiscard]] FERRY_HD i64 id(i32 token, i32 k) const {
    if (is_mask()) return ids.at<u8>(token, k) != 0 ? k : -1;
    return Integers<const byte>{ids, type == Type::int64}.get(token, k);
  }

  [[nodiscard]] FERRY_HD bool is_expert(i64 id) const { return id >= 0 && id < experts; }
  [[nodiscard]] FERRY_HD bool is_bad(i64 id) const { return id != -1 && !is_expert(id); }

  // A pick's seat and rank. A bad id reads as no expert.
  [[nodiscard]] FERRY_HD Pick locate(i64 id) const {
    if (!is_expert(id)) return {};
    const Home home = seating.home(static_cast<i32>(id));
    return {.seat = home.seat, .rank = static_cast<u16>(home.rank)};
  }

  // Whether any of a token's picks, from number `first` on, lies on `rank`.
  [[nodiscard]] FERRY_HD bool reaches(i32 rank, i32 token, i32 first) const {
    bool found = false;
    for (const i32 k : Indices(first, picks, 1)) {
      const i64 other = id(token, k);
      found |= is_expert(other) && seating.home(static_cast<i32>(other)).rank == rank;
    }
    return found;
  }
};

// What planning returns when it found no bad id; otherwise it returns the first one's `token * K + k`.
inline constexpr i32 kNoBadPick = INT32_MAX;

}  // namespace ferry::core
