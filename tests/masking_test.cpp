// A group that masks goes on without a lost rank.
#include "tests/losses.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::ThrowsMessage;

Scenario varied(int tokens, Layout layout, int variant) {
  Scenario scenario = scattered({tokens, 70, tokens - 1}, 7, 3, variant);
  scenario.hidden = variant == 4 ? 9000 : 600;
  scenario.layout = layout;
  scenario.alignment = 4;
  scenario.scales = 3;
  scenario.max_tokens = variant % 2 == 0 ? 150 : 0;
  scenario.pick_values = true;
  scenario.biases = variant % 3;
  scenario.weighting = layout == Layout::slabs ? Weighting::at_source : Weighting::at_expert;
  return scenario;
}

// Rank 1 takes no part. Batches go round their rings many times, or are sent ahead.
TEST_P(Suite, EveryLayoutAndSizeGoesOnWithoutARank) {
  run(3, [](Rank& r) {
    Group group = masking_group(r);
    if (r.rank == 0) group.mask(1, r.machine->stream());
    int variant = 0;
    for (const int tokens : {2, 150}) {
      for (const Layout layout : kLayouts) {
        const Scenario scenario = varied(tokens, layout, ++variant);
        if (r.rank == 1) continue;
        Trial trial(scenario, group, *r.machine);
        trial.expect(1, Fate::absent);
        const Received received = trial.round_trip(r.launch());
        expect_flags(r, group, trial, received.route, {1});
        trial.check(group.redispatch(trial.tokens(), received.route, r.launch(), trial.outputs()));
      }
    }
    r.barrier();
    const Member lost = group.members()[1];
    EXPECT_EQ(std::tie(lost.masked, lost.lane, lost.sequence), std::make_tuple(true, 0, 1U));
    EXPECT_THAT(masked_ranks(group), ElementsAre(1));
    if (r.rank == 2) {
      EXPECT_THAT(r.log(), HasSubstr("timed out: rank 1 was lost to rank 0; masked-survivable"));
    }
    if (r.rank == 1) {
      EXPECT_THAT(
          r.failure_of<Timeout>(group, 1, [&] { group.barrier(r.launch()); }),
          HasSubstr("rank 1 has been masked by rank 0; FATAL, later calls fail until this rank rejoins"));
    }
    r.barrier();
    group.rejoin(std::array{1});
    Trial(scattered({9, 9, 9}, 7, 3), group, *r.machine).round_trip(r.launch());
    EXPECT_THAT(masked_ranks(group), IsEmpty());
  });
}

// Rank 2 sends its header and takes no rows. So rank 0 is stuck, and rank 1 behind it, with the shorter
// deadline.
TEST_P(Suite, ARankThatIsOnlyStuckBehindAnotherIsNotMasked) {
  run(3, [](Rank& r) {
    std::vector<TimeoutRecord> heard;
    r.options.on_failure = [&](const Error& error) {
      heard.push_back(*dynamic_cast<const Timeout&>(error).record());
    };
    Group group = masking_group(r);
    for (const Layout layout : kLayouts) {
      Scenario scenario = uniform({300, 5, 3}, 6, {3, 4, 1, 0});
      scenario.ids[2] = {0, 1, 1, 5, -1, 0, 4, 4};
      scenario.hidden = 2048;
      scenario.scales = 2;
      scenario.layout = layout;
      scenario.max_tokens = 300;
      Trial trial(scenario, group, *r.machine);
      Sent sent;
      if (r.rank == 2) sent = group.send_dispatch(trial.tokens(), trial.routing(), r.launch());
      r.machine->synchronize();
      r.barrier();
      group.set_timeout(r.rank == 0 ? 1s : 600ms);
      if (r.rank != 2) {
        const Received received = group.dispatch(trial.tokens(), trial.routing(), r.launch());
        r.machine->synchronize();
        group.set_timeout(30s);
        trial.expect(2, Fate::midway);
        trial.check(received);
        trial.check(group.redispatch(trial.tokens(), received.route, r.launch()));
        trial.run_experts(received.route, false);
        group.combine(trial.expert_rows(), received.route, trial.sum(), r.launch());
        trial.expect(2, Fate::absent);
        trial.check_sum();
        group.check();
        EXPECT_THAT(masked_ranks(group), ElementsAre(2));
        ASSERT_EQ(heard.size(), 1);
        EXPECT_TRUE(heard[0].masked);
        EXPECT_EQ(heard[0].missing.at(0).rank, 2);
        EXPECT_EQ(group.members()[2].sequence, 1);
        heard.clear();
      }
      group.set_timeout(30s);
      r.barrier();
      group.reset();
    }
  });
}

TEST_P(Suite, ARouteKeepsTheRowsOfARankThatIsLostAfterItsDispatch) {
  run(3, [](Rank& r) {
    Group group = masking_group(r);
    for (const Layout layout : kLayouts) {
      Scenario scenario = scattered({40, 30, 50}, 8, 4);
      scenario.hidden = 1024;
      scenario.layout = layout;
      scenario.alignment = 8;
      scenario.zero_padding = true;
      Trial trial(scenario, group, *r.machine);
      r.barrier();
      const Received received = trial.round_trip(r.launch());
      r.barrier();
      if (r.rank == 0) {
        group.mask(0, r.machine->stream());
      } else {
        trial.expect(0, Fate::after);
        trial.check(group.redispatch(trial.tokens(), received.route, r.launch(), trial.outputs()));
      }
      r.barrier();
      group.reset();
    }
  });
}

