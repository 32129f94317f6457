// The scales of slabs by column, which clerks write if all rows went ahead. Each trial has data of its own,
// so that nothing an earlier call left in the pool, or in the list of rows, can pass for this one's.
#include <csignal>

#include "tests/losses.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;

constexpr int kCrews = 3;

Scenario by_column(Scenario scenario, int scales, std::int64_t slab_rows) {
  scenario.layout = Layout::slabs;
  scenario.scale_order = ScaleOrder::column_major;
  scenario.scales = scales;
  for (int rank = 0; rank < scenario.ranks(); ++rank)
    scenario.max_tokens = std::max<std::int64_t>(scenario.max_tokens, scenario.tokens(rank));
  scenario.max_rows = slab_rows;
  return scenario;
}

TEST_P(Suite, ScalesByColumnFollowTheirRows) {
  run(3, [](Rank& r) {
    r.options.sms = kCrews;
    Group group = r.group();
    int seed = 0;
    // Even and uneven placements, most experts without a row, and more scales than a lane loads at once.
    for (const auto& [experts, scales] : {std::pair(24, 56), {7, 56}, {900, 67}, {24, 131}, {24, 56}}) {
      Scenario scenario = by_column(scattered({70, 0, 45}, experts, 4, ++seed), scales, 101);
      scenario.zero_padding = seed % 2 == 0;
      scenario.alignment = scenario.zero_padding ? 4 : 1;
      Trial trial(scenario, group, *r.machine);
      const Received received = trial.round_trip(r.launch(Delivery::staged));

      scenario.seed += 100;
      Trial again(scenario, group, *r.machine);
      again.check(group.redispatch(again.tokens(), received.route, r.launch(), again.outputs()));

      scenario.seed += 100;
      Trial split(scenario, group, *r.machine);
      Sent sent = group.send_dispatch(split.tokens(), split.routing(), r.launch(), split.outputs());
      sent.pending.receive();
      split.check(sent.received);
    }
  });
}

void replay_and_then_wait_for_counts(Rank& r, Group& group, Scenario scenario) {
  Trial replayed(scenario, group, *r.machine);
  Received received;
  const auto graph = r.machine->capture([&] {
    received = group.dispatch(replayed.tokens(), replayed.routing(), r.launch(), replayed.outputs());
  });
  r.barrier();
  for (int replay = 0; replay < 3; ++replay) {
    graph();
    replayed.check(received);
    const View scales = received.scales;
    r.machine->fill(scales.data, std::byte{}, scales.rows * scales.row_stride * size_of(scales.type));
  }

  group.reset();
  ++scenario.seed;
  scenario.max_tokens = scenario.max_rows = 0;
  Trial(scenario, group, *r.machine).round_trip(r.launch(Delivery::staged));
}

// A GPU does not list with vector copies, or with a placement.
TEST_P(Suite, ScalesByColumnInCallsOfOtherKinds) {
  for (const std::vector<int>& owners : {std::vector<int>{}, {1, 0, 0, 1, 1, 0}}) {
    run(3, [&](Rank& r) {
      r.options.sms = kCrews;
      r.options.force_vector_copies = r.rank == 1;
      Group group = r.group();
      Scenario scenario = by_column(scattered({40, 55, 30}, 6, 3), 56, 125);
      scenario.owners = owners;
      replay_and_then_wait_for_counts(r, group, scenario);
    });
  }
}

TEST_P(Suite, ScalesByColumnAtTheLimitsOfTheList) {
  run(2, [](Rank& r) {
    r.options.sms = kCrews;
    Group group = r.group();
    // Rank 1's notes go round their ring.
    Trial streamed(by_column(scattered({50, 3000}, 8, 2, 1), 56, 1000), group, *r.machine);
    streamed.round_trip(r.launch(Delivery::automatic));
    // Rank 0 gets as many rows as a list holds, and then more.
    for (const int tokens : {256, 257}) {
      Scenario scenario = by_column(uniform({tokens, 256}, 16, {0, 1, 2, 3, 4, 5, 6, 7}), 8, 513);
      scenario.seed = tokens;
      Trial(scenario, group, *r.machine).round_trip(r.launch(Delivery::staged));
    }
  });
}

// Rows of zeros. A thread that reads them sleeps until `ready` is set, or for a minute.
ConstView rows_held_back(ConstView rows, const std::atomic<bool>& ready) {
  static const std::atomic<bool>* const gate = &ready;
  static const std::size_t bytes = rows.rows * rows.row_stride * size_of(rows.type);
  static void* const pages = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  struct sigaction action{};
  action.sa_handler = [](int) {
    for (int nap = 0; nap < 60'000 && !*gate; ++nap) std::this_thread::sleep_for(1ms);
    ::mprotect(pages, bytes, PROT_READ);
  };
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  ::sigaction(SIGSEGV, &action, nullptr);
  rows.data = pages;
  return rows;
}

TEST_P(CpuOnly, ACallThatListsNamesARankThatSendsOnlyItsHeader) {
  SKIP_IF_NODES_ARE_SET();
  const auto gave_up = shared_with_ranks<std::atomic<bool>>();
  run(2, [&](Rank& r) {
    r.options.sms = r.rank == 0 ? kCrews : 1;
    Group group = r.group();
    // One of rank 0's crews has rank 1's message to wait for, and the others only their entries in the list.
    // Any of them may be the first to give up.
    Trial trial(by_column(uniform({90, 1}, 8, {0, 1, 2}), 56, 91), group, *r.machine);
    Tokens tokens = trial.tokens();
    if (r.rank == 1) tokens.rows = rows_held_back(tokens.rows, *gave_up);
    r.barrier();
    if (r.rank == 0) group.set_timeout(2s);
    const std::string failure = r.failure_of<Timeout>(
        group, 1, [&] { group.dispatch(tokens, trial.routing(), r.launch(Delivery::staged)); });
    *gave_up = true;
    EXPECT_THAT(failure, HasSubstr(r.rank == 0 ? "rank 1 did not send its rows" : "rank 0 has given up"));
    group.reset();
    group.set_timeout(r.options.timeout);
    trial.round_trip(r.launch(Delivery::staged));
  });
}

}  // namespace
}  // namespace ferry::test
