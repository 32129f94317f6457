// What a framework needs around dispatch and combine: barriers, counts, its own memory, streams and
// interrupts.
#include <map>
#include <thread>

#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;

bool goes_to(const Trial& trial, int source, int token, int rank) {
  const Scenario& scenario = trial.scenario();
  for (int k = 0; k < scenario.picks; ++k) {
    if (trial.model().owner(scenario.id(source, token, k)) == rank) return true;
  }
  return false;
}

TEST_P(Suite, ABarrierWaitsForEveryRank) {
  run(3, [](Rank& r) {
    Group group = r.group();
    if (r.rank == 1) std::this_thread::sleep_for(100ms);
    const auto arrived = std::chrono::steady_clock::now();
    group.barrier(r.launch());
    r.machine->synchronize();
    const auto left = std::chrono::steady_clock::now();
    EXPECT_GE(left, harness::gather(r.membership, arrived)[1]);
    r.check_both_ways(group, scattered({5, 6, 7}, 6, 2));
  });
}

TEST_P(Suite, ARankCanRefuseForItsOwnReason) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Trial trial(scattered({5, 6}, 6, 2), group, *r.machine);
    const std::string text =
        r.rank == 1 ? r.failure_of<InvalidArgument>(group, 1,
                                                    [&] { group.refuse("passed a list for x", r.launch()); })
                    : r.failure_of<Refused>(
                          group, 1, [&] { group.dispatch(trial.tokens(), trial.routing(), r.launch()); });
    EXPECT_THAT(text, HasSubstr("rank 1 passed a list for x"));
    trial.round_trip(r.launch());
  });
}

TEST_P(Suite, ARefusedSendHoldsItsLaneLikeThePeers) {
  run(2, [](Rank& r) {
    Group group = r.group();
    const auto bounded = [](std::int64_t seed) {
      Scenario scenario = scattered({5, 6}, 6, 2, seed);
      scenario.max_tokens = 6;
      return scenario;
    };
    const Trial second(bounded(1), group, *r.machine);
    const Trial third(bounded(2), group, *r.machine);
    const auto send = [&](const Trial& trial) {
      return group.send_dispatch(trial.tokens(), trial.routing(), r.launch());
    };
    Pending first = r.rank == 0 ? group.refuse_send("passed a list for x", r.launch()) : send(second).pending;
    Sent b = send(second);
    r.failure_of<Error>(group, 0, [&] { first.receive(); });
    Sent c = send(third);
    b.pending.receive();
    c.pending.receive();
    second.check(b.received);
    third.check(c.received);
  });
}

TEST_P(Suite, ASendThatDoesNotFitMayWait) {
  run(2, [](Rank& r) {
    r.options.staging_bytes = kSmallestStaging;
    Group group = r.group();
    Scenario scenario = scattered({2, 600}, 6, 2);
    scenario.max_tokens = 600;
    Trial trial(scenario, group, *r.machine);
    Launch launch = r.launch();
    launch.send_may_wait = true;
    Sent sent = group.send_dispatch(trial.tokens(), trial.routing(), launch);
    sent.pending.receive();
    trial.check(sent.received);
    EXPECT_EQ(r.log().find("sends receive at once") != std::string::npos, r.rank == 1);
    trial.run_experts(sent.received.route, false);
    group.send_combine(trial.expert_rows(), sent.received.route, trial.sum(), launch).receive();
    trial.check_sum();
  });
}

