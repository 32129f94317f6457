// A number that the host knows and the kernels divide by.
#pragma once

#include "core/portable.hpp"

namespace ferry::core {

// A GPU has no instruction that divides, and takes twenty in its place. With the reciprocal it takes five.
class Divisor {
 public:
  struct Parts {
    u32 quotient;
    u32 remainder;
  };

  Divisor() = default;
  // 0 may be held, but not divided by.
  explicit constexpr Divisor(u32 value) : value_(value), reciprocal_(value == 0 ? 0 : UINT32_MAX / value) {}

  [[nodiscard]] FERRY_HD constexpr u32 value() const { return value_; }

  // The reciprocal is rounded down, which leaves the first guess at most one short.
  [[nodiscard]] FERRY_HD constexpr Parts divide(u32 number) const {
    const auto guess = static_cast<u32>(u64{number} * reciprocal_ >> 32U);
    const u32 left = number - guess * value_;
    return left < value_ ? Parts{guess, left} : Parts{guess + 1, left - value_};
  }

  [[nodiscard]] FERRY_HD constexpr i32 round_up(i32 number) const {
    return static_cast<i32>(divide(number + value_ - 1).quotient * value_);
  }

 private:
  u32 value_ = 0;
  u32 reciprocal_ = 0;
};

}  // namespace ferry::core
