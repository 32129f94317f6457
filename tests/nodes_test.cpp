// What is particular to a group that spans nodes. The rest of the suite runs on such groups too: see
// fixture.hpp.
#include <unistd.h>

#include <csignal>

#include "tests/losses.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::ThrowsMessage;

TEST_P(Suite, NodesMayBeUnequalAndInterleaved) {
  SKIP_IF_NODES_ARE_SET();
  run(5, [](Rank& r) {
    r.options.node = std::array{"west", "east", "west", "west", "north"}.at(r.rank);
    r.options.staging_bytes = kSmallestStaging;
    r.options.force_reordering = r.rank % 2 == 0;
    r.options.force_gpu_direct = r.rank < 2;
    Group group = r.group();
    EXPECT_THAT(group.nodes(), ElementsAre(0, 1, 0, 0, 2));
    ASSERT_TRUE(group.network_card().has_value());
    EXPECT_EQ(group.network_card().value_or(NetworkCard{}).gpu_direct, r.rank < 2);
    Scenario scenario = scattered({70, 3, 0, 41, 90}, 11, 4);
    scenario.hidden = 1500;
    scenario.scales = 5;
    scenario.pick_values = true;
    r.check_every_layout(group, scenario);
  });
}

// Rank 0 sends a call while the others have yet to read the one before, in the same lane.
TEST_P(Suite, ALightCallNeitherWaitsForTheLastNorLandsOnIt) {
  SKIP_IF_NODES_ARE_SET();
  run(3, [](Rank& r) {
    r.options.node = harness::node_of(r.rank, 2);
    r.options.force_gpu_direct = r.rank == 2;
    Group group = r.group();
    const auto in_lane = [&](int lane) { return Launch{.stream = r.machine->stream(), .lane = lane}; };
    const auto scenario = [](int tokens, int hidden) {
      Scenario batch = scattered({tokens, tokens, tokens}, 6, 3, hidden);
      batch.layout = Layout::expanded;
      batch.hidden = hidden;
      batch.max_tokens = tokens;
      return batch;
    };
    Trial first(scenario(40, 16), group, *r.machine);
    Trial second(scenario(5, 2048), group, *r.machine);
    const auto send = [&](Trial& trial) {
      return group.send_dispatch(trial.tokens(), trial.routing(), in_lane(0));
    };
    // Every parcel that is sent before it has landed after it.
    const auto overtake = [&](Pending& earlier, const auto& send_later) {
      if (r.rank == 0) {
        earlier.receive();
        send_later();
      }
      group.barrier(in_lane(1));
      if (r.rank == 0) return;
      earlier.receive();
      send_later();
    };
    for (int round = 0; round < 2; ++round) {  // with either half of the rings first
      Sent earlier = send(first);
      Sent later;
      overtake(earlier.pending, [&] { later = send(second); });
      first.check(earlier.received);
      first.run_experts(earlier.received.route, false);
      Pending sum;
      overtake(later.pending, [&] {
        sum = group.send_combine(first.expert_rows(), earlier.received.route, first.sum(), in_lane(0));
      });
      sum.receive();
      second.check(later.received);
      first.check_sum();
    }
  });
}

// Rank 0 finishes a refused call at once, while rank 1's rows and counts for it are still on their way.
TEST_P(Suite, TheBytesOfARefusedCallDoNotLandOnTheNext) {
  SKIP_IF_NODES_ARE_SET();
  run(2, [](Rank& r) {
    r.options.node = harness::node_of(r.rank, 1);
    r.options.force_reordering = true;
    Group group = r.group();
    const auto scenario = [](int tokens) {
      Scenario batch = scattered({tokens, tokens}, 4, 2, tokens);
      batch.hidden = 2048;
      batch.max_tokens = tokens;
      return batch;
    };
    Trial small(scenario(2), group, *r.machine);
    const Trial large(scenario(30), group, *r.machine);
    r.barrier();
    for (int round = 0; round < 60; ++round) {
      if (r.rank == 0) {
        EXPECT_THROW(group.refuse("is unwell", r.launch()), InvalidArgument);
      } else {
        r.failure_of<Refused>(group, 0, [&] { group.dispatch(small.tokens(), small.routing(), r.launch()); });
      }
      large.check(group.dispatch(large.tokens(), large.routing(), r.launch()));
    }
  });
}

