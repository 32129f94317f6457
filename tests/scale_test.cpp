// The model of harness/scale.hpp, against the counters of a real group. FERRY_TEST_RANKS sets its size.
#include "harness/scale.hpp"

#include <numeric>

#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

Scenario scenario_of(const harness::Cluster& cluster) {
  Scenario scenario{.experts = static_cast<int>(cluster.experts), .picks = static_cast<int>(cluster.picks)};
  scenario.row_type = Type::byte;
  scenario.hidden = static_cast<int>(cluster.row_bytes);
  scenario.scales = static_cast<int>(cluster.scale_bytes) / 4;
  scenario.max_tokens = static_cast<int>(cluster.tokens);
  Ids experts(scenario.experts);
  std::iota(experts.begin(), experts.end(), 0);
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): the test is seeded
  scenario.ids.resize(static_cast<std::size_t>(cluster.ranks));
  for (Ids& ids : scenario.ids) {
    for (int token = 0; token < scenario.max_tokens; ++token)
      std::ranges::sample(experts, std::back_inserter(ids), scenario.picks, random);
  }
  // Twice the share of an output, where the worst case would be gigabytes.
  scenario.max_rows = 2 * scenario.max_tokens * scenario.picks;
  return scenario;
}

TEST_P(Large, TheModelOfScaleMatchesTheCounters) {
  if (!in_namespaces() || node_size() < 2)
    GTEST_SKIP() << "it needs FERRY_TEST_NAMESPACES, and nodes of several ranks";
  const int ranks = setting("FERRY_TEST_RANKS", 4 * node_size());
  const harness::Cluster cluster{
      .ranks = 1.0 * ranks, .node_size = 1.0 * node_size(), .tokens = 8192.0 / ranks};
  const Scenario scenario = scenario_of(cluster);
  run(ranks, [&](Rank& r) {
    r.options.timeout = std::chrono::minutes(5);
    Group group = r.group();
    Trial trial(scenario, group, *r.machine);
    const auto start = std::chrono::steady_clock::now();
    const std::int64_t on_wire = bytes_sent_by_node(r, [&] { trial.round_trip(r.launch()); });
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;

    double rows = 0;
    double messages = 0;
    for (int peer = 0; const Traffic& traffic : group.traffic()) {
      rows += r.is_remote(peer++) ? static_cast<double>(traffic.sent) : 0;
      messages += static_cast<double>(traffic.messages);
    }
    const auto compare = [&](const char* what, double mine, double predicted, double tolerance,
                             double more = 0) {
      const std::vector<double> all = harness::gather(r.membership, mine);
      if (r.rank != 0) return;
      const double mean = std::reduce(all.begin(), all.end()) / ranks;
      fmt::print("{}: {:.0f} a rank, and {:.0f} in the model\n", what, mean, predicted);
      EXPECT_GE(mean, predicted * (1 - tolerance)) << what;
      EXPECT_LE(mean, predicted * (1 + tolerance) + more) << what;
    };
    if (r.rank == 0) fmt::print("{} ranks took {:.0f} s\n", ranks, time.count());
    compare("bytes of rows", rows, cluster.row_traffic(), 0.02);
    compare("messages", messages, cluster.messages(), 0.05);
    compare("bytes on the interface", static_cast<double>(on_wire) / node_size(), cluster.all_traffic(), 0.05,
            time.count() * harness::Cluster::kPingBytesASecond);
    compare("bytes of memory", static_cast<double>(group.memory().staging),
            cluster.device_memory() + cluster.host_memory(), 0.03);
  });
}

}  // namespace
}  // namespace ferry::test
