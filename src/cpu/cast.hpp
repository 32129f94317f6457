// A quantizer's cast of one piece, with the bits that the GPU gives.
#pragma once

#include <algorithm>
#include <array>

#include "core/quantize.hpp"
#include "cpu/scalar.hpp"

namespace ferry::cpu {

// Rounds to nearest even, and stops at 448. Every NaN comes out as the positive one.
inline byte to_e4m3(float value) {
  if (std::isnan(value)) return byte{0x7f};
  const u32 sign = std::bit_cast<u32>(value) >> 24U & 0x80U;
  const float magnitude = std::min(std::fabs(value), 448.0F);
  // The last place of 2^14 is a subnormal's, so the addition does the rounding.
  if (magnitude < 0x1p-6F) return static_cast<byte>(sign | (std::bit_cast<u32>(magnitude + 0x1p14F) & 0xfU));
  const u32 bits = std::bit_cast<u32>(magnitude) - (120U << 23U);
  return static_cast<byte>(sign | (bits + 0x7'ffffU + (bits >> 20U & 1U)) >> 20U);
}

template <Type type>
void cast_as(const core::Cast& cast, const byte* from, byte* to) {
  std::array<float, core::kScaleGroup> values{};
  for (i32 group = 0; group < cast.groups(); ++group) {
    const i32 first = group * core::kScaleGroup;
    const i32 count = std::min(core::kScaleGroup, cast.elements - first);
    float largest = 0;
    for (i32 i = 0; i < count; ++i) {
      values[i] = decode<type>(from, first + i);
      largest = std::max(largest, std::fabs(values[i]));  // a NaN compares false, and is passed over
    }
    const core::GroupScale scale(largest, cast.quantizer);
    scale.write(cast.scales, group);
    for (i32 i = 0; i < count; ++i) to[first + i] = to_e4m3(values[i] * scale.factor());
  }
}

inline void cast_piece(const core::Cast& cast, const byte* from, byte* to) {
  if (cast.type == Type::bfloat16) return cast_as<Type::bfloat16>(cast, from, to);
  if (cast.type == Type::float16) return cast_as<Type::float16>(cast, from, to);
  cast_as<Type::float32>(cast, from, to);
}

}  // namespace ferry::cpu