TEST_P(Suite, AMissingProviderOrInterfaceIsNamed) {
  SKIP_IF_NODES_ARE_SET();
  run(2, [](Rank& r) {
    const auto expect = [&](const char* provider, const char* interface, const char* text) {
      r.options.node = harness::node_of(r.rank, 1);
      r.options.provider = r.rank == 1 ? provider : "tcp";
      r.options.interface = r.rank == 1 ? interface : "lo";
      EXPECT_THAT([&] { static_cast<void>(r.group()); },
                  ThrowsMessage<SystemError>(testing::ContainsRegex(text)));
    };
    expect("pigeon", "lo",
           "set-up failed on rank 1: on node-1, libfabric has no provider pigeon; it has .*tcp");
    expect("tcp", "eth99",
           "set-up failed on rank 1: on node-1, libfabric has no interface eth99; it has .*lo");
  });
}

TEST_P(Suite, AKilledNodeIsNamedWhateverTheDeadline) {
  SKIP_IF_NODES_ARE_SET();
  if (GetParam().ranks == harness::Ranks::threads) GTEST_SKIP() << "a thread cannot be killed";
  for (const OnLoss on_loss : {OnLoss::fail, OnLoss::mask}) {
    EXPECT_TRUE(Cast(3).run(GetParam().device, 2, [&](Rank& r) {
      if (r.rank == 3) return;
      r.options.node = harness::node_of(r.rank, 2);
      r.options.on_loss = on_loss;
      r.options.timeout = 1h;
      Group group = r.group();
      Trial trial(scattered({20, 20, 20}, 6, 3), group, *r.machine);
      trial.round_trip(r.launch());
      r.barrier();
      if (r.rank == 2) ::kill(::getpid(), SIGKILL);
      trial.expect(2, Fate::absent);
      if (on_loss == OnLoss::mask) {
        trial.round_trip(r.launch());
      } else {
        r.failure_of<Timeout>(group, 2, [&] { group.barrier(r.launch()); });
        EXPECT_THAT(r.log(),
                    AllOf(HasSubstr("timed out: rank 2 is dead ("), HasSubstr("rank 2 on node-1 (dead;")));
      }
      expect_device_to_work(r);
    }));
  }
}

// The replacements come together, and so have to find each other too.
TEST_P(Suite, TwoNodesAreLostAndReplaced) {
  SKIP_IF_NODES_ARE_SET();
  if (GetParam().ranks == harness::Ranks::threads) GTEST_SKIP() << "a thread cannot be killed";
  const auto masked = shared_with_ranks<std::atomic<int>>();
  const Cast cast(5, 3);
  EXPECT_TRUE(cast.run(GetParam().device, -1, [&](Rank& r) {
    const bool spare = r.rank >= 5;
    if (spare) {
      wait_until([&] { return *masked == 2; });
      cast.replace(r, r.rank - 3);
    }
    r.options.node = harness::node_of(r.rank, 2);
    Group group = masking_group(r);
    Trial trial(scattered({20, 150, 20, 0, 150}, 10, 3), group, *r.machine);
    trial.round_trip(r.launch());
    if (spare) return;
    r.barrier();
    if (r.rank >= 2) ::_exit(HasFailure() ? 1 : 0);

    for (const int rank : {2, 3, 4}) trial.expect(rank, Fate::absent);
    trial.round_trip(r.launch());
    ++*masked;
    for (const int rank : {2, 3, 4}) wait_until([&] { return group.members()[rank].rejoining; });
    group.reset();
    for (const int rank : {2, 3, 4}) trial.expect(rank, Fate::present);
    trial.round_trip(r.launch());
  }));
}

// The rest need tools/with-nodes.

