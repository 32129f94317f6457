// Any shape gives exact results.
#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

TEST_P(Suite, OddHiddenSizes) {
  run(2, [](Rank& r) {
    Group group = r.group();
    for (const int hidden : {2880, 3584, 16, 7169, 1}) {
      Scenario scenario = scattered({7, 7}, 32, 4, hidden);
      scenario.hidden = hidden;
      r.check_every_layout(group, scenario);
      scenario.row_type = Type::byte;
      scenario.scales = (hidden + 127) / 128;
      r.check_every_layout(group, scenario);
    }
  });
}

TEST_P(Suite, RowsLongerThanARing) {
  run(2, [](Rank& r) {
    r.options.staging_bytes = kSmallestStaging;
    Group group = r.group();
    for (const int hidden : {100'000, 70'001}) {
      Scenario scenario = scattered({5, 3}, 4, 3);
      scenario.hidden = hidden;
      scenario.scales = hidden / 16;
      scenario.biases = 1;
      scenario.pick_values = true;
      scenario.round_once = hidden % 2 == 0;
      r.check_every_layout(group, scenario);
    }
  });
}

TEST_P(Suite, ManyExperts) {
  run(8, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = scattered(std::vector(8, 4), 896, 16);
    scenario.hidden = 3584;
    r.check_every_layout(group, scenario);
    r.check_every_layout(group, scattered({900, 0, 1, 2, 3, 4, 5, 300}, kMaxExperts, 8));
  });
}

TEST_P(Suite, ManyPicks) {
  run(2, [](Rank& r) {
    r.options.staging_bytes = kSmallestStaging;
    Group group = r.group();
    r.check_every_layout(group, scattered({9, 40}, 128, kMaxPicks, 1, 0.9));
    // All 64 rows of a token come back from one rank, through the smallest ring.
    Scenario scenario = uniform({6, 6}, 128, Ids(kMaxPicks, 5));
    scenario.hidden = 1000;
    scenario.round_once = scenario.pick_values = true;
    scenario.biases = 2;
    r.check_every_layout(group, scenario);
  });
}

TEST_P(Suite, ExpertsThatDoNotDivideEvenly) {
  run(3, [](Rank& r) {
    Group group = r.group();
    const Scenario scenario = uniform({1, 1, 1}, 256, {85, 86, 170, 171, 255});
    const Received received = Trial(scenario, group, *r.machine).round_trip(r.launch());
    const std::array<Ids, 3> expected{{{85, -1, -1, -1, -1}, {-1, 0, 84, -1, -1}, {-1, -1, -1, 0, 84}}};
    EXPECT_EQ(received.route.local_experts, r.rank == 0 ? 86 : 85);
    Ids first_row = r.machine->download<std::int64_t>(received.experts);
    first_row.resize(5);
    EXPECT_EQ(first_row, expected.at(r.rank));
    r.check_every_layout(group, scenario);
  });
}

TEST_P(Suite, AnyNumberOfRanks) {
  for (const int ranks : {1, 5, 6, 12}) {
    run(ranks, [&](Rank& r) {
      Group group = r.group();
      r.check_every_layout(group, scattered(std::vector(ranks, 11), 256, 5));
      r.check_every_layout(group, scattered(std::vector(ranks, 3), 4, 2));  // some ranks hold no expert
    });
  }
}

TEST_P(CpuOnly, SixtyFourRanks) {
  run(64, [](Rank& r) {
    r.options.staging_bytes = kSmallestStaging;
    Group group = r.group();
    Scenario scenario = scattered(std::vector(64, 40), 256, 8);
    scenario.hidden = 4096;
    r.check_both_ways(group, scenario);
  });
}

TEST_P(Suite, EmptyRanks) {
  run(4, [](Rank& r) {
    Group group = r.group();
    for (const std::vector<int>& tokens : {std::vector{0, 4, 4, 4}, std::vector{0, 0, 0, 0}}) {
      for (const Layout layout : kLayouts) {
        Scenario scenario = uniform(tokens, 8, {1, 0});
        scenario.layout = layout;
        scenario.scales = 2;
        scenario.pick_values = true;
        Trial trial(scenario, group, *r.machine);
        EXPECT_EQ(trial.tokens().rows.data == nullptr, tokens[r.rank] == 0);
        const Received received = trial.round_trip(r.launch());
        EXPECT_EQ(received.rows.rows > 0, r.rank == 0 && tokens[1] > 0);
        EXPECT_EQ(received.rows.columns, scenario.hidden);
        trial.check(group.redispatch(trial.tokens(), received.route, r.launch()));  // the backward pass
      }
    }
  });
}

