// A quantizer's cast of one piece, with the bits that the GPU gives.
#pragma once

#include <algorithm>

#include "core/quantize.hpp"
#include "cpu/scalar.hpp"

namespace ferry::cpu {

template <Type type>
float largest_as(const byte* from, i32 first, i32 end) {
  float largest = 0;
  // A NaN compares false, and is passed over.
  for (i32 i = first; i < end; ++i) largest = std::max(largest, std::fabs(decode<type>(from, i)));
  return largest;
}

template <Type type>
void cast_group(const core::Cast& cast, const byte* from, byte* to, i32 first, i32 end, float factor) {
  const auto scaled = [&](i32 i) { return decode<type>(from, i) * factor; };
  if (cast.how.kind != Quantizer::nvfp4) {
    for (i32 i = first; i < end; ++i) to[i] = static_cast<byte>(core::E4m3::encode(scaled(i)));
    return;
  }
  for (i32 i = first; i < end; i += 2) {
    const u32 second = i + 1 < end ? core::E2m1::encode(scaled(i + 1)) : 0;
    to[i / 2] = static_cast<byte>(core::E2m1::encode(scaled(i)) | second << 4U);
  }
}

template <Type type>
void cast_as(const core::Cast& cast, const byte* from, byte* to) {
  if (cast.how.group == 0) {
    const core::GroupScale scale(cast.largest, cast);
    scale.write_word(cast.scales, 0);
    return cast_group<type>(cast, from, to, 0, cast.elements, scale.factor());
  }
  for (i32 group = 0; group < cast.groups(); ++group) {
    const i32 first = group * cast.how.group;
    const i32 end = std::min(first + cast.how.group, cast.elements);
    const core::GroupScale scale(largest_as<type>(from, first, end), cast);
    scale.write(cast.scales, group);
    cast_group<type>(cast, from, to, first, end, scale.factor());
  }
}

inline float largest_in(const byte* from, i32 elements, Type type) {
  return core::with_float(type, [&]<Type kType>() { return largest_as<kType>(from, 0, elements); });
}

inline void cast_piece(const core::Cast& cast, const byte* from, byte* to) {
  core::with_float(cast.type, [&]<Type kType>() { cast_as<kType>(cast, from, to); });
}

}  // namespace ferry::cpu
