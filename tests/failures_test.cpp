// A rank that does not come is named, and the device stays usable.
#include <future>
#include <thread>

#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;

TEST_P(Suite, ARankThatNeverCalls) {
  run(4, [](Rank& r) {
    std::promise<int> heard;
    r.options.timeout = 2s;
    r.options.on_failure = [&](const Error& error) { heard.set_value(error.culprit()); };
    Group group = r.group();
    Trial trial(scattered({5, 5, 5, 5}, 16, 4), group, *r.machine);
    r.barrier();
    if (r.rank != 2) {
      const auto dispatch = [&] { group.dispatch(trial.tokens(), trial.routing(), r.launch()); };
      const std::string text = r.failure_of<Timeout>(group, 2, dispatch);
      EXPECT_THAT(text, HasSubstr("dispatch 1 timed out: rank 2 did not make the call"));
      // The first rank to reach the deadline ends the others' waits.
      EXPECT_THAT(text, testing::ContainsRegex("call (within 2 s|before another rank gave up); FATAL"));
      EXPECT_EQ(heard.get_future().get(), 2);
      EXPECT_EQ(r.log(), text + "\n");
      EXPECT_EQ(r.failure_of<Timeout>(group, 2, dispatch), text);
    }
    expect_device_to_work(r);
    group.reset();
    trial.round_trip(r.launch());
  });
}

TEST_P(Suite, ARankThatSendsAndNeverReceives) {
  run(2, [](Rank& r) {
    r.options.timeout = 1s;
    r.options.staging_bytes = kSmallestStaging;
    Group group = r.group();
    Scenario scenario = uniform({300, 0}, 2, {1});
    scenario.hidden = 2048;
    scenario.max_tokens = 300;
    Trial trial(scenario, group, *r.machine);
    Sent sent;
    if (r.rank == 1) sent = group.send_dispatch(trial.tokens(), trial.routing(), r.launch());
    r.barrier();
    if (r.rank == 0) {
      EXPECT_THAT(r.failure_of<Timeout>(group, 1,
                                        [&] { group.dispatch(trial.tokens(), trial.routing(), r.launch()); }),
                  HasSubstr("rank 1 did not take the rows sent to it"));
    }
    expect_device_to_work(r);
    group.reset();
    if (r.rank == 1) {
      EXPECT_THAT([&] { sent.pending.receive(); },
                  testing::ThrowsMessage<InvalidArgument>(HasSubstr("was reset")));
    }
    trial.round_trip(r.launch());
  });
}

TEST_P(Suite, ACombineThatTimesOutLeavesNan) {
  run(2, [](Rank& r) {
    r.options.timeout = 1s;
    Group group = r.group();
    Trial trial(scattered({4, 4}, 8, 2), group, *r.machine);
    r.barrier();
    const Received received = trial.round_trip(r.launch());
    if (r.rank == 0) {
      const View out = trial.sum().out;
      r.machine->fill(out.data, std::byte{}, out.rows * trial.scenario().sum_bytes());
      r.failure_of<Timeout>(
          group, 1, [&] { group.combine(trial.expert_rows(), received.route, trial.sum(), r.launch()); });
      EXPECT_EQ(r.machine->download<std::uint16_t>(out),
                std::vector<std::uint16_t>(out.rows * out.columns, 0xffff));
    }
    r.barrier();
  });
}

// Rank 0 cannot get past rank 2's full ring, so rank 1 waits for rank 0 in vain.
TEST_P(Suite, ARankThatIsOnlyStuckBehindAnotherIsNotBlamed) {
  run(3, [](Rank& r) {
    r.options.timeout = r.rank == 0 ? 3s : 2s;
    r.options.staging_bytes = kSmallestStaging;
    Group group = r.group();
    Scenario scenario = uniform({300, 0, 0}, 3, {1, 2});
    scenario.hidden = 2048;
    scenario.max_tokens = 300;
    Trial trial(scenario, group, *r.machine);
    Sent sent;
    if (r.rank == 2) sent = group.send_dispatch(trial.tokens(), trial.routing(), r.launch());
    r.barrier();
    if (r.rank != 2) {
      const std::string text = r.failure_of<Timeout>(
          group, 2, [&] { group.dispatch(trial.tokens(), trial.routing(), r.launch()); });
      EXPECT_THAT(text, HasSubstr(r.rank == 0 ? "rank 2 did not take the rows sent to it"
                                              : "rank 2 is not responding, so rank 0 did not send its rows"));
    }
    group.reset();
  });
}