// Several gatherers share each token, and the last slice is short.
TEST_P(Suite, VeryFewTokensWithLongRows) {
  run(4, [](Rank& r) {
    r.options.sms = r.on_gpu() ? 8 : 4;
    Group group = r.group();
    for (const int hidden : {7168, 1032, 2051}) {
      Scenario scenario = scattered({1, 2, 0, 4}, 16, 6, hidden);
      scenario.hidden = hidden;
      scenario.max_tokens = 4;
      scenario.max_rows = 64;
      scenario.biases = hidden % 3;
      scenario.pick_values = hidden != 7168;
      r.check_every_layout(group, scenario);
      scenario.round_once = true;
      r.check_every_layout(group, scenario);
    }
  });
}

// Rank 0 sends its rows back through wide rings, which they go round more than once.
TEST_P(Suite, OneRankGetsFarMoreThanItsShare) {
  run(4, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = scattered(std::vector(4, r.on_gpu() ? 700 : 160), 8, 2);
    for (Ids& ids : scenario.ids) {
      for (std::size_t i = 0; i < ids.size(); i += 2) ids[i] = 0;
    }
    scenario.sum_hidden = 4096;
    for (const Layout layout : {Layout::compact, Layout::expanded}) {
      scenario.layout = layout;
      scenario.pick_values = layout == Layout::compact;
      Trial(scenario, group, *r.machine).round_trip(r.launch(Delivery::staged));
    }
  });
}

std::vector<std::uint16_t> bfloat16_of(const std::vector<float>& values) {
  std::vector<std::uint16_t> bits;
  bits.reserve(values.size());
  for (const float value : values)
    bits.push_back(static_cast<std::uint16_t>(harness::bits_of(value, Type::bfloat16)));
  return bits;
}

// Dispatches `rows` of 8 values, and combines what experts that return their input would.
std::vector<std::uint16_t> echo(Rank& r, Group& group, const std::vector<float>& rows, const Ids& ids,
                                const std::vector<float>& weights, Layout layout, Weighting weighting) {
  const std::int64_t tokens = std::ssize(rows) / 8;
  const std::int64_t picks = std::ssize(ids) / tokens;
  const Array x = r.machine->upload(bfloat16_of(rows), Type::bfloat16, tokens, 8);
  const Array w = r.machine->upload(weights, Type::float32, tokens, picks);
  const Array id = r.machine->upload(ids, Type::int64, tokens, picks);
  const Array out = r.machine->array(Type::bfloat16, tokens, 8);
  const Received received =
      group.dispatch({.rows = x, .weights = w}, {.picks = id, .experts = 8, .layout = layout}, r.launch());
  ExpertRows results{.rows = received.rows};
  Sum sum{.out = out};
  (weighting == Weighting::at_expert ? results.weights : sum.weights) =
      weighting == Weighting::at_expert ? received.weights : w;
  group.combine(results, received.route, sum, r.launch());
  return r.machine->download<std::uint16_t>(out);
}

TEST_P(Suite, RepeatedAndMissingPicks) {
  run(2, [](Rank& r) {
    Group group = r.group();
    const std::vector<float> row{1, -2.5F, 3.203125F, 0, 1e10F, -1e-10F, 255, static_cast<float>(r.rank)};
    for (const Layout layout : {Layout::expanded, Layout::slabs}) {
      for (const Weighting weighting : {Weighting::at_expert, Weighting::at_source}) {
        EXPECT_EQ(echo(r, group, row, {3, 3, -1, 5}, {0.25F, 0.25F, 9, 0.5F}, layout, weighting),
                  bfloat16_of(row));
      }
    }
    r.check_every_layout(group, uniform({5, 5}, 8, {3, 3, -1, 5}));
  });
}

