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
    r.options.staging_bytes = std::size_t{2} << 20;
    Group group = r.group();
    Scenario scenario = scattered({60, 100, 0, 41}, 16, 8);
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