TEST_P(Suite, CountsOfPicks) {
  run(3, [](Rank& r) {
    Group group = r.group();
    const Trial trial(scattered({700, 0, 33}, 20, 5), group, *r.machine);
    const int tokens = trial.scenario().tokens(r.rank);
    const Array of_ranks = r.machine->array(Type::int32, 3, 1);
    const Array of_experts = r.machine->array(Type::int32, 20, 1);
    const Array mask = r.machine->array(Type::byte, tokens, 3);
    group.count(trial.routing(), {of_ranks, of_experts, mask}, r.machine->stream());

    std::vector<int> ranks(3);
    std::vector<int> experts(20);
    std::vector<std::uint8_t> marks;
    for (int i = 0; i < 3 * tokens; ++i)
      ranks[i % 3] += marks.emplace_back(goes_to(trial, r.rank, i / 3, i % 3));
    for (const std::int64_t id : trial.scenario().ids[r.rank]) {
      if (id >= 0) ++experts[id];
    }
    EXPECT_EQ(r.machine->download<int>(of_ranks), ranks);
    EXPECT_EQ(r.machine->download<int>(of_experts), experts);
    EXPECT_EQ(r.machine->download<std::uint8_t>(mask), marks);
    EXPECT_THROW(group.count(trial.routing(), {of_experts, of_experts, mask}), InvalidArgument);
  });
}

TEST_P(Suite, EveryRanksEndsAndTheWaitForEach) {
  run(3, [](Rank& r) {
    Group group = r.group();
    const Trial trial(scattered({9, 40, 17}, 6, 2), group, *r.machine);
    const Array ends = r.machine->array(Type::int32, 3, 3);
    const Array waits = r.machine->upload(std::vector<std::int64_t>(3, 1), Type::int64, 3, 1);
    Launch launch = r.launch();
    launch.waits = waits;
    r.barrier();
    if (r.rank == 2) std::this_thread::sleep_for(500ms);
    trial.check(group.dispatch(trial.tokens(), trial.routing(), launch, {.all_rank_ends = ends}));

    std::vector<int> expected(9);
    for (int i = 0; i < 9; ++i) {
      expected[i] = i < 3 ? 0 : expected[i - 3];
      for (int token = 0; token < trial.scenario().tokens(i / 3); ++token)
        expected[i] += goes_to(trial, i / 3, token, i % 3) ? 1 : 0;
    }
    EXPECT_EQ(r.machine->download<int>(ends), expected);
    const std::vector<std::int64_t> waited = r.machine->download<std::int64_t>(waits);
    EXPECT_THAT(waited, testing::Each(testing::Ge(1)));
    EXPECT_TRUE(r.rank == 2 || waited[2] > waited[r.rank]);
  });
}

TEST_P(Suite, AnAllocatorHearsWhatEachArrayIsFor) {
  run(2, [](Rank& r) {
    Group group = r.group();
    const Trial trial(uniform({3, 4}, 4, {0, 1}), group, *r.machine);
    std::map<Part, std::size_t> asked;
    const Allocator allocator = [&](std::size_t bytes, Part part, const Route&) {
      asked[part] = bytes;
      return r.machine->allocate(bytes + 16);
    };
    const Received received = group.dispatch(trial.tokens(), trial.routing(), r.launch(),
                                             {.experts = false, .allocator = allocator});
    r.machine->synchronize();
    const std::size_t rows = r.rank == 0 ? 7 : 0;
    const std::map<Part, std::size_t> expected{{Part::table, 4 * received.route.table_words()},
                                               {Part::origins, rows * 16},
                                               {Part::rows, rows * 128},
                                               {Part::weights, rows * 8}};
    EXPECT_EQ(asked, expected);
    EXPECT_EQ(received.experts.data, nullptr);
  });
}

// Two tokens a rank, which each pick both ranks, and a combine whose rows are single floats.
struct Pair {
  Pair(Rank& r, Layout layout) : group(r.group()), out(r.machine->array(Type::float32, 2, 1)) {
    Scenario scenario = uniform({2, 2}, 2, {0, 1});
    scenario.layout = layout;
    const Trial trial(scenario, group, *r.machine);
    route = group.dispatch(trial.tokens(), trial.routing(), r.launch()).route;
    r.machine->synchronize();
  }

  Group group;
  Array out;
  Route route;
};

