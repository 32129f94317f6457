#include "cpu/copy.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <functional>
#include <memory>

#include "cpu/mover.hpp"
#include "cpu/scratch.hpp"
#include "harness/numbers.hpp"

namespace ferry::cpu {
namespace {

// With no zero in it.
std::vector<byte> row_of(i32 bytes) {
  std::vector<byte> row(bytes);
  for (i32 i = 0; i < bytes; ++i) row[i] = static_cast<byte>(harness::hash({i}) | 1U);
  return row;
}

i64 written(std::span<const byte> place) { return std::ssize(place) - std::ranges::count(place, byte{0}); }

void check_copies(const std::function<void(const byte*, std::span<const Place>, i32)>& copier) {
  const std::vector<byte> row = row_of(1200);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const i32 bytes : {0, 1, 63, 64, 65, 255, 256, 511, 512, 1199}) {
      std::vector<byte> expected(8192);
      Scratch<kCacheLine> memory(expected.size());
      std::vector<Place> places;
      for (const i32 first : {3, 2048, 4099, 6144}) {
        std::copy_n(row.begin() + 1, bytes, expected.begin() + first);
        places.push_back({memory.data() + first, first < 4096 ? Cache::keep : Cache::bypass});
      }
      copier(&row[1], places, bytes);
      EXPECT_EQ(std::vector(memory.data(), memory.data() + expected.size()), expected)
          << bytes << " bytes with " << hwy::TargetName(target);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Copy, EveryInstructionSetWritesJustThePiece) { check_copies(copy); }

TEST(Backlog, WritesJustThePieceInPartsOfAnySize) {
  for (const i32 before : {0, 2, 3, 100}) {
    for (const i32 after : {0, 1, 100}) {
      check_copies([&](const byte* from, std::span<const Place> places, i32 bytes) {
        Backlog backlog;
        for (i32 i = 0; i < before; ++i) backlog.go_on();
        backlog.add(from, places, bytes, bytes);
        for (i32 i = 0; i < after; ++i) backlog.go_on();
        backlog.finish();
      });
    }
  }
}

TEST(Backlog, SpreadsAPieceOverAsManyChancesAsTheLastHad) {
  const std::vector<byte> row = row_of(12 * kPartBytes);
  std::vector<byte> first(row.size());
  std::vector<byte> second(row.size());
  Backlog backlog;
  for (i32 i = 0; i < 4; ++i) backlog.go_on();
  backlog.add(row.data(), {{Place{first.data()}}}, 12 * kPartBytes, kNoHorizon);
  for (const i32 parts : {0, 3, 6}) {
    EXPECT_EQ(written(first), parts * kPartBytes);
    backlog.go_on();
  }
  backlog.add(row.data(), {{Place{second.data()}}}, 12 * kPartBytes, kNoHorizon);
  EXPECT_EQ(first, row);
  backlog.go_on();
  EXPECT_EQ(written(second), 4 * kPartBytes);
}

TEST(Mover, PutsOffOnlyASourceThatLasts) {
  const std::vector<byte> row = row_of(1024);
  for (const core::Source source : {core::Source::passes, core::Source::lasts}) {
    std::vector<byte> place(row.size());
    Backlog backlog;
    Mover mover({}, 1, backlog, nullptr, nullptr);
    mover.fetch(row.data(), 1024, source);
    const core::Leg leg{.row = place.data()};
    mover.store(&leg, 1, 1024, 0);
    EXPECT_EQ(written(place), source == core::Source::lasts ? 0 : 1024);
    mover.flush();
    EXPECT_EQ(place, row);
  }
}

constexpr i32 kReplyBytes = 16 * kPartBytes;

// How much of a reply has reached its slot when the sum that follows it is a quarter done.
i64 copied_early(i32 threads, core::ParcelQueue* parcels = nullptr) {
  const std::vector<byte> row = row_of(kReplyBytes);
  const std::vector<float> threes(kReplyBytes / sizeof(float), 3);
  const core::Term term{reinterpret_cast<const byte*>(threes.data()), 2};
  core::Call call{};
  call.header.shape.operation = core::Operation::combine;
  call.lane.parcels = parcels;
  Backlog backlog;
  Mover mover(call, threads, backlog, nullptr, nullptr);
  i64 copied = 0;
  for (const i32 bytes : {kReplyBytes, kReplyBytes / 4}) {  // the first sum sets the pace
    std::vector<byte> slot(kReplyBytes);
    const core::Leg leg{.row = slot.data()};
    mover.fetch(row.data(), kReplyBytes, core::Source::lasts);
    mover.store(&leg, 1, kReplyBytes, 0);
    std::vector<float> out(bytes / sizeof(float));
    mover.sum(&term, 1, bytes, Type::float32, core::Rounding::once);
    mover.store(reinterpret_cast<byte*>(out.data()), bytes);
    EXPECT_EQ(out, std::vector<float>(out.size(), 6));
    copied = written(slot);
    mover.flush();
    EXPECT_EQ(slot, row);
  }
  return copied;
}

TEST(Mover, ALoneThreadSpreadsAReplyOverTheNextSum) {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2")) GTEST_SKIP() << "its sums use no vectors";
#endif
  const i64 copied = copied_early(1);
  EXPECT_GT(copied, 0);
  EXPECT_LT(copied, kReplyBytes);
}

TEST(Mover, CopiesAReplyAtOnceAmongThreadsOrNodes) {
  EXPECT_EQ(copied_early(2), kReplyBytes);
  const auto parcels = std::make_unique<core::ParcelQueue>();
  EXPECT_EQ(copied_early(1, parcels.get()), kReplyBytes);
}

}  // namespace
}  // namespace ferry::cpu
