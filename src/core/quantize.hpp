// The arithmetic of the quantizers, apart from the casts. Both back ends give the same bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>

#include "core/header.hpp"

namespace ferry::core {

// The elements that share a scale.
inline constexpr i32 kScaleGroup = 128;

// The elements that one 4-byte word of scales covers.
FERRY_HD constexpr i32 elements_a_scale_word(Quantizer quantizer) {
  return quantizer == Quantizer::fp8_ue8m0 ? 4 * kScaleGroup : kScaleGroup;
}

// A piece of a row to cast to one byte an element.
struct Cast {
  i32 elements;
  Type type;
  Quantizer quantizer;
  byte* scales;  // in the note

  // Whole words of scales are written, so there may be groups with no element.
  [[nodiscard]] FERRY_HD i32 groups() const {
    return round_up(elements, elements_a_scale_word(quantizer)) / kScaleGroup;
  }
};

class GroupScale {
 public:
  // `largest` leaves NaN out. The floor gives a group of zeros a finite scale, and the cap does so for
  // infinity.
  FERRY_HD GroupScale(float largest, Quantizer quantizer) : quantizer_(quantizer) {
    constexpr float kFloor = 1e-4F;
    constexpr float kLargestFp8 = 448;
    largest = std::clamp(largest, kFloor, FLT_MAX);
    scale_ = std::bit_cast<u32>(largest * (1 / kLargestFp8));
    if (quantizer == Quantizer::fp8) {
      factor_ = kLargestFp8 / largest;
    } else {
      scale_ = (scale_ + kMantissa) & ~kMantissa;
      factor_ = std::bit_cast<float>((254U << 23U) - scale_);
    }
  }

  // What the elements are multiplied by.
  [[nodiscard]] FERRY_HD float factor() const { return factor_; }

  FERRY_HD void write(byte* scales, i32 group) const {
    if (quantizer_ == Quantizer::fp8_ue8m0) {
      scales[group] = static_cast<byte>(scale_ >> 23U);
    } else {
      reinterpret_cast<u32*>(scales)[group] = scale_;
    }
  }

 private:
  static constexpr u32 kMantissa = 0x7f'ffff;

  Quantizer quantizer_;
  u32 scale_;
  float factor_;
};

}  // namespace ferry::core
