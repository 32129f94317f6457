// A group that masks takes back a rank that was only paused, or a replacement.
#include <unistd.h>

#include <csignal>

#include "tests/losses.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::ThrowsMessage;

TEST_P(Suite, RejoiningLetsInOnlyTheRanksThatAreNamedAndCome) {
  run(4, [](Rank& r) {
    Group group = masking_group(r);
    Trial trial(scattered({5, 5, 5, 5}, 8, 3), group, *r.machine);
    r.barrier();
    const Received old = trial.round_trip(r.launch());
    r.barrier();
    for (const int rank : {2, 3}) expel(r, group, rank);
    if (r.rank == 3) {
      group.set_timeout(100ms);
      EXPECT_THAT([&] { group.rejoin(std::array{3}); },
                  ThrowsMessage<Timeout>(HasSubstr("did not let rank 3 in")));
    }
    r.barrier();
    if (r.rank < 3) {
      group.rejoin(std::array{2});
      trial.expect(3, Fate::absent);
      trial.round_trip(r.launch());
      EXPECT_THAT(
          r.failure_of<Refused>(group, 0, [&] { group.redispatch(trial.tokens(), old.route, r.launch()); }),
          HasSubstr("from before ranks rejoined"));
      expect_flags(r, group, trial, old.route, {-1, 0, 1, 2, 3});
    }
    r.barrier();
    if (r.rank < 3) {
      if (r.rank == 0) group.set_timeout(1s);
      group.rejoin(std::array{3});
      group.set_timeout(30s);
      EXPECT_THAT(masked_ranks(group), ElementsAre(3));
      trial.round_trip(r.launch());
    }
    group.set_timeout(30s);
    r.barrier();
    group.rejoin(std::array{3});  // It has missed two eras.
    trial.expect(3, Fate::present);
    trial.round_trip(r.launch());
  });
}

// Ranks 2 and 3 both wait, the survivors come apart, and they let in only rank 2.
TEST_P(Suite, ARankThatIsLetInDoesNotFollowOneThatIsNot) {
  run(4, [](Rank& r) {
    Group group = masking_group(r);
    Trial trial(scattered({5, 5, 5, 5}, 8, 3), group, *r.machine);
    for (const int rank : {2, 3}) expel(r, group, rank);
    if (r.rank < 2) wait_until([&] { return group.members()[2].rejoining && group.members()[3].rejoining; });
    if (r.rank == 1) std::this_thread::sleep_for(100ms);
    if (r.rank < 3) {
      group.rejoin(std::array{2});
      trial.expect(3, Fate::absent);
      trial.round_trip(r.launch());
    }
    group.rejoin(std::array{3});
    trial.expect(3, Fate::present);
    trial.round_trip(r.launch());
  });
}

TEST_P(Suite, RanksThatRejoinWithoutWaitingKeepInStep) {
  run(4, [](Rank& r) {
    Group group = masking_group(r);
    Trial trial(scattered({5, 5, 5, 5}, 8, 3), group, *r.machine);
    for (const int rank : {2, 3}) expel(r, group, rank);
    if (r.rank >= 2) r.barrier();
    for (const int rank : {2, 3}) group.rejoin(std::array{rank}, false);
    if (r.rank < 2) r.barrier();
    // A rejoin waits for the whole device, and so for the kernel of any thread that is waiting for this rank.
    if (r.on_gpu() && GetParam().ranks == harness::Ranks::threads) r.barrier();
    trial.round_trip(r.launch());

    // Rank 3 lets itself in, and no one comes.
    expel(r, group, 3);
    if (r.rank == 3) {
      group.rejoin(std::array{3}, false);
      group.set_timeout(100ms);
      const auto call = [&] {
        group.barrier(r.launch());
        r.machine->synchronize();
        group.check();
      };
      EXPECT_THAT(call, ThrowsMessage<Timeout>(HasSubstr("has not rejoined with this rank; FATAL")));
      group.set_timeout(30s);
    }
    r.barrier();
    group.rejoin(std::array{3}, false);
    r.barrier();
    trial.round_trip(r.launch());
  });
}

TEST_P(Suite, ARankThatRejoinsACallTooEarlyDoesNotGoOnAlone) {
  run(3, [](Rank& r) {
    Group group = masking_group(r);
    Trial trial(scattered({5, 5, 5}, 6, 3), group, *r.machine);
    r.barrier();
    if (r.rank == 0) {
      group.set_timeout(2s);
      EXPECT_THROW(group.reset(), Timeout);
      group.set_timeout(30s);
    } else {
      wait_until([&] { return group.members()[0].rejoining; });
      trial.expect(0, Fate::absent);
      trial.round_trip(r.launch());
    }
    r.barrier();
    group.reset();
    trial.expect(0, Fate::present);
    trial.round_trip(r.launch());
  });
}

