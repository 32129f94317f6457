#include "runtime/heap.hpp"

#include <algorithm>

namespace ferry::runtime {

std::shared_ptr<void> Heap::allocate(std::size_t bytes, const Timeline& timeline, const OnGrowth& on_growth) {
  constexpr std::size_t kAlignment = 256;
  if (bytes > capacity_) return nullptr;
  bytes = round_up(std::max<std::size_t>(bytes, 1), kAlignment);

  std::unique_lock lock(mutex_);
  const Run run = find(bytes, timeline);
  if (run.bytes < bytes) {
    if (run.offset + bytes > capacity_) return nullptr;
    // Growing by a share of the whole keeps the number of mappings logarithmic.
    const std::size_t wanted = round_up(std::max(bytes - run.bytes, mapped_ / 8), backend::kGranule);
    const std::size_t growth = std::min(wanted, capacity_ - mapped_);
    const os::Descriptor memory = region_->back(mapped_, growth);
    give_back(mapped_, {growth, nullptr});
    mapped_ += growth;
    if (on_growth) on_growth(mapped_ - growth, growth, memory);
  }
  take({run.offset, bytes});
  used_ += bytes;
  lock.unlock();

  return {base() + run.offset,
          [heap = shared_from_this(), offset = run.offset, gap = Gap{bytes, timeline}](void*) {
            const std::lock_guard guard(heap->mutex_);
            heap->used_ -= gap.bytes;
            heap->give_back(offset, gap);
          }};
}

void Heap::reclaim() {
  const std::lock_guard lock(mutex_);
  for (auto& [offset, gap] : gaps_) {
    if (gap.timeline != nullptr && !gap.timeline->replays) gap.timeline = nullptr;
  }
}

std::size_t Heap::mapped() const {
  const std::lock_guard lock(mutex_);
  return mapped_;
}

std::size_t Heap::used() const {
  const std::lock_guard lock(mutex_);
  return used_;
}

Heap::Run Heap::find(std::size_t bytes, const Timeline& timeline) const {
  Run run{0, 0};
  for (const auto& [offset, gap] : gaps_) {
    if (gap.timeline != nullptr && gap.timeline != timeline && !gap.timeline->ended) continue;
    if (offset != run.offset + run.bytes) run = {offset, 0};
    run.bytes += gap.bytes;
    if (run.bytes >= bytes) return run;
  }
  return run.offset + run.bytes == mapped_ ? run : Run{mapped_, 0};
}

void Heap::take(Run run) {
  const std::size_t end = run.offset + run.bytes;
  for (auto gap = gaps_.find(run.offset); gap != gaps_.end() && gap->first < end; gap = gaps_.erase(gap)) {
    const std::size_t gap_end = gap->first + gap->second.bytes;
    if (gap_end > end) gaps_.emplace(end, Gap{gap_end - end, gap->second.timeline});
  }
}

void Heap::give_back(std::size_t offset, Gap gap) {
  const auto join_next = [&](auto left) {
    const auto right = std::next(left);
    if (right != gaps_.end() && left->first + left->second.bytes == right->first &&
        left->second.timeline == right->second.timeline) {
      left->second.bytes += right->second.bytes;
      gaps_.erase(right);
    }
  };
  const auto added = gaps_.emplace(offset, std::move(gap)).first;
  join_next(added);
  if (added != gaps_.begin()) join_next(std::prev(added));
}

}  // namespace ferry::runtime
