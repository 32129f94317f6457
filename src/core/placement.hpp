// Which rank holds which expert.
//
// Past this file experts go by their *seat*: their place when all are listed rank by rank. Without a table,
// an expert's seat is its id.
#pragma once

#include "core/divisor.hpp"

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
      : share_(experts / ranks),
        larger_share_(experts / ranks + 1),
        larger_(experts % ranks),
        homes_(homes),
        first_seats_(first_seats) {}

  // Every rank has as many experts, in the order of their ids.
  [[nodiscard]] bool is_even() const { return !has_table() && larger_ == 0; }

  [[nodiscard]] FERRY_HD i32 first_seat(i32 rank) const {
    if (has_table()) return first_seats_[rank];
    return rank * static_cast<i32>(share_.value()) + (rank < larger() ? rank : larger());
  }

  [[nodiscard]] FERRY_HD Home home(i32 expert) const {
    if (has_table()) return homes_[expert];
    const bool on_larger = static_cast<u32>(expert) < larger() * larger_share_.value();
    const u32 rank = (on_larger ? larger_share_.divide(expert) : share_.divide(expert - larger())).quotient;
    return {static_cast<i16>(expert), static_cast<i16>(rank)};
  }

 private:
  [[nodiscard]] FERRY_HD bool has_table() const { return !FERRY_IS_LEAN && first_seats_ != nullptr; }
  [[nodiscard]] FERRY_HD i32 larger() const { return FERRY_IS_LEAN ? 0 : larger_; }

  Divisor share_;
  Divisor larger_share_;
  i32 larger_ = 0;  // this many ranks hold one expert more
  const Home* homes_ = nullptr;
  const i32* first_seats_ = nullptr;
};

}  // namespace ferry::core