TEST_P(Suite, NodesAreFoundFromTheirNetworkNamespaces) {
  if (!in_namespaces()) GTEST_SKIP() << "it needs FERRY_TEST_NAMESPACES";
  run(node_size() + 1, [](Rank& r) {
    r.options.node = "everywhere";
    EXPECT_THAT([&] { static_cast<void>(r.group()); },
                ThrowsMessage<InvalidArgument>(HasSubstr("calls its node everywhere")));
    r.options.node = "";
    const Group group = r.group();
    EXPECT_EQ(group.nodes().back(), 1);
    EXPECT_EQ(std::ranges::count(group.nodes(), 0), node_size());
    EXPECT_EQ(group.network_card().value_or(NetworkCard{}).interface, "eth0");

    r.options.interface = "lo";
    r.options.timeout = 1s;
    EXPECT_THAT([&] { static_cast<void>(r.group()); },
                ThrowsMessage<SystemError>(testing::ContainsRegex(
                    "hears nothing from rank [0-9]+ on .* through lo of provider tcp")));
  });
}

// From another namespace, a replacement cannot see that the old process is only stopped.
TEST_P(Suite, ARankThatWakesAfterItHasBeenReplacedDoesNoHarm) {
  if (!in_namespaces()) GTEST_SKIP() << "it needs FERRY_TEST_NAMESPACES";
  struct Script {
    std::atomic<pid_t> sleeper;
    std::atomic<bool> masked;
  };
  const auto script = shared_with_ranks<Script>();
  const int last = node_size();
  const Cast cast(last + 1);
  EXPECT_TRUE(cast.run(GetParam().device, last, [&](Rank& r) {
    const bool spare = r.rank > last;
    if (spare) {
      wait_until([&] { return script->masked.load(); });
      cast.replace(r, last);
      r.move_to(2);
    }
    Group group = masking_group(r);
    Trial trial(scattered(std::vector(last + 1, 200), 6, 3), group, *r.machine);
    if (r.rank == last && !spare) {
      script->sleeper = ::getpid();
      ::raise(SIGSTOP);
      for (;; std::this_thread::sleep_for(1ms)) {
        try {
          group.dispatch(trial.tokens(), trial.routing(), r.launch());
        } catch (const Timeout&) {
          group.rejoin(std::array{last}, false);
        }
      }
    }
    if (!spare) {
      group.set_timeout(1s);
      trial.expect(last, Fate::absent);
      trial.round_trip(r.launch());
      group.set_timeout(30s);
      script->masked = true;
      wait_until([&] { return group.members()[last].rejoining; });
      group.rejoin(std::array{last});
    }
    if (r.rank == 0) ::kill(script->sleeper, SIGCONT);
    Trial later(scattered(std::vector(last + 1, 200), 6, 3, 2), group, *r.machine);
    for (int round = 0; round < 50; ++round, std::this_thread::sleep_for(20ms)) later.round_trip(r.launch());
    EXPECT_THAT(masked_ranks(group), testing::IsEmpty()) << r.log();
    if (r.rank == 0) ::kill(script->sleeper, SIGKILL);
  }));
}

TEST_P(Suite, AReplacementAwayFromItsNodeIsLetInByNoOne) {
  if (!in_namespaces() || node_size() < 2)
    GTEST_SKIP() << "it needs FERRY_TEST_NAMESPACES, and nodes of several ranks";
  const auto masked = shared_with_ranks<std::atomic<bool>>();
  const int ranks = node_size() + 1;
  const Cast cast(ranks);
  EXPECT_TRUE(cast.run(GetParam().device, 1, [&](Rank& r) {
    if (r.rank == ranks) {
      wait_until([&] { return masked->load(); });
      cast.replace(r, 1);
      r.move_to(2);
      r.options.timeout = 4s;
      const auto entry = r.membership.store.get("ferry-rank-1");
      EXPECT_THAT([&] { masking_group(r); }, ThrowsMessage<Timeout>(HasSubstr("shares a node with rank 1")));
      EXPECT_EQ(r.membership.store.get("ferry-rank-1"), entry);
      return;
    }
    Group group = masking_group(r);
    Trial trial(scattered(std::vector(ranks, 20), 6, 3), group, *r.machine);
    r.barrier();
    if (r.rank == 1) ::kill(::getpid(), SIGKILL);
    trial.expect(1, Fate::absent);
    trial.round_trip(r.launch());
    if (r.rank == ranks - 1) {
      *masked = true;
      wait_until([&] { return group.members()[1].rejoining; });
    }
    group.barrier(r.launch());
    if (r.rank == 0) group.set_timeout(2s);
    group.rejoin(std::array{1});
    EXPECT_THAT(r.log(),
                testing::ContainsRegex(r.rank == 0 ? "rank 1 did not come" : "rank . has left rank 1 out"));
    group.set_timeout(30s);
    trial.round_trip(r.launch());
  }));
}

