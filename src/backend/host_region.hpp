// A region of host memory. Pages are taken when they are first touched, and start as zeros.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include "backend/region.hpp"

namespace ferry::backend {

class HostRegion : public Region {
 public:
  explicit HostRegion(std::size_t capacity)
      : capacity_(capacity),
        base_(::mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (base_ == MAP_FAILED) os::throw_errno("reserve " + std::to_string(capacity) + " bytes of addresses");
  }
  ~HostRegion() override { ::munmap(base_, capacity_); }

  [[nodiscard]] byte* base() const override { return static_cast<byte*>(base_); }

  os::Descriptor back(std::size_t offset, std::size_t bytes) override {
    os::Descriptor memory(::memfd_create("ferry", MFD_CLOEXEC), "create shared memory");
    if (::ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0) os::throw_errno("size shared memory");
    adopt(offset, bytes, memory);
    return memory;
  }

  void adopt(std::size_t offset, std::size_t bytes, const os::Descriptor& memory) override {
    if (::mmap(base() + offset, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory.get(), 0) ==
        MAP_FAILED) {
      os::throw_errno("map " + std::to_string(bytes) + " bytes of shared memory");
    }
  }

 private:
  std::size_t capacity_;
  void* base_;
};

}  // namespace ferry::backend
