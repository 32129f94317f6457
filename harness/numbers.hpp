// Floating-point formats and seeded noise, for the reference.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <initializer_list>

#include "ferry/array.hpp"

namespace ferry::harness {

// SplitMix64 over the words.
inline std::uint64_t hash(std::initializer_list<std::int64_t> words) {
  std::uint64_t state = 0;
  for (const std::int64_t word : words) {
    state += static_cast<std::uint64_t>(word) + 0x9e37'79b9'7f4a'7c15;
    state = (state ^ state >> 30U) * 0xbf58'476d'1ce4'e5b9;
    state = (state ^ state >> 27U) * 0x94d0'49bb'1331'11eb;
    state ^= state >> 31U;
  }
  return state;
}

// Strictly between 0 and 1.
inline float unit(std::uint64_t noise) { return (static_cast<float>(noise >> 41U) + 0.5F) * 0x1p-23F; }

// A series of draws that follows from its seed.
class Dice {
 public:
  explicit Dice(std::int64_t seed) : seed_(seed) {}
  int below(int end) { return static_cast<int>(hash({seed_, ++rolls_}) % end); }
  // Below 2 to the power of `below(octaves)`, so that small sizes come up often.
  int size(int octaves) { return below(1 << below(octaves)); }
  bool chance() { return below(2) == 0; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return std::data(choices)[below(static_cast<int>(choices.size()))];
  }

 private:
  std::int64_t seed_;
  std::int64_t rolls_ = 0;
};

inline float value_of(std::uint32_t bits, Type type) {
  if (type == Type::float16) return std::bit_cast<_Float16>(static_cast<std::uint16_t>(bits));
  return std::bit_cast<float>(type == Type::bfloat16 ? bits << 16U : bits);
}

// Rounds to nearest even. Ferry's NaN is the positive one with every bit set.
inline std::uint32_t bits_of(float value, Type type) {
  if (std::isnan(value)) return type == Type::float32 ? 0x7fff'ffff : 0x7fff;
  if (type == Type::float16) return std::bit_cast<std::uint16_t>(static_cast<_Float16>(value));
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (type == Type::float32) return bits;
  const std::uint32_t kept = bits >> 16U;
  const std::uint32_t dropped = bits & 0xffffU;
  return kept + static_cast<std::uint32_t>(dropped + kept % 2 > 0x8000);
}

inline float rounded(float value, Type type) { return value_of(bits_of(value, type), type); }

}  // namespace ferry::harness
