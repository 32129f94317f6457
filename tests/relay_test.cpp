// Calls that go once a node, through gateways.
#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

using testing::ThrowsMessage;

// Too large to go ahead.
Scenario batch(int ranks, int picks = 6) {
  Scenario scenario = scattered(std::vector(ranks, 40), 13, picks);
  scenario.hidden = 4000;
  scenario.max_tokens = 40;
  scenario.layout = Layout::expanded;
  scenario.biases = 2;
  scenario.pick_values = true;
  return scenario;
}

// The ranks of other nodes to which `call` sends rows.
int remote_receivers(Rank& r, Group& group, const std::function<void()>& call) {
  const std::vector<Traffic> before = group.traffic();
  call();
  r.machine->synchronize();
  int receivers = 0;
  for (int peer = 0; const Traffic& after : group.traffic()) {
    receivers += peer / 2 != r.rank / 2 && after.sent > before[peer].sent ? 1 : 0;
    ++peer;
  }
  return receivers;
}

TEST_P(Suite, ASumIsRoundedByNodeHoweverItsRowsTravel) {
  SKIP_IF_NODES_ARE_SET();
  run(4, [](Rank& r) {
    r.options.node = harness::node_of(r.rank, 2);
    Group group = r.group();
    Trial trial(batch(4), group, *r.machine);
    const harness::Model on_one_node(trial.scenario(), r.rank);
    int differing = 0;
    for (int token = 0; token < 40; ++token)
      differing += trial.model().sum(token) != on_one_node.sum(token) ? 1 : 0;
    EXPECT_GT(differing, 0);
    EXPECT_EQ(remote_receivers(r, group, [&] { trial.round_trip(r.launch()); }), 1);

    // A split send waits for no one, so no rank can depend on it to pass rows on.
    Route route;
    const auto split_on_rank_1 = [&] {
      Sent sent = r.rank == 1 ? group.send_dispatch(trial.tokens(), trial.routing(), r.launch())
                              : Sent{group.dispatch(trial.tokens(), trial.routing(), r.launch()), {}};
      sent.pending.receive();
      trial.check(sent.received);
      route = sent.received.route;
      trial.run_experts(route, false);
    };
    EXPECT_EQ(remote_receivers(r, group, split_on_rank_1), 2);
    const auto combine = [&] { group.combine(trial.expert_rows(), route, trial.sum(), r.launch()); };
    EXPECT_EQ(remote_receivers(r, group, combine), 1);
    trial.check_sum();
    const auto split = [&] {
      group.send_combine(trial.expert_rows(), route, trial.sum(), r.launch()).receive();
    };
    EXPECT_EQ(remote_receivers(r, group, split), 2);
    trial.check_sum();

    r.barrier();
    r.options.on_loss = OnLoss::mask;
    Group masking = r.group();
    Trial masked(batch(4), masking, *r.machine);
    EXPECT_EQ(remote_receivers(r, masking, [&] { masked.round_trip(r.launch()); }), 2);
    r.barrier();
  });
}

TEST_P(Suite, ARouteServesAGroupWithOtherGateways) {
  SKIP_IF_NODES_ARE_SET();
  run(4, [](Rank& r) {
    std::vector<Group> groups;
    for (const int node : {r.rank / 2, r.rank % 2, r.rank / 2}) {
      r.options.node = std::to_string(node);
      r.options.once_a_node = groups.size() < 2;
      groups.push_back(r.group());
    }
    for (Group& maker : groups) {
      Scenario scenario = batch(4);
      scenario.once_a_node = &maker != &groups.back();
      const Route route = Trial(scenario, maker, *r.machine).round_trip(r.launch()).route;
      for (Group& user : groups) {
        scenario.once_a_node = &user != &groups.back();
        Trial trial(scenario, user, *r.machine);
        trial.check(user.redispatch(trial.tokens(), route, r.launch()));
        trial.run_experts(route, false);
        user.combine(trial.expert_rows(), route, trial.sum(), r.launch());
        trial.check_sum();
      }
    }
    r.barrier();
  });
}

TEST_P(Suite, GatewaysPassOnLongRowsAndManyPicks) {
  SKIP_IF_NODES_ARE_SET();
  run(5, [](Rank& r) {
    r.options.node = harness::node_of(r.rank, 3);
    r.options.staging_bytes = kSmallestStaging;
    r.options.force_reordering = true;
    Group group = r.group();
    Scenario scenario = batch(5, kMaxPicks);
    scenario.layout = Layout::compact;
    scenario.hidden = 20'000;
    scenario.scales = 9;
    Trial(scenario, group, *r.machine).round_trip(r.launch());
  });
}

TEST_P(Suite, PickValuesAreAddedByNode) {
  SKIP_IF_NODES_ARE_SET();
  run(4, [](Rank& r) {
    constexpr int kTokens = 64;
    constexpr int kColumns = 2048;
    constexpr std::int64_t kRows = std::int64_t{4} * kTokens;
    r.options.node = harness::node_of(r.rank, 2);
    Group group = r.group();
    const Trial trial(uniform(std::vector(4, kTokens), 4, {0, 2, 1, 3}), group, *r.machine);
    const Route route = group.dispatch(trial.tokens(), trial.routing(), r.launch()).route;
    const Array rows =
        r.machine->upload(std::vector<float>(kRows * kColumns), Type::float32, kRows, kColumns);
    // In the order of the picks, the sum would be 2.
    const float mine = std::array{1e9F, -1e9F, 1.0F, 2.0F}.at(r.rank);
    const Array values = r.machine->upload(std::vector(kRows * 4, mine), Type::float32, kRows, 4);
    const Array out = r.machine->array(Type::float32, kTokens, kColumns);
    for (const bool split : {false, true}) {
      const Array back = r.machine->upload(std::vector<float>(kRows), Type::float32, kTokens, 4);
      const ExpertRows results{.rows = rows, .pick_values = values};
      const Sum sum{.out = out, .pick_values = back, .add_pick_values = true};
      split ? group.send_combine(results, route, sum, r.launch()).receive()
            : group.combine(results, route, sum, r.launch());
      EXPECT_EQ(r.machine->download<float>(back), std::vector<float>(kRows, 3));
    }
  });
}

TEST_P(Suite, RanksMustAgreeOnGoingOnceANode) {
  run(2, [](Rank& r) {
    r.options.once_a_node = r.rank == 0;
    EXPECT_THAT(
        [&] { static_cast<void>(r.group()); },
        ThrowsMessage<InvalidArgument>(HasSubstr("rank 1 has once_a_node false, and rank 0 has true")));
  });
}

}  // namespace
}  // namespace ferry::test