TEST_P(Suite, ALateRankDoesNotSumRowsThatTheirOwnerHasTakenBack) {
  run(2, [](Rank& r) {
    r.options.timeout = r.rank == 0 ? 1s : 30s;
    Group group = r.group();
    Trial trial(scattered({40, 40}, 8, 4), group, *r.machine);
    r.barrier();
    const Received received = trial.round_trip(r.launch(), true);
    const auto combine = [&] {
      group.combine(trial.expert_rows(), received.route, trial.sum(), r.launch(Delivery::direct));
    };
    if (r.rank == 0) r.failure_of<Timeout>(group, 1, combine);
    r.barrier();
    if (r.rank == 1) {
      if (r.is_remote(0)) std::this_thread::sleep_for(1s);  // The barrier does not wait for rank 0's proxy.
      const View out = trial.sum().out;
      r.machine->fill(out.data, std::byte{}, out.rows * trial.scenario().sum_bytes());
      EXPECT_THAT(r.failure_of<Timeout>(group, 1, combine),
                  HasSubstr("rank 1 missed a deadline, and rank 0 has given up on the call"));
      EXPECT_THAT(r.machine->download<std::uint16_t>(out), testing::Each(0xffff));
    }
    group.reset();
    trial.round_trip(r.launch(), true);
  });
}

TEST_P(GpuOnly, AProgramThatOnlyReplaysHearsOfATimeout) {
  run(2, [](Rank& r) {
    std::promise<std::string> heard;
    r.options.timeout = 500ms;
    r.options.on_failure = [&](const Error& error) { heard.set_value(error.what()); };
    Group group = r.group();
    Scenario scenario = scattered({4, 4}, 8, 2);
    scenario.max_tokens = 4;
    Trial trial(scenario, group, *r.machine);
    Received received;
    const auto graph =
        r.machine->capture([&] { received = group.dispatch(trial.tokens(), trial.routing(), r.launch()); });
    r.barrier();
    graph();
    trial.check(received);
    if (r.rank == 0) {
      for (int replay = 0; replay < 50; ++replay) graph();
      std::future<std::string> text = heard.get_future();
      ASSERT_EQ(text.wait_for(20s), std::future_status::ready);
      EXPECT_THAT(text.get(), HasSubstr("dispatch 2 timed out: rank 1"));
      EXPECT_EQ(r.machine->download<int>(received.route.rank_ends()), std::vector(2, 0));
      expect_device_to_work(r);
    }
    r.barrier();
  });
}

// What `call` throws, at once or when the device has run it.
Timeout timeout_of(Rank& r, Group& group, const std::function<void()>& call) {
  try {
    call();
    r.machine->synchronize();
    group.check();
  } catch (const Timeout& timeout) {
    return timeout;
  }
  throw std::runtime_error("the call did not time out");
}

TEST_P(Suite, ATimeoutRecordsEveryMissingRank) {
  run(3, [](Rank& r) {
    r.options.preface = [](const TimeoutRecord& record) { return record.phase + "! "; };
    Group group = r.group();
    Trial trial(scattered({5, 5, 5}, 9, 2), group, *r.machine);
    trial.round_trip(r.launch());
    r.barrier();
    if (r.rank == 0) {
      group.set_timeout(300ms);
      const Timeout timeout = timeout_of(r, group, [&] { group.barrier(r.launch()); });
      const TimeoutRecord& record = *timeout.record();
      EXPECT_EQ(
          std::tie(record.rank, record.operation, record.sequence, record.phase, record.file, record.limit),
          std::make_tuple(0, "barrier", 3U, "headers", "src/core/handshake.hpp", 300ms));
      EXPECT_GE(record.waited, record.limit);
      const auto late = [&](int rank) {
        const std::string node = r.is_remote(2) ? " on " + harness::node_of(rank, node_size()) : "";
        return fmt::format("rank {}{} (alive but late; finished combine 2; headed is 2, expected 3)", rank,
                           node);
      };
      ASSERT_EQ(record.missing.size(), 2);
      EXPECT_EQ(record.missing[0].rank + record.missing[1].rank, 3);
      EXPECT_THAT(timeout.what(),
                  AllOf(testing::StartsWith("headers! ferry: rank 0: barrier 3 timed out: rank "),
                        HasSubstr(fmt::format("of 0.3 for headers at {}:{}.", record.file, record.line)),
                        HasSubstr(late(1)), HasSubstr(late(2))));
    }
    r.barrier();
  });
}

