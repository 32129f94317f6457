#include "runtime/pool.hpp"

namespace ferry::runtime {

Pool::Pool(backend::Backend& backend, Fabric& fabric, std::size_t capacity, Log log)
    : backend_(backend),
      courier_(fabric.courier()),
      log_(std::move(log)),
      shared_(fabric.pool() ? std::make_shared<Heap>(fabric.pool(), capacity) : nullptr) {}

std::shared_ptr<void> Pool::allocate(std::size_t bytes, const Heap::Timeline& timeline) {
  if (!shared_ || quarantined_) return allocate_elsewhere(bytes, timeline);
  const auto share = [this](std::size_t offset, std::size_t growth, const os::Descriptor& memory) {
    // Short, since a kernel that waits for this rank may be holding up the peer inside its driver.
    constexpr auto kPatience = std::chrono::seconds(2);
    if (const auto obstacle =
            courier_.share({Area::pool, offset, growth}, memory, os::Clock::now() + kPatience)) {
      log_(fmt::format("rows past byte {} of the pool are staged for now, as {}", offset, *obstacle));
    }
  };
  if (std::shared_ptr<void> memory = shared_->allocate(bytes, timeline, share)) return memory;
  return allocate_elsewhere(bytes, timeline);
}

std::shared_ptr<void> Pool::allocate_elsewhere(std::size_t bytes, const Heap::Timeline& timeline) {
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Heap>& heap : overflow_) {
    if (std::shared_ptr<void> memory = heap->allocate(bytes, timeline)) return memory;
  }
  if (overflow_.empty() && shared_ && !quarantined_) {
    log_(fmt::format("the pool of {} MiB has no room for {} bytes, so such calls are staged; see pool_bytes",
                     shared_->capacity() >> 20U, bytes));
  }
  constexpr std::size_t kAddresses = std::size_t{8} << 30;
  const std::size_t capacity = round_up(std::max(bytes, kAddresses), backend::kGranule);
  auto heap = std::make_shared<Heap>(backend_.reserve(backend_.links().front(), capacity, {}), capacity);
  std::shared_ptr<void> memory = heap->allocate(bytes, timeline);
  overflow_.push_back(std::move(heap));
  return memory;
}

i64 Pool::offset_of(const void* data, std::size_t bytes) const {
  if (!shared_) return core::Offer::kStaged;
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(shared_->base());
  const std::size_t visible = std::min(shared_->mapped(), courier_.reach(Area::pool));
  return offset <= visible && bytes <= visible - offset ? static_cast<i64>(offset) : core::Offer::kStaged;
}

void Pool::reclaim() {
  if (shared_) shared_->reclaim();
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Heap>& heap : overflow_) heap->reclaim();
}

void Pool::report(MemoryUse& use) const {
  if (shared_) {
    use.pool_used = shared_->used();
    use.pool_mapped = shared_->mapped();
    use.pool_cap = shared_->capacity();
  }
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Heap>& heap : overflow_) use.overflow_mapped += heap->mapped();
}

}  // namespace ferry::runtime
