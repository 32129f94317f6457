// A thread's working memory.
#pragma once

#include <vector>

#include "core/portable.hpp"

namespace ferry::cpu {

// It starts as zeros. The default alignment suits the protocol's structs.
template <std::size_t kAlignment = 16>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(std::size_t bytes) : blocks_(blocks_for(bytes)) {}
  void resize(std::size_t bytes) { blocks_.resize(blocks_for(bytes)); }
  byte* data() { return reinterpret_cast<byte*>(blocks_.data()); }

 private:
  struct alignas(kAlignment) Block {
    byte bytes[kAlignment];
  };
  static std::size_t blocks_for(std::size_t bytes) { return ceil_div(bytes, kAlignment); }

  std::vector<Block> blocks_;
};

}  // namespace ferry::cpu
