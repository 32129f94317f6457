// Every test of the suite runs four times: on the CPU and on CUDA, with ranks as threads and as processes.
//
// With FERRY_TEST_NODE_SIZE=n, each n ranks are a node, and those talk over TCP on loopback.
// FERRY_TEST_REORDER=1 delays their writes. Under tools/with-nodes, FERRY_TEST_NAMESPACES=1 gives each node a
// network namespace.
#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <mutex>
#include <random>

#include "harness/dispatch_check.hpp"
#include "harness/launch.hpp"
#include "harness/numbers.hpp"
#include "harness/trial.hpp"

namespace ferry::test {

using harness::Scenario;
using harness::Trial;
using harness::Weighting;
using testing::HasSubstr;
using Ids = std::vector<std::int64_t>;

inline constexpr std::array kLayouts{Layout::compact, Layout::expanded, Layout::slabs};
// Staging this small makes even a modest batch go round its rings several times.
inline constexpr std::size_t kSmallestStaging = 0;

struct Setting {
  Device device;
  harness::Ranks ranks;
};

// An integer from the environment.
int setting(const char* name, int otherwise);
// 0: all ranks are one node.
inline int node_size() { return setting("FERRY_TEST_NODE_SIZE", 0); }
inline bool in_namespaces() { return setting("FERRY_TEST_NAMESPACES", 0) != 0; }

// For tests that choose their own nodes, so that once is enough.
#define SKIP_IF_NODES_ARE_SET() \
  if (node_size() > 0) GTEST_SKIP() << "it has run without FERRY_TEST_NODE_SIZE"

// One rank of a test.
class Rank {
 public:
  Rank(const Membership& place, Device device);

  // Also into that node's network namespace, if there are any.
  void move_to(int node);
  [[nodiscard]] Group group() const;
  [[nodiscard]] Launch launch(Delivery delivery = Delivery::automatic) const {
    return {.stream = machine->stream(), .delivery = delivery};
  }
  [[nodiscard]] bool on_gpu() const { return options.device == Device::cuda; }
  [[nodiscard]] bool is_remote(int peer) const {
    return node_size() > 0 && peer / node_size() != rank / node_size();
  }
  // How a stopped rank looks from here.
  [[nodiscard]] Liveness still(int peer) const {
    return is_remote(peer) ? Liveness::unreachable : Liveness::stopped;
  }
  void barrier() const { harness::barrier(membership); }
  [[nodiscard]] std::string log() const;

  // A checked round trip, with direct rows and with staged ones.
  void check_both_ways(Group& group, const Scenario& scenario) const;
  void check_every_layout(Group& group, Scenario scenario) const;

  // `call` must fail with an `Expected` that blames `culprit`: at once, or when the device has run it.
  // Returns its text.
  template <class Expected>
  std::string failure_of(Group& group, int culprit, const std::function<void()>& call) const {
    try {
      call();
      machine->synchronize();
      group.check();
    } catch (const Expected& error) {
      EXPECT_EQ(error.culprit(), culprit) << error.what();
      return error.what();
    }
    throw std::runtime_error("the call did not fail");
  }

  int rank;
  Membership membership;
  std::unique_ptr<harness::Machine> machine;
  GroupOptions options;

 private:
  mutable std::mutex log_mutex_;
  std::string log_;
};

class Suite : public testing::TestWithParam<Setting> {
 protected:
  // Skips without a GPU, or fails if FERRY_REQUIRE_GPU is set.
  void SetUp() override;
  static void run(int ranks, const std::function<void(Rank&)>& body);
};

// Tests that move gigabytes. The sanitizers leave them out.
class Large : public Suite {};
// Tests of what only a GPU has.
class GpuOnly : public Suite {};
// Tests of what only a CPU can do.
class CpuOnly : public Suite {};

// Runs something that has nothing to do with Ferry.
void expect_device_to_work(Rank& r);

// Collective, in a namespace: what its interface sends while all ranks make `calls`.
std::int64_t bytes_sent_by_node(Rank& r, const std::function<void()>& calls);

// Rank r has `tokens[r]` tokens. Each pick is -1 with probability `none`, or else any expert, even twice.
Scenario scattered(const std::vector<int>& tokens, int experts, int picks, std::int64_t seed = 1,
                   double none = 0.1);

// Every token of every rank makes the same picks.
Scenario uniform(const std::vector<int>& tokens, int experts, const Ids& picks);

}  // namespace ferry::test
