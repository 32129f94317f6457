// Each token crosses each link once.
#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

// What `call` adds to the counters.
std::vector<Traffic> traffic_of(Rank& r, Group& group, const std::function<void()>& call) {
  const std::vector<Traffic> before = group.traffic();
  call();
  r.machine->synchronize();
  std::vector<Traffic> added = group.traffic();
  for (std::size_t peer = 0; peer < added.size(); ++peer) {
    added[peer].sent -= before[peer].sent;
    added[peer].pulled -= before[peer].pulled;
    added[peer].metadata -= before[peer].metadata;
  }
  return added;
}

void check_traffic(Rank& r, Group& group, const Scenario& scenario, Delivery delivery) {
  Trial trial(scenario, group, *r.machine);
  const harness::Model& model = trial.model();
  Received received;
  const auto out = traffic_of(
      r, group, [&] { received = group.dispatch(trial.tokens(), trial.routing(), r.launch(delivery)); });
  trial.run_experts(received.route, true);
  const auto back = traffic_of(
      r, group, [&] { group.combine(trial.expert_rows(), received.route, trial.sum(), r.launch(delivery)); });
  trial.check_sum();

  for (int peer = 0; peer < group.ranks(); ++peer) {
    const bool pulled =
        scenario.layout == Layout::compact && delivery == Delivery::automatic && !r.is_remote(peer);
    const std::int64_t crosses = peer == r.rank ? 0 : 1;
    EXPECT_EQ(out[peer].sent, crosses * model.dispatch_bytes_to(peer));
    EXPECT_EQ(out[peer].pulled, 0);
    EXPECT_LE(out[peer].metadata, out[peer].sent / 25);
    EXPECT_EQ(back[peer].sent, pulled ? 0 : crosses * model.combine_bytes(r.rank, peer));
    EXPECT_EQ(back[peer].pulled, pulled ? crosses * model.combine_bytes(peer, r.rank) : 0);
    EXPECT_EQ(back[peer].metadata, 0);
  }
}

TEST_P(Suite, LinkBytesAreTheOnceARankMinimum) {
  run(4, [](Rank& r) {
    Scenario scenario = scattered({60, 100, 0, 41}, 16, 8);
    r.options.once_a_node = scenario.once_a_node = false;
    r.options.staging_bytes = std::size_t{2} << 20;
    Group group = r.group();
    scenario.row_type = Type::byte;
    scenario.hidden = 4096;
    scenario.scales = 32;
    for (const Layout layout : kLayouts) {
      scenario.layout = layout;
      check_traffic(r, group, scenario, Delivery::automatic);
      check_traffic(r, group, scenario, Delivery::staged);
    }
    scenario.round_once = true;
    check_traffic(r, group, scenario, Delivery::automatic);
  });
}

// Rank 2 has no tokens and rank 4 no experts, and they serve as gateways all the same.
TEST_P(Suite, BytesBetweenNodesAreTheOnceANodeMinimum) {
  SKIP_IF_NODES_ARE_SET();
  run(6, [](Rank& r) {
    r.options.node = std::array{"a", "a", "a", "b", "b", "c"}.at(r.rank);
    r.options.staging_bytes = std::size_t{2} << 20;
    Group group = r.group();
    const std::vector<int> nodes = group.nodes();
    Scenario scenario = scattered({60, 100, 0, 41, 1, 30}, 10, 6);
    scenario.owners = {0, 1, 2, 3, 5, 0, 1, 2, 3, 5};
    scenario.row_type = Type::byte;
    scenario.hidden = 4096;
    scenario.scales = 32;
    for (const Layout layout : kLayouts) {
      scenario.layout = layout;
      Trial trial(scenario, group, *r.machine);
      Received received;
      const auto out = traffic_of(
          r, group, [&] { received = group.dispatch(trial.tokens(), trial.routing(), r.launch()); });
      trial.run_experts(received.route, true);
      const auto back = traffic_of(
          r, group, [&] { group.combine(trial.expert_rows(), received.route, trial.sum(), r.launch()); });
      trial.check_sum();

      for (int peer = 0; peer < group.ranks(); ++peer) {
        // What this rank has sent to the peer's node, and what all of this node have sent back to the peer.
        std::uint64_t there = 0;
        std::uint64_t returned = 0;
        for (int rank = 0; const std::uint64_t bytes : harness::gather(r.membership, back[peer].sent)) {
          there += nodes[rank] == nodes[peer] ? out[rank].sent : 0;
          returned += nodes[rank++] == nodes[r.rank] ? bytes : 0;
        }
        if (nodes[peer] == nodes[r.rank]) continue;
        EXPECT_EQ(there, trial.model().tokens_to_node(r.rank, peer) * (4096 + 32 * 4));
        EXPECT_EQ(returned, trial.model().tokens_to_node(peer, r.rank) * scenario.sum_bytes());
      }
    }
  });
}

TEST_P(Suite, EightPicksOnOneRankCrossAsOneRow) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = uniform({10, 0}, 16, {8, 9, 10, 11, 12, 13, 14, 15});
    scenario.layout = Layout::expanded;
    Trial(scenario, group, *r.machine).round_trip(r.launch());
    EXPECT_EQ(group.traffic()[1 - r.rank].sent, 10 * 64 * 2);
  });
}

}  // namespace
}  // namespace ferry::test
