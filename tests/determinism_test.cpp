// No bit of a result depends on timing, the SM count, the back end, or other tokens.
#include <thread>

#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

std::vector<std::byte> combined(Rank& r, Group& group, Trial& trial, const Launch& launch) {
  const Received received = group.dispatch(trial.tokens(), trial.routing(), launch, trial.outputs());
  trial.check(received);
  trial.run_experts(received.route, true);
  group.combine(trial.expert_rows(), received.route, trial.sum(), launch);
  std::vector<std::byte> bits = r.machine->download<std::byte>(trial.sum().out);
  trial.check_sum();
  return bits;
}

TEST_P(Suite, DelaysAndSmCountsChangeNothing) {
  run(4, [](Rank& r) {
    r.options.staging_bytes = kSmallestStaging;
    Group group = r.group();
    Scenario scenario = scattered({70, 31, 64, 5}, 24, 6);
    scenario.hidden = 1024;
    scenario.layout = Layout::expanded;
    scenario.weighting = Weighting::at_expert;
    scenario.seeds = {1, 2, 3, 4};
    Trial trial(scenario, group, *r.machine);
    const std::vector<std::byte> first = combined(r, group, trial, r.launch());

    for (int round = 0; round < 100; ++round) {
      const std::uint64_t noise = harness::hash({round, r.rank});
      std::this_thread::sleep_for(std::chrono::microseconds(noise % 1500));
      Launch launch = r.launch(noise / 1500 % 2 == 0 ? Delivery::automatic : Delivery::staged);
      launch.sms = 1 + static_cast<int>(noise / 3000 % (r.on_gpu() ? 24 : 4));
      ASSERT_EQ(combined(r, group, trial, launch), first) << "round " << round;
    }

    Scenario changed = scenario;
    changed.seeds = {1, 12, 13, 14};
    changed.ids = scattered({0, 90, 2, 40}, 24, 6, 2).ids;
    changed.ids[0] = scenario.ids[0];
    Trial other(changed, group, *r.machine);
    EXPECT_EQ(combined(r, group, other, r.launch()) == first, r.rank == 0);
  });
}

TEST_P(GpuOnly, TheCpuGivesTheSameBits) {
  run(3, [](Rank& gpu) {
    Rank cpu(gpu.membership, Device::cpu);
    Group on_gpu = gpu.group();
    Group on_cpu = cpu.group();
    for (const Type type : {Type::bfloat16, Type::float16, Type::float32}) {
      for (const Weighting weighting : {Weighting::none, Weighting::at_expert, Weighting::at_source}) {
        Scenario scenario = scattered({40, 9, 17}, 12, 5);
        scenario.hidden = 4096;
        scenario.layout = Layout::expanded;
        scenario.sum_type = type;
        scenario.weighting = weighting;
        scenario.biases = 2;
        scenario.any_bits = true;
        Trial gpu_trial(scenario, on_gpu, *gpu.machine);
        Trial cpu_trial(scenario, on_cpu, *cpu.machine);
        const std::vector<std::byte> bits = combined(gpu, on_gpu, gpu_trial, gpu.launch());
        EXPECT_EQ(combined(cpu, on_cpu, cpu_trial, cpu.launch()), bits);
      }
    }
  });
}

// Each round's tokens are a new window on one long tape, so no row ever lands where it lay before. A missing
// fence shows as a stale one.
class Rounds {
 public:
  static constexpr int kRanks = 4;
  static constexpr int kRounds = 1000;

  Rounds(Rank& r, Group& group)
      : r_(r), group_(group), scenario_(scattered(std::vector(kRanks, kTokens), 256, 2, 1, 0)) {
    for (std::int64_t i = 0; i < kTokens * kHidden + start(kRounds, kRanks); ++i) {
      const auto bits = static_cast<std::uint16_t>(0x3000 + harness::hash({i}) % 0x1000);
      tape_.push_back(bits);
      doubled_.push_back(bits + 0x80);
    }
    tape_on_device_ = r.machine->upload(tape_, Type::bfloat16, std::ssize(tape_), 1);
    picks_ = r.machine->upload(scenario_.ids[r.rank], Type::int64, kTokens, 2);
    out_ = r.machine->array(Type::bfloat16, kTokens, kHidden);
    for (const Layout layout : {Layout::compact, Layout::expanded}) {
      scenario_.layout = layout;
      arrivals_.push_back(harness::Model(scenario_, r.rank).arrivals(0));
    }
  }

  void check(int round) {
    const bool compact = round % 2 == 0;
    const Launch launch = r_.launch(round / 2 % 2 == 0 ? Delivery::automatic : Delivery::staged);
    const ConstView x{static_cast<std::uint16_t*>(tape_on_device_.data) + start(round, r_.rank),
                      Type::bfloat16, kTokens, kHidden};
    const Received received = group_.dispatch(
        {.rows = x},
        {.picks = picks_, .experts = 256, .layout = compact ? Layout::compact : Layout::expanded}, launch);
    group_.combine({.rows = received.rows}, received.route, {.out = out_}, launch);

    const auto rows = r_.machine->read(received.rows.data, received.rows.rows * kRowBytes);
    for (const harness::Model::Arrival& arrival : arrivals_[round % 2]) {
      for (const int row : arrival.rows) {
        if (row >= 0)
          expect_row(rows, row, tape_, start(round, arrival.source) + arrival.token * kHidden, round);
      }
    }
    const auto sums = r_.machine->read(out_.data, kTokens * kRowBytes);
    for (int token = 0; token < kTokens; ++token) {
      const bool one_row =
          compact && scenario_.id(r_.rank, token, 0) / 64 == scenario_.id(r_.rank, token, 1) / 64;
      expect_row(sums, token, one_row ? tape_ : doubled_, start(round, r_.rank) + token * kHidden, round);
    }
  }

 private:
  static constexpr int kTokens = 1024;
  static constexpr std::int64_t kHidden = 7168;
  static constexpr std::int64_t kRowBytes = 2 * kHidden;

  static std::int64_t start(int round, int rank) { return 8 * (std::int64_t{round} * kRanks + rank); }

  static void expect_row(std::span<const std::byte> rows, int row, const std::vector<std::uint16_t>& tape,
                         std::int64_t at, int round) {
    harness::expect_bytes(rows.subspan(row * kRowBytes, kRowBytes),
                          std::as_bytes(std::span(tape).subspan(at, kHidden)), "a row of round", round);
  }

  Rank& r_;
  Group& group_;
  Scenario scenario_;
  std::vector<std::uint16_t> tape_;
  std::vector<std::uint16_t> doubled_;
  Array tape_on_device_;
  Array picks_;
  Array out_;
  std::vector<std::vector<harness::Model::Arrival>> arrivals_;
};

TEST_P(Large, AThousandRoundsOfFreshData) {
  run(Rounds::kRanks, [](Rank& r) {
    Group group = r.group();
    Rounds rounds(r, group);
    for (int round = 0; round < Rounds::kRounds; ++round) rounds.check(round);
    group.check();
  });
}

}  // namespace
}  // namespace ferry::test
