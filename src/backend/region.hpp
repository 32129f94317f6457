// A range of addresses that gets its memory piece by piece.
#pragma once

#include "core/portable.hpp"
#include "os/descriptor.hpp"

namespace ferry::backend {

// Every offset and size is a multiple of this: the granularity of a GPU's virtual memory.
inline constexpr std::size_t kGranule = std::size_t{2} << 20;

class Region {
 public:
  Region() = default;
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  virtual ~Region() = default;

  [[nodiscard]] virtual byte* base() const = 0;

  // Puts new memory behind a part of the range. Another process can map it from the descriptor.
  virtual os::Descriptor back(std::size_t offset, std::size_t bytes) = 0;
  // Maps what another process's `back` made. The mapping outlives that process.
  virtual void adopt(std::size_t offset, std::size_t bytes, const os::Descriptor& memory) = 0;
};

}  // namespace ferry::backend
