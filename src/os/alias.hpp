// A second address for shared memory, which can be cut off from it while someone still writes there.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <span>

#include "os/descriptor.hpp"

namespace ferry::os {

class Alias {
 public:
  explicit Alias(std::span<std::byte> memory)
      : skipped_(reinterpret_cast<std::uintptr_t>(memory.data()) % ::sysconf(_SC_PAGESIZE)),
        bytes_(skipped_ + memory.size()),
        start_(::mremap(memory.data() - skipped_, 0, bytes_, MREMAP_MAYMOVE)) {
    if (start_ == MAP_FAILED) throw_errno("map shared memory a second time");
  }
  Alias(const Alias&) = delete;
  Alias& operator=(const Alias&) = delete;
  ~Alias() { ::munmap(start_, bytes_); }

  [[nodiscard]] std::span<std::byte> memory() const {
    return std::span(static_cast<std::byte*>(start_), bytes_).subspan(skipped_);
  }

  // From now on, writes land on pages that no one reads.
  void cut_off() {
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    if (::mmap(start_, bytes_, PROT_READ | PROT_WRITE, kFlags, -1, 0) == MAP_FAILED)
      throw_errno("cut an address off from shared memory");
  }

 private:
  std::size_t skipped_;
  std::size_t bytes_;
  void* start_;
};

}  // namespace ferry::os