TEST_P(Suite, ExtremeRowsLeaveTheirNeighborsAlone) {
  run(2, [](Rank& r) {
    Group group = r.group();
    constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
    const std::vector<float> values{kNan, 0, 1e-30F, kNan, 3e38F, std::numeric_limits<float>::infinity(), 7};
    std::vector<float> rows;
    std::vector<float> expected;
    Ids ids;
    std::vector<float> weights;
    for (const float value : values) {
      const bool dropped = std::isnan(value);
      rows.insert(rows.end(), 8, value);
      expected.insert(expected.end(), 8, dropped ? 0 : value);
      ids.insert(ids.end(), {dropped ? -1 : 1, -1, dropped ? -1 : 6});
      weights.insert(weights.end(), {0.5F, kNan, 0.5F});
    }
    for (const Weighting weighting : {Weighting::at_expert, Weighting::at_source}) {
      EXPECT_EQ(echo(r, group, rows, ids, weights, Layout::expanded, weighting), bfloat16_of(expected));
    }
  });
}

TEST_P(Suite, MaskInPlaceOfIds) {
  run(3, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = scattered({20, 0, 33}, 3, 3, 1, 0.5);
    for (Ids& ids : scenario.ids) {
      for (std::int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = ids[i] < 0 ? -1 : i % 3;
    }
    scenario.id_type = Type::byte;
    scenario.pick_values = true;
    r.check_both_ways(group, scenario);
  });
}

TEST_P(Suite, ExpertLoadAddsUp) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Trial trial(uniform({3, 4}, 4, {0, 0, 3}), group, *r.machine);
    const Array load = r.machine->upload(std::vector{100, 200}, Type::int32, 2, 1);
    trial.outputs().expert_load = load;
    const Received received = trial.round_trip(r.launch());
    trial.check(group.redispatch(trial.tokens(), received.route, r.launch(), trial.outputs()));
    EXPECT_EQ(received.host_expert_counts, (r.rank == 0 ? std::vector{14, 0} : std::vector{0, 7}));
    EXPECT_EQ(r.machine->download<int>(load), (r.rank == 0 ? std::vector{128, 200} : std::vector{100, 214}));
  });
}

TEST_P(Suite, OutputsAreMadeOnceIfTheirRowsAreAsExpected) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = uniform({13, 17}, 4, {0, 3});
    scenario.scales = 3;
    scenario.scale_order = ScaleOrder::column_major;
    for (const auto& [layout, hidden] :
         {std::pair(Layout::compact, 64), {Layout::expanded, 64}, {Layout::expanded, 20'000}}) {
      scenario.layout = layout;
      scenario.hidden = hidden;
      Trial trial(scenario, group, *r.machine);
      std::vector<std::int64_t> requests;
      trial.outputs().allocator = [&](std::size_t bytes, Part part, const Route& route) {
        if (part == Part::rows) requests.push_back(route.rows);
        if (part == Part::rows && route.rows > 100) throw std::bad_alloc();
        return r.machine->allocate(bytes);
      };
      // Rank 1 always has the 30 rows that it expects.
      for (const std::vector<std::int64_t>& wanted :
           std::vector<std::vector<std::int64_t>>{{30}, {40}, {29, 30}, {41, 30}, {101, 30}}) {
        trial.outputs().expected_rows = r.rank == 0 ? wanted.front() : 30;
        trial.round_trip(r.launch());
        EXPECT_EQ(std::exchange(requests, {}), r.rank == 0 ? wanted : std::vector<std::int64_t>{30});
      }
    }
  });
}

