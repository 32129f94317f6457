// A random rank is killed, stopped or delayed at a random moment. FERRY_CHAOS_FAULTS and FERRY_CHAOS_SEED
// make the run longer, or another.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;

enum class Harm : std::uint8_t { kill, stop, delay };

struct Fault {
  explicit Fault(std::int64_t seed) {
    auto draw = [seed, turn = 0](int bound) mutable {
      return static_cast<int>(harness::hash({seed, ++turn}) % bound);
    };
    harm = static_cast<Harm>(seed % 3);
    ranks = 2 + draw(3);
    victim = draw(ranks);
    after = std::chrono::microseconds(draw(20'000));
    delivery = draw(2) == 0 ? Delivery::staged : Delivery::automatic;
    split = draw(4) == 0;
    const int tokens = split ? 3 : 1 + draw(120);
    scenario = scattered(std::vector(ranks, tokens), 8, 3, seed);
    scenario.hidden = 512;
    scenario.layout = kLayouts.at(draw(2));
    scenario.max_tokens = split || draw(2) == 0 ? tokens : 0;
  }

  Harm harm;
  int ranks;
  int victim;
  std::chrono::microseconds after{};
  Delivery delivery;
  bool split;
  Scenario scenario;
};

// In memory that all ranks share, since the victim takes the rendezvous with it.
struct Board {
  std::atomic<pid_t> victim;
  std::atomic<int> survivors_done;
};

// Whatever a call returns is checked, unless the call has failed. A burst of unchecked calls comes first, so
// that most of the time is spent inside Ferry.
void round_trips(Rank& r, Group& group, Trial& trial, const Fault& fault) {
  const Launch launch = r.launch(fault.delivery);
  const auto dispatch = [&] {
    if (!fault.split) return group.dispatch(trial.tokens(), trial.routing(), launch);
    Sent sent = group.send_dispatch(trial.tokens(), trial.routing(), launch);
    sent.pending.receive();
    return sent.received;
  };
  const auto settle = [&] {
    r.machine->synchronize();
    group.check();
  };
  const Received received = dispatch();
  settle();
  trial.check(received);
  trial.run_experts(received.route, fault.delivery == Delivery::automatic);
  for (int i = 0; i < (r.on_gpu() ? 1 : 10); ++i) {
    group.combine(trial.expert_rows(), received.route, trial.sum(), launch);
    dispatch();
  }
  settle();
  trial.check_sum();
}

void strike(const Fault& fault, Board& board) {
  std::this_thread::sleep_for(fault.after);
  if (fault.harm == Harm::kill) ::kill(::getpid(), SIGKILL);
  board.victim = ::getpid();
}

// It is stopped by its neighbor, which can also let it go on.
void stop_victim(const Fault& fault, Board& board) {
  while (board.victim == 0) std::this_thread::sleep_for(200us);
  ::kill(board.victim, SIGSTOP);
  if (fault.harm == Harm::stop) return;
  std::this_thread::sleep_for(50ms + 5 * fault.after);
  ::kill(board.victim, SIGCONT);
}

void expect_blame(const Timeout& timeout, const Fault& fault) {
  EXPECT_EQ(timeout.culprit(), fault.victim) << timeout.what();
  const TimeoutRecord& record = *timeout.record();
  EXPECT_EQ(record.missing.at(0).liveness, fault.harm == Harm::kill ? Liveness::dead : Liveness::stopped)
      << timeout.what();
  if (fault.harm == Harm::kill) {
    EXPECT_LT(record.waited, record.limit) << timeout.what();
  }
}

void suffer(Rank& r, const Fault& fault, Board& board) {
  r.options.staging_bytes = kSmallestStaging;
  r.options.sms = 2;
  Group group = r.group();
  Trial trial(fault.scenario, group, *r.machine);
  round_trips(r, group, trial, fault);
  if (fault.harm == Harm::stop) group.set_timeout(r.on_gpu() ? 2s : 1s);
  r.barrier();
  std::jthread helper;
  if (r.rank == fault.victim) helper = std::jthread([&] { strike(fault, board); });
  if (r.rank == (fault.victim + 1) % fault.ranks && fault.harm != Harm::kill)
    helper = std::jthread([&] { stop_victim(fault, board); });
  try {
    for (int round = 0; fault.harm != Harm::delay || round < (r.on_gpu() ? 3 : 8); ++round)
      round_trips(r, group, trial, fault);
    helper = {};
    r.barrier();
  } catch (const Timeout& timeout) {
    ASSERT_NE(fault.harm, Harm::delay) << timeout.what();
    if (r.rank != fault.victim) expect_blame(timeout, fault);
    expect_device_to_work(r);
    if (fault.harm == Harm::kill) return;
    // The victim wakes into a call that the others have left, and must fail too. Then all go on.
    if (r.rank != fault.victim && ++board.survivors_done == fault.ranks - 1) ::kill(board.victim, SIGCONT);
    group.set_timeout(30s);
    group.reset();
    round_trips(r, group, trial, fault);
  }
}

int setting(const char* name, int otherwise) {
  const char* const text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): there is one thread so far
  return text != nullptr ? std::stoi(text) : otherwise;
}

TEST_P(Suite, Chaos) {
  if (GetParam().ranks == harness::Ranks::threads) GTEST_SKIP() << "a thread cannot be killed";
  void* const memory =
      ::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const int first = setting("FERRY_CHAOS_SEED", 0);
  const int faults = setting("FERRY_CHAOS_FAULTS", GetParam().device == Device::cpu ? 18 : 3);
  for (int seed = first; seed < first + faults && !HasFailure(); ++seed) {
    const Fault fault(seed);
    Board& board = *std::construct_at(static_cast<Board*>(memory));
    const auto body = [&](const Membership& membership) {
      // Killing one client of MPS can take the others with it.
      ::setenv("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent", 1);  // NOLINT(concurrency-mt-unsafe): as above
      Rank rank(membership, GetParam().device);
      suffer(rank, fault, board);
      return !HasFailure();
    };
    EXPECT_TRUE(harness::launch(fault.ranks, harness::Ranks::processes, body,
                                fault.harm == Harm::kill ? fault.victim : -1))
        << "FERRY_CHAOS_SEED=" << seed;
  }
  ::munmap(memory, sizeof(Board));
}

}  // namespace
}  // namespace ferry::test
