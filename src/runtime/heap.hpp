// Hands out parts of a region, which it extends as it must.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "backend/backend.hpp"

namespace ferry::runtime {

class Heap : public std::enable_shared_from_this<Heap> {
 public:
  using Timeline = std::shared_ptr<backend::Timeline>;
  using OnGrowth = std::function<void(std::size_t offset, std::size_t bytes, const os::Descriptor& memory)>;

  Heap(std::shared_ptr<backend::Region> region, std::size_t capacity)
      : region_(std::move(region)), capacity_(capacity) {}

  // Null if the region is full. The result keeps the heap alive. Once freed it serves `timeline` alone until
  // that ends, since work on it may still be pending there.
  std::shared_ptr<void> allocate(std::size_t bytes, const Timeline& timeline,
                                 const OnGrowth& on_growth = nullptr);

  // With the device idle: what was freed may serve any timeline, unless a graph still holds it.
  void reclaim();

  [[nodiscard]] byte* base() const { return region_->base(); }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] std::size_t mapped() const;
  [[nodiscard]] std::size_t used() const;

 private:
  struct Gap {
    std::size_t bytes;
    Timeline timeline;  // null: anyone may take it
  };
  struct Run {
    std::size_t offset;
    std::size_t bytes;
  };

  // The first run of gaps that holds `bytes` for `timeline`, or else the shorter one at the mapped end.
  [[nodiscard]] Run find(std::size_t bytes, const Timeline& timeline) const;
  void take(Run run);
  void give_back(std::size_t offset, Gap gap);

  std::shared_ptr<backend::Region> region_;
  std::size_t capacity_;
  mutable std::mutex mutex_;
  std::map<std::size_t, Gap> gaps_;
  std::size_t mapped_ = 0;
  std::size_t used_ = 0;
};

}  // namespace ferry::runtime
