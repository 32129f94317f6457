// The two kinds of memory that a GPU shares with its peers.
#pragma once

#include <vector>

#include "backend/host_region.hpp"
#include "cuda/driver.hpp"

namespace ferry::gpu {

// The GPU's own, through the virtual-memory API. Growing it waits for no kernel, unlike `cudaFree`.
class DeviceRegion final : public backend::Region {
 public:
  // The first of `ordinals` holds what `back` makes, and all of them get access.
  DeviceRegion(const Driver& driver, std::size_t capacity, std::vector<i32> ordinals);
  ~DeviceRegion() override;

  [[nodiscard]] byte* base() const override;
  os::Descriptor back(std::size_t offset, std::size_t bytes) override;
  void adopt(std::size_t offset, std::size_t bytes, const os::Descriptor& memory) override;

 private:
  struct Mapping {
    std::size_t offset;
    std::size_t bytes;
  };

  void map(Mapping mapping, CUmemGenericAllocationHandle handle);

  Driver driver_;
  std::size_t capacity_;
  std::vector<i32> ordinals_;
  CUdeviceptr base_ = 0;
  std::vector<Mapping> mappings_;
};

// The host's, pinned and mapped into the GPU at the same address.
class PinnedRegion final : public backend::HostRegion {
 public:
  PinnedRegion(std::size_t capacity, i32 ordinal) : HostRegion(capacity), ordinal_(ordinal) {}
  ~PinnedRegion() override;

  void adopt(std::size_t offset, std::size_t bytes, const os::Descriptor& memory) override;

 private:
  i32 ordinal_;
  std::vector<void*> pinned_;
};

}  // namespace ferry::gpu
