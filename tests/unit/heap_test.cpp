#include "runtime/heap.hpp"

#include <gtest/gtest.h>

#include "backend/host_region.hpp"
#include "harness/numbers.hpp"

namespace ferry::runtime {
namespace {

constexpr std::size_t kCapacity = 8 * backend::kGranule;

std::shared_ptr<Heap> make_heap() {
  return std::make_shared<Heap>(std::make_shared<backend::HostRegion>(kCapacity), kCapacity);
}

TEST(Heap, BlocksNeverOverlapAndAllOfItComesBack) {
  const auto heap = make_heap();
  struct Block {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
  };
  std::vector<Block> blocks(40);
  int refused = 0;
  for (i64 step = 0; step < 3000; ++step) {
    Block& block = blocks[harness::hash({step, 0}) % blocks.size()];
    block = {nullptr, 1 + harness::hash({step, 1}) % 900'000};
    std::shared_ptr<void> memory = heap->allocate(block.bytes, nullptr);
    refused += memory ? 0 : 1;
    const auto* const start = static_cast<byte*>(memory.get());
    for (const Block& other : blocks) {
      const auto* const other_start = static_cast<byte*>(other.memory.get());
      ASSERT_TRUE(!memory || !other.memory || start + block.bytes <= other_start ||
                  other_start + other.bytes <= start);
    }
    ASSERT_TRUE(!memory || start + block.bytes <= heap->base() + heap->mapped());
    block.memory = std::move(memory);
  }
  EXPECT_GT(refused, 0) << "the heap should have been full at times";
  blocks.clear();
  EXPECT_EQ(heap->used(), 0);
  EXPECT_NE(heap->allocate(kCapacity, nullptr), nullptr);
  EXPECT_EQ(heap->allocate(kCapacity + 1, nullptr), nullptr);
}

TEST(Heap, FreedMemoryStaysWithItsTimelineUntilThatEnds) {
  const auto heap = make_heap();
  const auto mine = std::make_shared<backend::Timeline>();
  const auto other = std::make_shared<backend::Timeline>();
  const void* const first = heap->allocate(kCapacity, mine).get();
  EXPECT_EQ(heap->allocate(1, other), nullptr);
  EXPECT_EQ(heap->allocate(1, mine).get(), first);
  mine->ended = true;
  EXPECT_EQ(heap->allocate(kCapacity, other).get(), first);
}

TEST(Heap, AnIdleDeviceFreesWhatStreamsHeldAndNotWhatGraphsHold) {
  for (const bool replays : {false, true}) {
    const auto heap = make_heap();
    const auto mine = std::make_shared<backend::Timeline>();
    mine->replays = replays;
    heap->allocate(kCapacity, mine);
    heap->reclaim();
    EXPECT_EQ(heap->allocate(kCapacity, std::make_shared<backend::Timeline>()) == nullptr, replays);
  }
}

}  // namespace
}  // namespace ferry::runtime
