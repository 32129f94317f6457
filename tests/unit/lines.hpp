#pragma once

#include <vector>

#include "cpu/copy.hpp"

namespace ferry::cpu {

// Zeros that start a line.
class Lines {
 public:
  explicit Lines(std::size_t bytes) : lines_(ceil_div<std::size_t>(bytes, kCacheLine)) {}
  byte* data() { return reinterpret_cast<byte*>(lines_.data()); }

 private:
  struct alignas(kCacheLine) Line {
    byte bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

}  // namespace ferry::cpu
