#include "tests/fixture.hpp"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

namespace ferry::test {

int setting(const char* name, int otherwise) {
  const char* const text =
      std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets it while ranks run
  return text != nullptr ? std::stoi(text) : otherwise;
}

Rank::Rank(const Membership& place, Device device)
    : rank(place.rank),
      membership(place),
      machine(harness::Machine::open(device, place.rank)),
      options(machine->options()) {
  options.timeout = std::chrono::seconds(30);
  if (node_size() > 0) move_to(rank / node_size());
  options.force_reordering = setting("FERRY_TEST_REORDER", 0) != 0;
  options.force_gpu_direct = setting("FERRY_TEST_GPU_DIRECT", 0) != 0 && rank % 2 != 0;
  options.log = [this](std::string_view line) {
    const std::lock_guard lock(log_mutex_);
    log_.append(line).push_back('\n');
  };
}

void Rank::move_to(int node) {
  options.node = harness::node_of(node, 1);
  if (!in_namespaces()) return;
  const int space = ::open(("/run/netns/" + options.node).c_str(), O_RDONLY | O_CLOEXEC);
  if (::setns(space, CLONE_NEWNET) != 0) throw std::runtime_error("cannot enter " + options.node);
  ::close(space);
}

// To compute-sanitizer each extent of the pool is an allocation, and a bulk copy across two is out of bounds.
// So tools/memcheck has the pool, and the memory beyond it, mapped in one piece.
Group Rank::group() const {
  Group group(membership, options);
  if (setting("FERRY_TEST_ONE_EXTENT", 0) == 0) return group;
  constexpr std::size_t kPlenty = std::size_t{512} << 20;
  const auto take = [&](std::size_t bytes) {
    return group.allocate(Type::byte, 1, static_cast<std::int64_t>(bytes), machine->stream());
  };
  const Array pool = take(std::min(options.pool_bytes, kPlenty));
  if (options.pool_bytes <= kPlenty) take(kPlenty);
  return group;
}

std::string Rank::log() const {
  const std::lock_guard lock(log_mutex_);
  return log_;
}

void Rank::check_both_ways(Group& group, const Scenario& scenario) const {
  Trial trial(scenario, group, *machine);
  trial.round_trip(launch(Delivery::staged));

  const Received received =
      group.dispatch(trial.tokens(), trial.routing(), launch(Delivery::direct), trial.outputs());
  trial.check(received);
  trial.run_experts(received.route, true);
  const bool pulled = scenario.layout == Layout::compact && scenario.weighting == Weighting::none;
  group.combine(trial.expert_rows(), received.route, trial.sum(),
                launch(pulled ? Delivery::direct : Delivery::automatic));
  trial.check_sum();
  group.check();
}

void Rank::check_every_layout(Group& group, Scenario scenario) const {
  for (const Layout layout : kLayouts) {
    scenario.layout = layout;
    check_both_ways(group, scenario);
  }
}

void Suite::SetUp() {
  if (GetParam().device == Device::cpu || harness::count_gpus() > 0) return;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): ranks run in children, so this process has one thread
  if (std::getenv("FERRY_REQUIRE_GPU") != nullptr) FAIL() << "there is no GPU, or this build has no CUDA";
  GTEST_SKIP() << "no GPU";
}

void Suite::run(int ranks, const std::function<void(Rank&)>& body) {
  EXPECT_TRUE(harness::launch(ranks, GetParam().ranks, [&](const Membership& membership) {
    Rank rank(membership, GetParam().device);
    body(rank);
    return !HasFailure();
  }));
}

void expect_device_to_work(Rank& r) {
  const Array array = r.machine->array(Type::byte, 1 << 20, 1);
  r.machine->fill(array.data, std::byte{7}, array.rows);
  EXPECT_EQ(r.machine->download<char>(array), std::vector<char>(array.rows, 7));
}

std::int64_t bytes_sent_by_node(Rank& r, const std::function<void()>& calls) {
  const auto sent = [&] {
    r.machine->synchronize();
    r.barrier();
    std::ifstream table("/proc/thread-self/net/dev");
    for (std::string word; table >> word && word != "eth0:";) {
    }
    std::array<std::int64_t, 9> columns{};
    for (std::int64_t& column : columns) table >> column;
    r.barrier();
    return columns.back();
  };
  const std::int64_t before = sent();
  calls();
  return sent() - before;
}

Scenario scattered(const std::vector<int>& tokens, int experts, int picks, std::int64_t seed, double none) {
  Scenario scenario{.experts = experts, .picks = picks, .seed = seed};
  for (const int count : tokens) {
    const std::int64_t rank = std::ssize(scenario.ids);
    Ids& ids = scenario.ids.emplace_back();
    for (std::int64_t i = 0; i < std::int64_t{count} * picks; ++i) {
      const std::uint64_t noise = harness::hash({seed, rank, i});
      ids.push_back(harness::unit(noise) < none ? -1
                                                : static_cast<std::int64_t>(noise % 1'000'003 % experts));
    }
  }
  return scenario;
}

Scenario uniform(const std::vector<int>& tokens, int experts, const Ids& picks) {
  Scenario scenario{.experts = experts, .picks = static_cast<int>(picks.size())};
  for (const int count : tokens) {
    Ids& ids = scenario.ids.emplace_back();
    for (int token = 0; token < count; ++token) ids.insert(ids.end(), picks.begin(), picks.end());
  }
  return scenario;
}

namespace {

using harness::Ranks;

constexpr std::array<Setting, 2> kOnCpu{{{Device::cpu, Ranks::threads}, {Device::cpu, Ranks::processes}}};
constexpr std::array<Setting, 2> kOnGpu{{{Device::cuda, Ranks::threads}, {Device::cuda, Ranks::processes}}};

std::string name_of(const testing::TestParamInfo<Setting>& info) {
  return info.param.ranks == Ranks::threads ? "threads" : "processes";
}

INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::ValuesIn(kOnCpu), name_of);
INSTANTIATE_TEST_SUITE_P(Cpu, Large, testing::ValuesIn(kOnCpu), name_of);
INSTANTIATE_TEST_SUITE_P(Cpu, CpuOnly, testing::ValuesIn(kOnCpu), name_of);
INSTANTIATE_TEST_SUITE_P(Cuda, Suite, testing::ValuesIn(kOnGpu), name_of);
INSTANTIATE_TEST_SUITE_P(Cuda, Large, testing::ValuesIn(kOnGpu), name_of);
INSTANTIATE_TEST_SUITE_P(Cuda, GpuOnly, testing::ValuesIn(kOnGpu), name_of);

}  // namespace
}  // namespace ferry::test
