// A GPU's kernels run on while their process is stopped, but hear nothing from other nodes, and a killed
// process takes a while to let go of its GPU. Here a CPU's calls meet the same.
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "tests/losses.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;

// Of this process. It goes on once `goes_on` is set.
void stop_proxy(std::atomic<bool>& goes_on) {
  static std::atomic<bool> stopped;
  static std::atomic<bool>* release = nullptr;
  release = &goes_on;
  const auto stand_still = [](int) {
    for (stopped = true; !*release;) ::usleep(1000);
  };
  ASSERT_NE(std::signal(SIGUSR1, stand_still), SIG_ERR);
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name == "ferry-proxy") ::tgkill(::getpid(), std::stoi(task.path().filename()), SIGUSR1);
  }
  wait_until([] { return stopped.load(); });
}

// Rank 2 shares a node with rank 1. It loses its proxy, and its deadline comes first.
void with_stopped_proxy(Device device, OnLoss on_loss,
                        const std::function<void(Rank&, Group&, Trial&)>& body) {
  const auto goes_on = shared_with_ranks<std::atomic<bool>>();
  EXPECT_TRUE(Cast(3, 0).run(device, -1, [&](Rank& r) {
    r.options.node = r.rank == 0 ? "west" : "east";
    r.options.on_loss = on_loss;
    Group group = r.group();
    Trial trial(scattered({20, 20, 20}, 6, 3), group, *r.machine);
    trial.round_trip(r.launch());
    r.barrier();
    if (r.rank == 2) stop_proxy(*goes_on);
    r.barrier();
    group.set_timeout(r.rank == 2 ? 1500ms : 3s);
    body(r, group, trial);
    if (r.rank == 0) *goes_on = true;
    r.barrier();
  }));
}

// A rank may get all headers of the first.
void two_barriers(Rank& r, Group& group) {
  group.barrier(r.launch());
  group.barrier(r.launch());
}

TEST_P(Suite, ARankWhoseProxyStandsStillBlamesItself) {
  SKIP_IF_NODES_ARE_SET();
  if (GetParam().ranks == harness::Ranks::threads) GTEST_SKIP() << "it needs a process for each proxy";
  with_stopped_proxy(GetParam().device, OnLoss::fail, [](Rank& r, Group& group, Trial&) {
    r.failure_of<Timeout>(group, 2, [&] { two_barriers(r, group); });
  });
}

TEST_P(Suite, ARankWhoseProxyStandsStillMasksNoOther) {
  SKIP_IF_NODES_ARE_SET();
  if (GetParam().ranks == harness::Ranks::threads) GTEST_SKIP() << "it needs a process for each proxy";
  with_stopped_proxy(GetParam().device, OnLoss::mask, [](Rank& r, Group& group, Trial& trial) {
    if (r.rank == 2) {
      r.failure_of<Timeout>(group, 2, [&] { two_barriers(r, group); });
      return;
    }
    two_barriers(r, group);
    trial.expect(2, Fate::absent);
    trial.round_trip(r.launch());
    EXPECT_THAT(masked_ranks(group), testing::ElementsAre(2)) << r.log();
  });
}

// Rank 2 enters an era twice, and the others' headers are there by then. So it could end a call, and say so,
// before its proxy has passed on that it has ended none.
TEST_P(Suite, WhatARejoinSaysIsNotOvertakenByTheNextCall) {
  SKIP_IF_NODES_ARE_SET();
  if (GetParam().ranks == harness::Ranks::threads) GTEST_SKIP() << "it needs a process for each proxy";
  run(3, [](Rank& r) {
    r.options.node = r.rank < 2 ? "west" : "east";
    Group group = masking_group(r);
    const auto rejoin = [&] { group.rejoin(std::array{2}, false); };
    expel(r, group, 2);
    if (r.rank == 2) {
      rejoin();
      group.set_timeout(100ms);
      r.failure_of<Timeout>(group, 0, [&] { group.barrier(r.launch()); });
    }
    group.set_timeout(5s);
    r.barrier();

    std::atomic<bool> goes_on = false;
    std::jthread timer;
    if (r.rank == 2) {
      std::this_thread::sleep_for(200ms);
      stop_proxy(goes_on);
      timer = std::jthread([&] {
        std::this_thread::sleep_for(200ms);
        goes_on = true;
      });
    }
    rejoin();
    two_barriers(r, group);
    r.machine->synchronize();
    group.check();
    EXPECT_THAT(masked_ranks(group), testing::IsEmpty()) << r.log();
    r.barrier();
  });
}

// Rank 2 shares a node with rank 1. As one that is killed while it holds a GPU, it loses its connections a
// while before it is gone.
void with_slow_death(Device device, OnLoss on_loss, const std::function<void(Rank&, Group&)>& body) {
  const auto dying = shared_with_ranks<std::atomic<bool>>();
  EXPECT_TRUE(Cast(3, 0).run(device, 2, [&](Rank& r) {
    r.options.node = r.rank == 0 ? "west" : "east";
    r.options.on_loss = on_loss;
    std::optional<Group> group = r.group();
    r.barrier();
    if (r.rank != 2) {
      wait_until([&] { return dying->load(); });  // While it closes its group, it is rightly called alive.
      return body(r, *group);
    }
    group.reset();
    std::thread([] {
      std::this_thread::sleep_for(1s);
      ::kill(::getpid(), SIGKILL);
    }).detach();
    *dying = true;
    if (on_loss == OnLoss::mask) ::syscall(SYS_exit, 0);  // of this thread alone
    for (;;) ::pause();
  }));
}

TEST_P(Suite, ARankThatAnotherNodeFindsDeadIsDeadToItsNeighborToo) {
  SKIP_IF_NODES_ARE_SET();
  if (GetParam().ranks == harness::Ranks::threads) GTEST_SKIP() << "a thread cannot be killed";
  with_slow_death(GetParam().device, OnLoss::fail, [](Rank& r, Group& group) {
    EXPECT_THAT(r.failure_of<Timeout>(group, 2, [&] { two_barriers(r, group); }),
                HasSubstr("rank 2 is dead"));
  });
  with_slow_death(GetParam().device, OnLoss::mask, [](Rank& r, Group& group) {
    two_barriers(r, group);
    r.machine->synchronize();
    group.check();
    EXPECT_THAT(r.log(), HasSubstr("rank 2 is dead"));
  });
}

}  // namespace
}  // namespace ferry::test