TEST_P(Suite, ADeadlineChangesUnderARunningCallAndThePeersHear) {
  run(3, [](Rank& r) {
    r.options.timeout = 1h;
    Group group = r.group();
    EXPECT_THROW(group.set_timeout(0ms), InvalidArgument);
    const auto graph = r.machine->capture([&] { group.barrier(r.launch()); });
    r.barrier();
    const std::jthread changer([&] {
      std::this_thread::sleep_for(100ms);
      if (r.rank == 0) group.set_timeout(200ms);
    });
    if (r.rank != 2) {
      const Timeout timeout = timeout_of(r, group, graph);
      EXPECT_EQ(timeout.culprit(), 2);
      EXPECT_THAT(timeout.what(), HasSubstr(r.rank == 0 ? "within 0.2 s" : "before another rank gave up"));
    }
    r.barrier();
  });
}

// Rank 1 gives up on rank 2 in lane 1. So it is missing from lane 0 too, where rank 0 waits.
TEST_P(Suite, AVerdictReachesTheOtherLanes) {
  run(3, [](Rank& r) {
    r.options.timeout = 1h;
    Group group = r.group();
    Scenario scenario = scattered({1, 1, 1}, 3, 1);
    scenario.max_tokens = 1;
    Trial trial(scenario, group, *r.machine);
    Launch launch = r.launch();
    launch.lane = 1;
    Sent sent;
    if (r.rank == 0) sent = group.send_dispatch(trial.tokens(), trial.routing(), launch);
    r.machine->synchronize();
    r.barrier();
    if (r.rank == 0) r.failure_of<Timeout>(group, 2, [&] { group.barrier(r.launch()); });
    if (r.rank == 1) {
      group.set_timeout(200ms);
      r.failure_of<Timeout>(group, 2, [&] { group.dispatch(trial.tokens(), trial.routing(), launch); });
      group.set_timeout(30s);
    }
    group.reset();
    if (r.rank == 2) std::this_thread::sleep_for(100ms);  // no verdict outlives the reset
    trial.round_trip(r.launch());
  });
}

TEST_P(Suite, TheStatisticsNameALateRank) {
  run(3, [](Rank& r) {
    Group group = r.group();
    // A wait for another node includes the way there: a few time slices, where proxies share cores with
    // ranks.
    const int calls = node_size() > 0 ? 10 : 100;
    const std::chrono::nanoseconds delay = node_size() > 0 ? 200ms : 5ms;
    for (int call = 0; call < calls; ++call) {
      r.barrier();
      if (r.rank == 1) std::this_thread::sleep_for(delay);
      group.barrier(r.launch());
      r.machine->synchronize();
    }
    const std::vector<Traffic> traffic = group.traffic();
    if (r.rank == 1) return;
    EXPECT_GT(traffic[1].waited_ns, calls * delay.count() / 2);
    EXPECT_LT(traffic[2 - r.rank].waited_ns, traffic[1].waited_ns / 2);
  });
}

TEST_P(Suite, BadOptionsFailOnEveryRank) {
  run(3, [](Rank& r) {
    const GroupOptions good = r.options;
    const auto expect = [&](const std::function<void(GroupOptions&)>& spoil, const char* text) {
      r.options = good;
      if (r.rank == 2) spoil(r.options);
      EXPECT_THAT([&] { static_cast<void>(r.group()); },
                  testing::ThrowsMessage<InvalidArgument>(AllOf(HasSubstr("rank 2"), HasSubstr(text))));
    };
    expect([](GroupOptions& options) { options.lanes = 0; }, "lanes is 0; it must be from 1 to 16");
    expect([](GroupOptions& options) { options.lanes = 2; }, "has lanes 2, and rank 0 has 3");
    expect([](GroupOptions& options) { options.staging_bytes = 5; }, "has staging_bytes 5");
    expect([](GroupOptions& options) { options.timeout = 0s; }, "timeout");
    expect([](GroupOptions& options) { options.sms = 1000; }, "SMs, not 1000");
  });
}

}  // namespace
}  // namespace ferry::test
