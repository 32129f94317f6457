#include "core/divisor.hpp"

#include <gtest/gtest.h>

#include "harness/numbers.hpp"

namespace ferry::core {
namespace {

void expect_to_divide(u32 number, u32 by) {
  const auto [quotient, remainder] = Divisor(by).divide(number);
  EXPECT_EQ(quotient, number / by) << number << " by " << by;
  EXPECT_EQ(remainder, number % by) << number << " by " << by;
}

TEST(Divisor, DividesAsTheOperatorsDo) {
  for (const u32 by : {1U, 2U, 3U, 1U << 16U, 1U << 31U, (1U << 31U) + 1, UINT32_MAX}) {
    for (const u32 number : {0U, 1U, by - 1, by, by + 1, UINT32_MAX - 1, UINT32_MAX})
      expect_to_divide(number, by);
  }
  for (i64 seed = 0; seed < 10'000; ++seed) {
    const u32 by = 1 + harness::Dice(seed).size(31);
    const auto number = static_cast<u32>(harness::hash({seed}));
    // The first guess is short around the multiples.
    for (const u32 near : {number, number / by * by, number / by * by - 1}) expect_to_divide(near, by);
  }
}

TEST(Divisor, RoundsUpToItsMultiples) {
  for (const i32 unit : {1, 3, 128}) {
    for (const i32 number : {0, 1, unit, unit + 1, 1 << 30})
      EXPECT_EQ(Divisor(unit).round_up(number), round_up(number, unit));
  }
}

}  // namespace
}  // namespace ferry::core