TEST_P(Suite, GraphsOutliveALossAndARejoin) {
  run(3, [](Rank& r) {
    Group group = masking_group(r);
    Scenario scenario = scattered({6, 6, 6}, 9, 3);
    scenario.layout = Layout::slabs;
    scenario.max_tokens = 6;
    Trial trial(scenario, group, *r.machine);
    const Array flags = r.machine->array(Type::int32, 3, 1);
    Received received;
    const auto graph = r.machine->capture([&] {
      received = group.dispatch(trial.tokens(), trial.routing(), r.launch());
      group.list_masked(flags, r.machine->stream());
    });
    const auto replay = [&](Fate fate) {
      graph();
      trial.expect(0, fate);
      trial.check(received);
      EXPECT_THAT(r.machine->download<int>(flags), ElementsAre(fate == Fate::absent ? 1 : 0, 0, 0));
    };
    r.barrier();
    for (int round = 0; round < 2; ++round) {
      replay(Fate::present);
      r.barrier();
      if (r.rank == 1) group.set_timeout(300ms);
      if (r.rank != 0) replay(Fate::absent);
      group.set_timeout(30s);
      r.barrier();
      // Rank 0 has not noticed.
      if (r.rank != 0) wait_until([&] { return group.members()[0].rejoining; });
      group.rejoin(std::array{0});
    }
    replay(Fate::present);
    if (r.rank == 1) {
      EXPECT_THAT(
          r.log(),
          HasSubstr("dispatch 2 timed out: rank 0 did not make the call within 0.3 s; masked-survivable"));
    }
  });
}

// Only rank 0 sees rank 2's refusal. Rank 1 has masked that rank, and would wait for rank 0's rows.
TEST_P(Suite, ARefusalThatOnlySomeRanksHaveSeenEndsTheCall) {
  run(3, [](Rank& r) {
    Group group = masking_group(r);
    Scenario scenario = uniform({200, 200, 1}, 3, {0, 1});
    scenario.hidden = 1024;
    scenario.max_tokens = 200;
    Trial trial(scenario, group, *r.machine);
    r.barrier();
    if (r.rank == 2) {
      EXPECT_THROW(group.refuse("is unwell", r.launch()), InvalidArgument);
    }
    r.machine->synchronize();
    r.barrier();
    if (r.rank == 1) group.mask(2, r.machine->stream());
    // If it had to wait for a header, it would take over that mask and never see the refusal.
    if (r.rank == 0) std::this_thread::sleep_for(500ms);
    if (r.rank != 2) {
      const auto dispatch = [&] { group.dispatch(trial.tokens(), trial.routing(), r.launch()); };
      EXPECT_THAT(
          r.failure_of<Refused>(group, r.rank == 0 ? 2 : 0, dispatch),
          HasSubstr(r.rank == 0 ? "rank 2 is unwell" : "rank 0 turned the call down over a rank that"));
      trial.expect(2, Fate::absent);
      trial.round_trip(r.launch());
      EXPECT_THAT(masked_ranks(group), ElementsAre(2));
    }
    r.barrier();
  });
}

TEST_P(Suite, RanksThatWaitInDifferentLanesFailAtLast) {
  run(2, [](Rank& r) {
    Group group = masking_group(r);
    group.set_timeout(r.rank == 0 ? 500ms : 30s);
    Launch launch = r.launch();
    launch.lane = r.rank;
    r.barrier();
    if (r.rank == 0) {
      EXPECT_THAT(r.failure_of<Timeout>(group, 1, [&] { group.barrier(launch); }),
                  AllOf(HasSubstr("look for calls in different lanes"), HasSubstr("FATAL")));
    } else {
      group.barrier(launch);
      r.machine->synchronize();
      group.check();
      EXPECT_THAT(r.log(), HasSubstr("rank 0 has dropped out; masked-survivable"));
    }
    group.set_timeout(30s);
    r.barrier();
    group.reset();
    Trial(scattered({3, 3}, 4, 2), group, *r.machine).round_trip(r.launch());
  });
}

TEST_P(Suite, TheMaskCallsCheckTheirArguments) {
  run(2, [](Rank& r) {
    const auto fails = [](const std::function<void()>& call, const char* text) {
      EXPECT_THAT(call, ThrowsMessage<InvalidArgument>(HasSubstr(text)));
    };
    fails([&] { r.group().mask(0); }, "has a group that does not mask");
    r.options.on_loss = r.rank == 0 ? OnLoss::fail : OnLoss::mask;
    fails([&] { static_cast<void>(r.group()); }, "rank 1 has on_loss mask, and rank 0 has fail");
    Group group = masking_group(r);
    fails([&] { group.mask(2); }, "passed rank 2; expected 0 to 1");
    fails([&] { group.rejoin(std::array{-1}); }, "passed rank -1");
    fails([&] { group.list_masked(r.machine->array(Type::int32, 3, 1)); }, "expected [2, 1]");
    fails([&] { group.flag_lost_tokens({}, {}); }, "a route that no dispatch has made");
    fails([&] { replacement(directory_store("/nonexistent"), 0); }, "the store knows no rank 0");
    Trial(scattered({3, 3}, 4, 2), group, *r.machine).round_trip(r.launch());
  });
}

}  // namespace
}  // namespace ferry::test
