#include "cpu/meter.hpp"

#include <gtest/gtest.h>

#include <thread>
#include <vector>

#include "harness/numbers.hpp"

namespace ferry::cpu {
namespace {

TEST(Meter, LosesNothingOfMoreCountersThanItHolds) {
  constexpr i32 kThreads = 3;
  const auto for_each_addition = [](std::vector<u64>& counters, auto add) {
    for (i32 i = 0; i < 5000; ++i) add(counters[harness::hash({i}) % counters.size()], i);
  };
  std::vector<u64> expected(300, 7);
  std::vector<u64> counters = expected;
  for_each_addition(expected, [](u64& counter, u64 more) { counter += kThreads * more; });

  std::array<std::thread, kThreads> threads;
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      Meter meter;
      for_each_addition(counters, [&](u64& counter, u64 more) { meter.add(counter, more); });
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(counters, expected);
}

}  // namespace
}  // namespace ferry::cpu
