// The memory of outputs: the peer-visible pool while it has room, and this rank's own after that.
#pragma once

#include "runtime/fabric.hpp"
#include "runtime/heap.hpp"

namespace ferry::runtime {

using Log = std::function<void(std::string_view)>;

class Pool {
 public:
  Pool(backend::Backend& backend, Fabric& fabric, std::size_t capacity, Log log);

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes, const Heap::Timeline& timeline);

  // Where every peer sees these bytes in this rank's pool, or `Offer::kStaged` if one does not.
  [[nodiscard]] i64 offset_of(const void* data, std::size_t bytes) const;

  // After a timeout a late peer may still write where it was told to, so nothing there may be handed out.
  void quarantine(bool on) { quarantined_ = on; }

  // See `Heap::reclaim`.
  void reclaim();

  void report(MemoryUse& use) const;

 private:
  std::shared_ptr<void> allocate_elsewhere(std::size_t bytes, const Heap::Timeline& timeline);

  backend::Backend& backend_;
  Courier& courier_;
  Log log_;
  std::shared_ptr<Heap> shared_;
  std::atomic<bool> quarantined_ = false;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Heap>> overflow_;
};

}  // namespace ferry::runtime