Scenario random_scenario(int ranks, std::int64_t seed) {
  harness::Dice dice(seed);
  const int most = dice.among({3, 20, 300, 700});
  std::vector<int> tokens(ranks);
  for (int& count : tokens) count = dice.below(5) == 0 ? 0 : dice.below(most + 1);
  const int experts = 1 + dice.below(dice.among({4, 40, 300}));
  const int picks = 1 + dice.below(most > 20 ? 9 : kMaxPicks);
  Scenario s = scattered(tokens, experts, picks, seed, dice.among({0.0, 0.1, 0.8}));
  for (int e = dice.chance() ? 0 : experts; e < experts; ++e) s.owners.push_back(dice.below(ranks));

  const auto width = [&] {
    return most > 20 ? dice.among({8, 33, 64, 200}) : dice.among({3, 136, 1031, 2048, 9008});
  };
  s.id_type = dice.among({Type::int32, Type::int64});
  s.row_type = dice.among({Type::byte, Type::bfloat16, Type::float32});
  s.hidden = width();
  s.scale_type = dice.among({Type::byte, Type::float16, Type::float32, Type::int64});
  s.scales = dice.among({0, 1, 7, 56});
  s.weights = dice.chance();
  s.row_gap = dice.among({0, 0, 1, 16});
  s.layout = kLayouts.at(dice.below(3));
  s.alignment = dice.among({1, 1, 3, 16});
  s.max_tokens = dice.chance() && (s.layout != Layout::slabs || experts <= 40) ? most : 0;
  if (s.layout == Layout::slabs && s.max_tokens > 0) {
    for (int rank = 0; rank < ranks; ++rank) {  // repeated picks can overfill a slab of the default size
      const harness::Model model(s, rank);
      for (const int count : model.expert_counts())
        s.max_rows = std::max<std::int64_t>(s.max_rows, count + 1);
    }
  }
  s.zero_padding = dice.chance();
  s.scale_order = dice.among({ScaleOrder::row_major, ScaleOrder::column_major});
  if (size_of(s.scale_type) == 4 && dice.below(3) == 0) s.scale_order = ScaleOrder::tiled;
  s.sum_type = dice.among({Type::bfloat16, Type::float16, Type::float32});
  s.sum_hidden = width();
  s.weighting = dice.among({Weighting::none, Weighting::none, Weighting::at_expert, Weighting::at_source});
  if (s.layout == Layout::compact && s.weighting == Weighting::at_source) s.weighting = Weighting::none;
  s.round_once = s.weighting != Weighting::at_expert && dice.below(3) == 0;
  s.biases = dice.below(3);
  s.pick_values = dice.chance();
  s.any_bits = dice.below(4) == 0;
  return s;
}

// Most calls of the usual kind take a GPU's lean kernels, and few of the others do.
enum class Kind : std::uint8_t { any, usual };

void make_usual(Scenario& s) {
  const auto round_up = [](int number, int unit) { return (number + unit - 1) / unit * unit; };
  s.experts = round_up(s.experts, s.ranks());
  s.owners.clear();
  s.hidden = round_up(std::min(s.hidden, 3000), 16);
  s.sum_hidden = round_up(std::min(s.sum_hidden, 7168), 16);
  s.row_gap = round_up(s.row_gap, 16);
  s.scale_type = Type::float32;
  s.sum_type = Type::bfloat16;
}

// Each rank makes its own choices of delivery, memory, SM count, host sync and expected rows.
void check_random_scenario(Rank& r, Group& group, std::int64_t seed, Kind kind) {
  SCOPED_TRACE(fmt::format("seed {}", seed));
  Scenario scenario = random_scenario(group.ranks(), seed);
  if (kind == Kind::usual) make_usual(scenario);
  harness::Dice dice(seed * 1000 + r.rank);
  scenario.sync = dice.below(3) == 0;
  Trial trial(scenario, group, *r.machine);
  // Arrays of their own, so that the sanitizers see a write past the end.
  if (dice.below(3) == 0)
    trial.outputs().allocator = [&](std::size_t bytes, Part, const Route&) {
      return r.machine->allocate(bytes);
    };
  Launch launch = r.launch(dice.among({Delivery::automatic, Delivery::automatic, Delivery::staged}));
  launch.sms = dice.below(r.on_gpu() ? 12 : 4);
  try {
    const Received received = trial.round_trip(launch, dice.chance());
    scenario.seed += 1000;
    const Trial again(scenario, group, *r.machine);
    again.check(group.redispatch(again.tokens(), received.route, r.launch(), trial.outputs()));
    trial.check(received);
    if (seed % 2 != 0) return;
    trial.outputs().expected_rows = received.route.rows * dice.among({7, 8, 8, 9, 10, 16}) / 8;
    trial.round_trip(launch);
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("seed {}: {}", seed, error.what()));
  }
}

void check_random_scenarios(Rank& r, std::int64_t first_seed, int count, Kind kind = Kind::any) {
  for (const std::size_t staging : {kSmallestStaging, std::size_t{8} << 20}) {
    r.options.staging_bytes = staging;
    Group group = r.group();
    for (int i = 0; i < count / 2; ++i) check_random_scenario(r, group, first_seed++, kind);
  }
}

TEST_P(Suite, RandomShapes) {
  for (const int ranks : {2, 3, 7}) {
    run(ranks, [&](Rank& r) { check_random_scenarios(r, std::int64_t{ranks} * 1000, ranks < 7 ? 80 : 30); });
  }
}

