#include "cpu/copy.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <functional>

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

TEST(Mover, CopiesAReplyDuringASumOnlyOnALoneThread) {
  constexpr i32 kBytes = 16 * kPartBytes;
  const std::vector<byte> row = row_of(kBytes);
  const std::vector<float> threes(kBytes / sizeof(float), 3);
  const core::Term term{reinterpret_cast<const byte*>(threes.data()), 2};
  core::Call call{};
  call.header.shape.operation = core::Operation::combine;
  for (const i32 threads : {1, 2}) {
    Backlog backlog;
    Mover mover(call, threads, backlog, nullptr, nullptr);
    for (i32 token = 0; token < 2; ++token) {  // the second is spread over as many chances as the first had
      std::vector<byte> slot(kBytes);
      const core::Leg leg{.row = slot.data()};
      mover.fetch(row.data(), kBytes, core::Source::lasts);
      mover.store(&leg, 1, kBytes, 0);
      EXPECT_EQ(written(slot), threads == 1 ? 0 : kBytes);
      std::vector<float> out(threes.size());
      mover.sum(&term, 1, kBytes, Type::float32, core::Rounding::once);
      mover.store(reinterpret_cast<byte*>(out.data()), kBytes);
      EXPECT_EQ(out, std::vector<float>(out.size(), 6));
      EXPECT_EQ(slot, row);
    }
  }
}

}  // namespace
}  // namespace ferry::cpu
