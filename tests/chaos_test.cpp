// A random rank is killed, stopped or delayed at a random moment. FERRY_CHAOS_FAULTS and FERRY_CHAOS_SEED
// make the run longer, or another.
#include <unistd.h>

#include <csignal>

#include "tests/losses.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;

enum class Harm : std::uint8_t { kill, stop, delay };

struct Fault {
  explicit Fault(std::int64_t seed) {
    harness::Dice dice(seed);
    harm = static_cast<Harm>(seed % 3);
    masks = seed / 3 % 2 == 1;
    sms = seed / 6 % 2 == 0 ? 2 : 1;  // a rank's only CPU thread has ways of its own
    ranks = 2 + dice.below(3);
    victim = dice.below(ranks);
    after = std::chrono::microseconds(dice.below(20'000));
    delivery = dice.chance() ? Delivery::staged : Delivery::automatic;
    split = dice.below(4) == 0;
    const int tokens = split ? 3 : 1 + dice.below(120);
    scenario = scattered(std::vector(ranks, tokens), 8, 3, seed);
    scenario.hidden = 512;
    scenario.layout = kLayouts.at(dice.below(3));
    scenario.max_tokens = split || dice.chance() ? tokens : 0;
    // Repeated picks can overfill a slab of the default size.
    if (scenario.layout == Layout::slabs) scenario.max_rows = scenario.max_tokens * ranks * scenario.picks;
  }

  Harm harm;
  bool masks;
  int sms;
  int ranks;
  int victim;
  std::chrono::microseconds after{};
  Delivery delivery;
  bool split;
  Scenario scenario;
};

struct Board {
  std::atomic<pid_t> victim;
  std::atomic<int> survivors_done;
  // Where the group masks: the round after which the survivors stop, and the call that they say it was lost
  // in.
  std::atomic<int> last_round;
  std::atomic<std::uint64_t> lost_in;
};

// A masked victim may be missing from the outputs in either way, and otherwise in none.
void check_dispatch(Group& group, Trial& trial, const Fault& fault, const Received& received) {
  const bool lost = fault.masks && group.rank() != fault.victim && group.members()[fault.victim].masked;
  for (const Fate fate : {Fate::present, Fate::absent, Fate::midway}) {
    trial.expect(fault.victim, fate);
    try {
      return trial.check(received);
    } catch (const harness::Mismatch&) {
      if (!lost || fate == Fate::midway) throw;
    }
  }
}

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
  check_dispatch(group, trial, fault, received);
  trial.run_experts(received.route, fault.delivery == Delivery::automatic);
  Received last;
  for (int i = 0; i < (r.on_gpu() ? 1 : 10); ++i) {
    group.combine(trial.expert_rows(), received.route, trial.sum(), launch);
    last = dispatch();
  }
  settle();
  check_dispatch(group, trial, fault, last);
  bool lost = false;
  if (fault.masks) {
    const Array flags = r.machine->array(Type::int32, fault.ranks, 1);
    group.list_masked(flags, r.machine->stream());
    lost = r.machine->download<int>(flags)[fault.victim] != 0;
    expect_flags(r, group, trial, received.route, lost ? std::vector{fault.victim} : std::vector<int>{});
  }
  trial.expect(fault.victim, lost ? Fate::midway : Fate::present);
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

void expect_blame(const Rank& r, const Timeout& timeout, const Fault& fault) {
  EXPECT_EQ(timeout.culprit(), fault.victim) << timeout.what();
  const TimeoutRecord& record = *timeout.record();
  EXPECT_EQ(record.missing.at(0).liveness, fault.harm == Harm::kill ? Liveness::dead : r.still(fault.victim))
      << timeout.what();
  if (fault.harm == Harm::kill) {
    EXPECT_LT(record.waited, record.limit) << timeout.what();
  }
}

void suffer_fatally(Rank& r, Group& group, Trial& trial, const Fault& fault, Board& board) try {
  for (;;) round_trips(r, group, trial, fault);
} catch (const Timeout& timeout) {
  if (r.rank != fault.victim) expect_blame(r, timeout, fault);
  expect_device_to_work(r);
  if (fault.harm == Harm::kill) return;
  // The victim wakes into a call that the others have left, and must fail too. Then all go on.
  if (r.rank != fault.victim && ++board.survivors_done == fault.ranks - 1) ::kill(board.victim, SIGCONT);
  group.set_timeout(30s);
  group.reset();
  round_trips(r, group, trial, fault);
}

// A stopped victim wakes while the others are at work, and writes what it was about to.
void survive(Rank& r, Group& group, Trial& trial, const Fault& fault, Board& board) {
  for (int round = 1; board.last_round == 0 || round <= board.last_round; ++round) {
    round_trips(r, group, trial, fault);
    if (int unset = 0; !masked_ranks(group).empty() &&
                       board.last_round.compare_exchange_strong(unset, round + 3) &&
                       fault.harm == Harm::stop) {
      ::kill(board.victim, SIGCONT);
    }
  }
  ASSERT_THAT(masked_ranks(group), testing::ElementsAre(fault.victim)) << r.log();
  const std::uint64_t mine = group.members()[fault.victim].sequence;
  const std::uint64_t theirs = board.lost_in.exchange(mine);
  EXPECT_TRUE(theirs == 0 || theirs == mine) << theirs << " and " << mine;
  EXPECT_THAT(r.log(), testing::ContainsRegex(
                           fmt::format("^[^;]* timed out: rank {} [^;]*; masked-survivable", fault.victim)));
  expect_device_to_work(r);
  ++board.survivors_done;
  wait_until([&] { return board.survivors_done == fault.ranks - 1; });
  wait_until([&] { return group.members()[fault.victim].rejoining; });
}

void suffer_masked(Rank& r, Group& group, Trial& trial, const Fault& fault, Board& board) {
  try {
    while (r.rank == fault.victim) round_trips(r, group, trial, fault);
    survive(r, group, trial, fault, board);
  } catch (const Timeout& timeout) {
    ASSERT_EQ(r.rank, fault.victim) << timeout.what();
    EXPECT_THAT(timeout.what(), HasSubstr(fmt::format("rank {} has been masked by", r.rank)));
  }
  group.set_timeout(60s);
  group.rejoin(std::array{fault.victim});
  round_trips(r, group, trial, fault);
  EXPECT_THAT(masked_ranks(group), testing::IsEmpty()) << r.log();
}

void suffer(Rank& r, const Fault& fault, Board& board, const Cast& cast) {
  const bool spare = r.rank == fault.ranks;
  if (spare) {
    if (!fault.masks || fault.harm != Harm::kill) return;
    wait_until([&] { return board.survivors_done > 0; });
    cast.replace(r, fault.victim);
  }
  r.options.staging_bytes = kSmallestStaging;
  r.options.sms = r.on_gpu() ? 2 : fault.sms;
  r.options.on_loss = fault.masks ? OnLoss::mask : OnLoss::fail;
  Group group = r.group();
  Trial trial(fault.scenario, group, *r.machine);
  round_trips(r, group, trial, fault);
  if (spare) return;
  r.barrier();
  if (fault.harm == Harm::stop) group.set_timeout(r.on_gpu() ? 2s : 1s);
  std::jthread helper;
  if (r.rank == fault.victim) helper = std::jthread([&] { strike(fault, board); });
  if (r.rank == (fault.victim + 1) % fault.ranks && fault.harm != Harm::kill)
    helper = std::jthread([&] { stop_victim(fault, board); });
  if (fault.harm != Harm::delay)
    return (fault.masks ? suffer_masked : suffer_fatally)(r, group, trial, fault, board);

  for (int round = 0; round < (r.on_gpu() ? 3 : 8); ++round) round_trips(r, group, trial, fault);
  helper = {};
  r.barrier();
  EXPECT_EQ(r.log(), "");
}

TEST_P(Suite, Chaos) {
  if (GetParam().ranks == harness::Ranks::threads) GTEST_SKIP() << "a thread cannot be killed";
  const int first = setting("FERRY_CHAOS_SEED", 0);
  const int faults = setting("FERRY_CHAOS_FAULTS", GetParam().device == Device::cpu ? 48 : 6);
  for (int seed = first; seed < first + faults && !HasFailure(); ++seed) {
    const Fault fault(seed);
    const auto board = shared_with_ranks<Board>();
    const Cast cast(fault.ranks);
    EXPECT_TRUE(cast.run(GetParam().device, fault.harm == Harm::kill ? fault.victim : -1,
                         [&](Rank& r) { suffer(r, fault, *board, cast); }))
        << "FERRY_CHAOS_SEED=" << seed;
  }
}

}  // namespace
}  // namespace ferry::test
