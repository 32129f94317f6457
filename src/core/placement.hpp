// Which rank holds which expert.
//
// Past this file experts go by their *seat*: their place when all are listed rank by rank. Without a table,
// an expert's seat is its id.
#pragma once

#include "core/portable.hpp"

namespace ferry::core {

struct Home {
  i16 seat;
  i16 rank;
};

class Seating {
 public:
  Seating() = default;

  // `homes` has an entry an expert, and `first_seats` one more than there are ranks. Both may be null.
  Seating(i32 experts, i32 ranks, const Home* homes = nullptr, const i32* first_seats = nullptr)
      : share_(experts / ranks), larger_(experts % ranks), homes_(homes), first_seats_(first_seats) {}

  [[nodiscard]] FERRY_HD i32 first_seat(i32 rank) const {
    if (first_seats_ != nullptr) return first_seats_[rank];
    return rank * share_ + (rank < larger_ ? rank : larger_);
  }

  [[nodiscard]] FERRY_HD Home home(i32 expert) const {
    if (homes_ != nullptr) return homes_[expert];
    const bool on_larger = expert < larger_ * (share_ + 1);
    const u32 rank =
        static_cast<u32>(on_larger ? expert : expert - larger_) / (share_ + (on_larger ? 1U : 0U));
    return {static_cast<i16>(expert), static_cast<i16>(rank)};
  }

  // The same as `home(expert).rank == rank`, without a division.
  [[nodiscard]] FERRY_HD bool holds(i32 rank, i32 expert) const {
    if (homes_ != nullptr) return homes_[expert].rank == rank;
    return expert >= first_seat(rank) && expert < first_seat(rank + 1);
  }

 private:
  i32 share_ = 0;
  i32 larger_ = 0;  // this many ranks hold one expert more
  const Home* homes_ = nullptr;
  const i32* first_seats_ = nullptr;
};

}  // namespace ferry::core
