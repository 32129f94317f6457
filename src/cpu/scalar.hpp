// The sum one element at a time: for the ends of rows, and for CPUs whose vectors have no fused multiply-add.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "cpu/sum.hpp"

namespace ferry::cpu {

inline constexpr u32 kCanonicalNan = 0x7fff'ffff;

inline float from_float16(u32 bits) {
  const u32 sign = (bits & 0x8000U) << 16U;
  const u32 magnitude = (bits & 0x7fffU) << 13U;
  if (magnitude >= 0x0f80'0000) return std::bit_cast<float>(sign | 0x7f80'0000U | magnitude);
  // Scaling moves the exponent's bias, and normalizes subnormals on the way.
  return std::bit_cast<float>(sign | magnitude) * 0x1p112F;
}

inline u16 to_float16(float value) {
  const u32 sign = std::bit_cast<u32>(value) >> 16U & 0x8000U;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520.0F) return static_cast<u16>(sign | 0x7c00U);
  // The last place of 0.5 is a subnormal's, so the addition does the rounding.
  if (magnitude < 0x1p-14F) return static_cast<u16>(sign | (std::bit_cast<u32>(magnitude + 0.5F) & 0x7ffU));
  const u32 bits = std::bit_cast<u32>(magnitude) - (112U << 23U);
  return static_cast<u16>(sign | (bits + 0xfffU + (bits >> 13U & 1U)) >> 13U);
}

template <Type type>
using Word = std::conditional_t<type == Type::float32, u32, u16>;

template <Type type>
float decode(const byte* row, i32 index) {
  Word<type> word;
  std::memcpy(&word, row + index * sizeof word, sizeof word);
  if constexpr (type == Type::float16) return from_float16(word);
  return std::bit_cast<float>(u32{word} << (type == Type::bfloat16 ? 16U : 0U));
}

template <Type type>
Word<type> encode(float value) {
  const u32 bits = std::bit_cast<u32>(value);
  if (std::isnan(value))
    return static_cast<Word<type>>(type == Type::float32 ? kCanonicalNan : kCanonicalNan >> 16U);
  if constexpr (type == Type::float16) return to_float16(value);
  return static_cast<Word<type>>(type == Type::float32 ? bits : (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U);
}

template <Type type>
void sum_scalars(std::span<const core::Term> terms, byte* out, i32 first, i32 end, float factor) {
  for (i32 i = first; i < end; ++i) {
    float total = 0;
    for (const core::Term& term : terms) total = std::fma(term.weight, decode<type>(term.row, i), total);
    const Word<type> word = encode<type>(total * factor);
    std::memcpy(out + i * sizeof word, &word, sizeof word);
  }
}

}  // namespace ferry::cpu
