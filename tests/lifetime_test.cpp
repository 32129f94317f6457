// Groups come and go without leaving anything, and memory follows the work.
#include <filesystem>
#include <thread>

#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

constexpr std::size_t kMebibyte = std::size_t{1} << 20;

std::ptrdiff_t entries_of(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator());
}

struct Footprint {
  std::ptrdiff_t descriptors;
  std::size_t memory;

  // One rank looks at a time, since looking takes a descriptor.
  static Footprint of(const Rank& r) {
    Footprint footprint{};
    for (int rank = 0; rank < r.membership.ranks; ++rank) {
      r.barrier();
      if (rank == r.rank) footprint = {entries_of("/proc/self/fd"), r.machine->memory_in_use()};
    }
    r.barrier();
    return footprint;
  }
};

TEST_P(Suite, AHundredGroupsLeaveNothingBehind) {
  run(3, [](Rank& r) {
    r.options.staging_bytes = kSmallestStaging;
    const auto use_a_group = [&] {
      Group group = r.group();
      Trial(scattered({4, 4, 4}, 8, 2), group, *r.machine).round_trip(r.launch(Delivery::automatic), true);
    };
    use_a_group();
    const Footprint before = Footprint::of(r);
    for (int round = 0; round < 100; ++round) use_a_group();
    const Footprint after = Footprint::of(r);
    EXPECT_EQ(after.descriptors, before.descriptors);
    EXPECT_EQ(after.memory, before.memory);

    const Group group = r.group();
    EXPECT_GT(Footprint::of(r).memory, before.memory) << "a group that stayed would show";
  });
}

TEST_P(Suite, RanksLeaveInAnyOrder) {
  for (const int first : {0, 2}) {
    run(3, [&](Rank& r) {
      bool gone = false;
      Membership membership = r.membership;
      membership.all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
        if (gone) ADD_FAILURE() << "the group used the all-gather after set-up";
        r.membership.all_gather(mine, all);
      };
      Group group(membership, r.options);
      gone = true;
      Trial trial(scattered({30, 30, 30}, 8, 2), group, *r.machine);
      const Received received = trial.round_trip(r.launch(), true);

      std::this_thread::sleep_for(std::chrono::milliseconds(100 * ((r.rank + 3 - first) % 3)));
      EXPECT_NE(group.allocate(Type::byte, 8 << 20, 1).data, nullptr)
          << "the pool grows without the ranks that left";
      group.close();
      group.close();
      EXPECT_THROW(group.check(), InvalidArgument);
      trial.check(received);
    });
  }
}

TEST_P(Suite, ResultsOutliveLaterCallsAndTheirGroup) {
  run(2, [](Rank& r) {
    Scenario scenario = scattered({50, 50}, 6, 3);
    scenario.hidden = 2048;
    scenario.owners = {1, 0, 0, 1, 1, 0};
    Received received;
    {
      Group old = r.group();
      received = Trial(scenario, old, *r.machine).round_trip(r.launch());
      for (const int seed : {2, 3, 4}) r.check_both_ways(old, scattered({50, 50}, 6, 3, seed));
    }
    Group group = r.group();
    Trial trial(scenario, group, *r.machine);
    trial.check(received);
    trial.run_experts(received.route, true);
    group.combine(trial.expert_rows(), received.route, trial.sum(), r.launch());
    trial.check_sum();
    trial.check(group.redispatch(trial.tokens(), received.route, r.launch()));
    r.barrier();
  });
}

TEST_P(Suite, AFullPoolStages) {
  run(2, [](Rank& r) {
    r.options.pool_bytes = r.rank == 0 ? 4 * kMebibyte : 0;
    Group group = r.group();
    Scenario scenario = scattered({200, 200}, 8, 4);
    scenario.hidden = 2048;
    Trial trial(scenario, group, *r.machine);
    std::vector<Received> kept(6);
    for (Received& received : kept) received = trial.round_trip(r.launch(), true);
    for (const Received& received : kept) trial.check(received);

    const MemoryUse use = group.memory();
    EXPECT_EQ(use.pool_cap, r.options.pool_bytes);
    EXPECT_EQ(use.pool_mapped, r.options.pool_bytes);
    EXPECT_GT(use.overflow_mapped, 0);
    EXPECT_EQ(r.log().find("has no room") != std::string::npos, r.rank == 0);
    kept.clear();
    EXPECT_LE(group.memory().pool_used, use.pool_used / 2);
  });
}

TEST_P(Suite, PlacementsReuseTheirMemory) {
  run(1, [](Rank& r) {
    Group group = r.group();
    const std::vector owners(kMaxExperts, 0);
    Placement placement = group.place(owners);
    const std::size_t mapped = group.memory().pool_mapped;
    for (int round = 0; round < 200; ++round) placement = group.place(owners);
    EXPECT_EQ(group.memory().pool_mapped, mapped);
  });
}

TEST_P(Suite, MemoryFollowsTheWork) {
  run(8, [](Rank& r) {
    Group group = r.group();
    const MemoryUse fresh = group.memory();
    const int with_outboxes = r.options.force_gpu_direct ? 256 : 128;  // which GPU Direct has twice
    EXPECT_LE(fresh.staging, (r.is_remote(0) || r.is_remote(7) ? with_outboxes : 64) * kMebibyte);
    EXPECT_EQ(fresh.pool_mapped, 0);

    const Scenario scenario = scattered(std::vector(8, 1500), 256, 8);
    Trial trial(scenario, group, *r.machine);
    trial.round_trip(r.launch());
    const MemoryUse first = group.memory();
    for (int round = 0; round < 5; ++round) trial.round_trip(r.launch());
    const MemoryUse later = group.memory();
    EXPECT_EQ(later.staging, fresh.staging);
    EXPECT_EQ(later.pool_mapped, first.pool_mapped);
    EXPECT_EQ(later.pool_used, 0);
  });
}

}  // namespace
}  // namespace ferry::test