TEST_P(Suite, PickValuesCanBeAddedOverRanks) {
  run(2, [](Rank& r) {
    Pair pair(r, Layout::compact);
    const Array rows = r.machine->upload(std::vector<float>(4), Type::float32, 4, 1);
    const Array values = r.machine->upload(std::vector<float>(8, r.rank == 0 ? 1 : 10), Type::float32, 4, 2);
    const Array back = r.machine->array(Type::float32, 2, 2);
    for (const bool add : {false, true}) {
      pair.group.combine({.rows = rows, .pick_values = values}, pair.route,
                         {.out = pair.out, .pick_values = back, .add_pick_values = add}, r.launch());
      EXPECT_EQ(r.machine->download<float>(back),
                add ? std::vector<float>(4, 11) : (std::vector<float>{1, 10, 1, 10}));
    }
  });
}

TEST_P(Suite, CombineFollowsRewrittenOrigins) {
  run(2, [](Rank& r) {
    Pair pair(r, Layout::expanded);
    std::vector<int> origins = r.machine->download<int>(pair.route.origins);
    const std::array moved{1, 0, 2, 3};  // the last lies past the rows that are passed
    for (int token = 0; token < 4; ++token) origins.at(4 * token + 2 + r.rank) = moved.at(token);
    r.machine->write(pair.route.origins.data, std::as_bytes(std::span(origins)));
    const Array rows = r.machine->upload(std::vector<float>{1, 2, 4}, Type::float32, 3, 1);
    pair.group.combine({.rows = rows}, pair.route, {.out = pair.out}, r.launch());
    const std::vector<float> sums = r.machine->download<float>(pair.out);
    EXPECT_THAT(sums,
                testing::Pointwise(testing::NanSensitiveFloatEq(),
                                   r.rank == 0 ? std::vector<float>{4, 2} : std::vector<float>{8, NAN}));
  });
}

TEST_P(Suite, AWaitCanBeInterrupted) {
  run(2, [](Rank& r) {
    int polls = 0;
    r.options.timeout = 1h;
    r.options.interrupted = [&] { return ++polls == 3; };
    if (r.rank == 1) r.options.interrupted = nullptr;
    Group group = r.group();
    Trial trial(scattered({5, 6}, 6, 2), group, *r.machine);
    if (r.rank == 0)
      r.failure_of<Timeout>(group, 1, [&] { group.dispatch(trial.tokens(), trial.routing(), r.launch()); });
    group.reset();
    trial.round_trip(r.launch());
  });
}

TEST_P(CpuOnly, AnInterruptedCallThatEndsWellLeavesTheDeadlineAlone) {
  run(2, [](Rank& r) {
    bool asked = false;
    // The peer comes while this rank is being asked, so there is nothing left to wait for.
    if (r.rank == 0) {
      r.options.interrupted = [&] {
        if (std::exchange(asked, true)) return false;
        r.barrier();
        r.barrier();
        throw std::runtime_error("Ctrl-C");
      };
    }
    Group group = r.group();
    if (r.rank == 1) r.barrier();
    group.barrier();
    if (r.rank == 1) r.barrier();
    if (r.rank == 1) std::this_thread::sleep_for(100ms);
    group.barrier();
  });
}

TEST_P(GpuOnly, ACallCanFollowAnotherStream) {
  run(2, [](Rank& r) {
    const auto other = harness::Machine::open(Device::cuda, r.rank);
    Group group = r.group();
    const Trial trial(scattered({50, 60}, 6, 2), group, *r.machine);
    const ConstView& rows = trial.tokens().rows;
    const Array late = other->array(rows.type, rows.rows, rows.columns);
    const Array ballast = other->array(Type::byte, 1 << 30, 1);
    r.barrier();
    for (int i = 0; i < 20; ++i) other->fill(ballast.data, std::byte{0}, ballast.rows);
    other->copy(late.data, rows.data, rows.rows * trial.scenario().row_bytes());
    Tokens tokens = trial.tokens();
    tokens.rows = late;
    Launch launch = r.launch();
    launch.after = other->stream();
    trial.check(group.dispatch(tokens, trial.routing(), launch));
    r.barrier();
  });
}

}  // namespace
}  // namespace ferry::test