// In the caller's namespace.
void set_link(const char* state) {
  // NOLINTNEXTLINE(cert-env33-c, concurrency-mt-unsafe): the command is fixed, and one thread runs it
  ASSERT_EQ(std::system(fmt::format("ip link set eth0 {}", state).c_str()), 0);
  std::this_thread::sleep_for(1200ms);  // The kernel takes up to a second to mark it as running.
}

TEST_P(Suite, ACutLinkIsNamed) {
  if (!in_namespaces()) GTEST_SKIP() << "it needs FERRY_TEST_NAMESPACES";
  const int last = node_size();
  run(last + 1, [&](Rank& r) {
    Group group = r.group();
    Trial trial(scattered(std::vector(last + 1, 20), 6, 3), group, *r.machine);
    trial.round_trip(r.launch());
    r.barrier();
    if (r.rank == last) set_link("down");
    r.barrier();
    group.set_timeout(2s);
    if (r.rank != last) {
      EXPECT_THAT(
          r.failure_of<Timeout>(group, last, [&] { group.barrier(r.launch()); }),
          AllOf(HasSubstr("is unreachable (no heartbeat for"), HasSubstr(" on node-1 (unreachable;")));
    }
    r.barrier();
    if (r.rank == last) set_link("up");
    group.set_timeout(30s);
    group.reset();
    trial.round_trip(r.launch());
  });
}

TEST_P(Large, WireBytesAreWithinATwentiethOfOnceANode) {
  if (!in_namespaces() || node_size() > 2) GTEST_SKIP() << "it needs FERRY_TEST_NAMESPACES";
  run(4, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = scattered({1024, 1024, 1024, 1024}, 256, 8, 1, 0);
    scenario.row_type = Type::byte;
    scenario.hidden = 7168;
    scenario.scales = 56;
    Trial trial(scenario, group, *r.machine);
    // `rows(here, there)` counts what crosses for one of the two ranks, and so comes up once for each rank of
    // the other's node.
    const auto expect = [&](const char* name, const auto& call, const auto& rows) {
      const std::int64_t sent = bytes_sent_by_node(r, call);
      std::int64_t least = 0;
      for (int here = 0; here < 4; ++here) {
        for (int there = 0; there < 4; ++there)
          least += !r.is_remote(here) && r.is_remote(there) ? rows(here, there) : 0;
      }
      least /= node_size();
      if (r.rank == 0) fmt::print("{}: {} bytes on the wire for {} of rows\n", name, sent, least);
      EXPECT_GE(sent, least);
      EXPECT_LE(sent, least + least / 20);
    };
    const harness::Model& model = trial.model();
    Received received;
    expect(
        "dispatch", [&] { received = group.dispatch(trial.tokens(), trial.routing(), r.launch()); },
        [&](int here, int there) { return model.tokens_to_node(here, there) * (7168 + 56 * 4); });
    trial.check(received);
    trial.run_experts(received.route, false);
    expect(
        "combine", [&] { group.combine(trial.expert_rows(), received.route, trial.sum(), r.launch()); },
        [&](int here, int there) { return model.tokens_to_node(there, here) * scenario.sum_bytes(); });
    trial.check_sum();
  });
}

}  // namespace
}  // namespace ferry::test