struct Script {
  std::atomic<pid_t> victim;
  std::atomic<int> step;      // counts the survivors that have got so far
  std::atomic<int> reported;  // survivors that have logged the stop

  void reach(int steps) {
    ++step;
    wait_until([&] { return step >= 2 * steps; });
  }
};

// Rank 2 is stopped between a dispatch and its combine, and let go on. Then it is killed there, and replaced.
void be_victim(Rank& r, Group& group, Trial& trial, Script& script) {
  script.victim = ::getpid();
  const Received received = group.dispatch(trial.tokens(), trial.routing(), r.launch());
  trial.run_experts(received.route, false);
  r.machine->synchronize();
  wait_until([&] { return script.step >= 2; });  // Its proxy may still have rows for them.
  ::raise(SIGSTOP);
  r.failure_of<Timeout>(group, 2,
                        [&] { group.combine(trial.expert_rows(), received.route, trial.sum(), r.launch()); });
  group.rejoin(std::array{2});
  trial.round_trip(r.launch());
  trial.check(group.dispatch(trial.tokens(), trial.routing(), r.launch()));
  wait_until([&] { return script.step >= 6; });
  ::kill(::getpid(), testing::Test::HasFailure() ? SIGABRT : SIGKILL);
}

void be_survivor(Rank& r, Group& group, Trial& trial, Script& script) {
  for (const bool killed : {false, true}) {
    const Received received = group.dispatch(trial.tokens(), trial.routing(), r.launch());
    trial.check(received);
    trial.run_experts(received.route, false);
    script.reach(killed ? 2 : 1);
    group.set_timeout(killed ? 1h : 2s);
    group.combine(trial.expert_rows(), received.route, trial.sum(), r.launch());
    trial.expect(2, Fate::absent);
    trial.check_sum();
    group.set_timeout(60s);
    expect_flags(r, group, trial, received.route, {2});
    expect_device_to_work(r);
    group.check();
    EXPECT_THAT(r.log(), HasSubstr(killed           ? "rank 2 is dead"
                                   : r.is_remote(2) ? "rank 2 is unreachable"
                                                    : "rank 2 is stopped"));

    // A line gives the victim's state as it is written, so the victim goes on only after the last one.
    if (!killed && ++script.reported == 2) ::kill(script.victim, SIGCONT);
    if (killed) script.reach(4);
    for (int round = 0; round < 3; ++round) trial.round_trip(r.launch());
    const Member lost = group.members()[2];
    EXPECT_EQ(std::tie(lost.masked, lost.sequence), std::make_tuple(true, killed ? 4U : 2U));
    wait_until([&] { return group.members()[2].rejoining; });
    group.rejoin(std::array{2});
    trial.expect(2, Fate::present);
    trial.round_trip(r.launch());
  }
}

TEST_P(Suite, ARankIsStoppedAndRejoinsAndIsKilledAndReplaced) {
  if (GetParam().ranks == harness::Ranks::threads) GTEST_SKIP() << "a thread cannot be killed";
  const auto script = shared_with_ranks<Script>();
  Scenario scenario = scattered({90, 4, 60}, 9, 3);
  scenario.hidden = 1024;
  scenario.layout = Layout::expanded;
  const Cast cast(3);
  EXPECT_TRUE(cast.run(GetParam().device, 2, [&](Rank& r) {
    const bool spare = r.rank == 3;
    if (spare) {
      wait_until([&] { return script->step >= 4; });
      cast.replace(r, 2);
      EXPECT_THAT([&] { masking_group(r); },
                  ThrowsMessage<InvalidArgument>(HasSubstr("still has this rank")));
      EXPECT_THAT([&] { Group(r.membership, r.machine->options()); },
                  ThrowsMessage<InvalidArgument>(HasSubstr("has on_loss fail, and its group has mask")));
      script->step += 2;
      wait_until([&] { return script->step >= 8; });
    }
    Group group = masking_group(r);
    Trial trial(scenario, group, *r.machine);
    if (spare) return static_cast<void>(trial.round_trip(r.launch()));
    r.barrier();
    (r.rank == 2 ? be_victim : be_survivor)(r, group, trial, *script);
  }));
}

}  // namespace
}  // namespace ferry::test