// With nodes of 1, 2 and 3 ranks, these are 2 x 2, 3 + 1 and 4 x 2 among others.
TEST_P(Suite, RandomShapesOnFourAndEightRanks) {
  if (node_size() == 0) GTEST_SKIP() << "it is for FERRY_TEST_NODE_SIZE";
  for (const int ranks : {4, 8})
    run(ranks, [&](Rank& r) { check_random_scenarios(r, std::int64_t{ranks} * 1000, 80 / ranks); });
}

TEST_P(Suite, RandomShapesOnInterleavedNodes) {
  SKIP_IF_NODES_ARE_SET();
  run(5, [](Rank& r) {
    r.options.node = std::to_string(r.rank % 2);
    check_random_scenarios(r, 30'000, 20);
  });
}

TEST_P(Suite, RandomShapesOnOneRank) {
  run(1, [](Rank& r) { check_random_scenarios(r, 1000, 60); });
}

TEST_P(GpuOnly, RandomShapesOfTheUsualKind) {
  SKIP_IF_NODES_ARE_SET();
  for (const int ranks : {1, 2, 3, 8})
    run(ranks,
        [&](Rank& r) { check_random_scenarios(r, 40'000 + ranks * 1000, ranks < 8 ? 80 : 40, Kind::usual); });
}

TEST_P(GpuOnly, RandomShapesWithVectorCopies) {
  run(3, [](Rank& r) {
    r.options.force_vector_copies = r.rank != 1;  // the two kinds of kernel also work together
    check_random_scenarios(r, 20'000, 80);
  });
}

TEST_P(GpuOnly, RandomShapesThroughHostWindows) {
  run(3, [](Rank& r) {
    r.options.force_host_windows = true;
    EXPECT_EQ(r.group().link(), Link::pinned_host);
    check_random_scenarios(r, 30'000, 60);
  });
}

TEST_P(Large, OffsetsPast32Bits) {
  run(2, [](Rank& r) {
    constexpr int kTokens = 140'000;
    constexpr int kBatch = 1000;
    constexpr std::int64_t kRowBytes = std::int64_t{8192} * 2;
    r.options.pool_bytes = std::size_t{5} << 30;
    r.options.timeout = std::chrono::minutes(3);
    Group group = r.group();
    Scenario scenario = uniform({kTokens, kTokens}, 2, {0});
    scenario.hidden = 8192;
    const harness::Model model(scenario, r.rank);
    const auto batch_of = [&](int source, int first) {
      std::vector<std::byte> rows(kBatch * kRowBytes);
      for (int i = 0; i < kBatch; ++i)
        std::memcpy(&rows[i * kRowBytes], model.result(source, first + i, 0).data(), kRowBytes);
      return rows;
    };
    const auto expect_rows = [&](const void* data, std::int64_t first_row, int source) {
      for (int first = 0; first < kTokens; first += kBatch) {
        const auto* const rows = static_cast<const std::byte*>(data) + (first_row + first) * kRowBytes;
        harness::expect_bytes(r.machine->read(rows, kBatch * kRowBytes), batch_of(source, first),
                              "the batch at row", first_row + first);
      }
    };

    const Array x = r.machine->array(Type::bfloat16, kTokens, 8192);
    for (int first = 0; first < kTokens; first += kBatch) {
      r.machine->write(static_cast<std::byte*>(x.data) + first * kRowBytes, batch_of(r.rank, first));
    }
    const Array picks = r.machine->upload(scenario.ids[r.rank], Type::int64, kTokens, 1);
    for (const auto& [layout, delivery] :
         {std::pair{Layout::compact, Delivery::direct}, {Layout::expanded, Delivery::staged}}) {
      const Received received =
          group.dispatch({.rows = x}, {.picks = picks, .experts = 2, .layout = layout}, r.launch(delivery));
      ASSERT_EQ(received.rows.rows, r.rank == 0 ? 2 * kTokens : 0);
      for (int source = 0; source < 2 && r.rank == 0; ++source)
        expect_rows(received.rows.data, std::int64_t{source} * kTokens, source);
      r.machine->fill(x.data, std::byte{}, kTokens * kRowBytes);
      group.combine({.rows = received.rows}, received.route, {.out = x}, r.launch(delivery));
      expect_rows(x.data, 0, r.rank);
      r.machine->fill(received.rows.data, std::byte{}, received.rows.rows * kRowBytes);
    }
  });
}

}  // namespace
}  // namespace ferry::test
