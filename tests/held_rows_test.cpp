// A sender with a single token writes its own rank's rows from its buffer. Trials differ in their data, so
// that no row that an earlier one left in the pool can pass for this one's.
#include "tests/losses.hpp"

namespace ferry::test {
namespace {

Scenario held(const std::vector<int>& tokens, Layout layout, std::int64_t seed) {
  Scenario scenario = scattered(tokens, 12, 6, seed);
  scenario.layout = layout;
  scenario.hidden = 4096;
  scenario.scales = 56;
  if (layout == Layout::slabs) scenario.scale_order = ScaleOrder::column_major;  // which lists the rows too
  scenario.alignment = 4;
  scenario.max_tokens = std::ranges::max(tokens);
  return scenario;
}

TEST_P(GpuOnly, RowsThatTheirSendersHoldReachEveryPlace) {
  // Four blocks have up to 24 such senders. Of eight, one only plans, which leaves 42.
  for (const auto& [sms, most] : {std::pair(4, 24), {8, 42}}) {
    run(3, [&](Rank& r) {
      r.options.sms = sms;
      Group group = r.group();
      int seed = 0;
      for (const Layout layout : kLayouts) {
        for (const std::vector<int>& tokens : {std::vector{most + 1, most, most - 5}, {1, 0, most}}) {
          Scenario scenario = held(tokens, layout, ++seed);
          Trial trial(scenario, group, *r.machine);
          const Received received = trial.round_trip(r.launch(Delivery::staged));

          scenario.seed += 100;
          Trial again(scenario, group, *r.machine);
          again.check(
              group.redispatch(again.tokens(), received.route, r.launch(Delivery::staged), again.outputs()));

          // The others hold their rows until rank 1's host has made its outputs.
          scenario.seed += 100;
          scenario.sync = r.rank == 1;
          Trial(scenario, group, *r.machine).round_trip(r.launch(Delivery::staged));
        }
      }
    });
  }
}

// Makes a dispatch that must fail, and that `spoil` has changed, into memory that must stay as it is.
template <class Failure>
void expect_no_row(Rank& r, Group& group, const Trial& trial, int culprit,
                   const std::function<void(Routing&, Outputs&)>& spoil) {
  const Array memory = r.machine->array(Type::byte, 8 << 20, 1);
  r.machine->fill(memory.data, std::byte{7}, memory.rows);
  Outputs outputs;
  outputs.allocator = [&](std::size_t bytes, Part part, const Route&) {
    const auto size = static_cast<std::int64_t>(bytes);
    return (part == Part::rows ? memory : group.allocate(Type::byte, 1, size, r.machine->stream())).storage;
  };
  Routing routing = trial.routing();
  spoil(routing, outputs);
  Received received;
  r.failure_of<Failure>(group, culprit, [&] {
    received = group.dispatch(trial.tokens(), routing, r.launch(Delivery::staged), outputs);
  });
  EXPECT_EQ(std::ranges::count(r.machine->download<char>(memory), 7), memory.rows);
}

TEST_P(GpuOnly, ARefusedCallWritesNoRowThatItsSendersHold) {
  run(3, [](Rank& r) {
    r.options.sms = 4;
    Group group = r.group();
    const bool at_fault = r.rank == 2;
    for (const Layout layout : kLayouts) {
      Trial trial(held({24, 24, 24}, layout, 1 + static_cast<int>(layout)), group, *r.machine);
      expect_no_row<Refused>(r, group, trial, 2, [&](Routing& routing, Outputs&) {
        if (at_fault) routing.max_rows = 4;
      });
      expect_no_row<Refused>(r, group, trial, 2, [&](Routing& routing, Outputs&) {
        if (at_fault) routing.alignment = 8;
      });
      // It withdraws its offer, after the others have agreed.
      expect_no_row<Error>(r, group, trial, 2, [&](Routing& routing, Outputs& outputs) {
        routing.sync = at_fault;
        outputs.allocator = [&, usual = outputs.allocator](std::size_t bytes, Part part, const Route& route) {
          if (at_fault && part == Part::rows) throw std::bad_alloc();
          return usual(bytes, part, route);
        };
      });
      trial.round_trip(r.launch(Delivery::staged));
    }
  });
}

TEST_P(GpuOnly, ATimeoutEndsTheWaitOfSendersThatHoldRows) {
  run(3, [](Rank& r) {
    r.options.sms = 4;
    Group group = r.group();
    Trial trial(held({24, 24, 24}, Layout::expanded, 1), group, *r.machine);
    r.barrier();
    group.set_timeout(std::chrono::seconds(1));
    if (r.rank != 2) expect_no_row<Timeout>(r, group, trial, 2, [](Routing&, Outputs&) {});
    r.barrier();
    group.reset();
    group.set_timeout(r.options.timeout);
    trial.round_trip(r.launch(Delivery::staged));
  });
}

TEST_P(GpuOnly, AGroupThatMasksGoesOnAtASizeWhereSendersHoldRows) {
  run(3, [](Rank& r) {
    r.options.sms = 4;
    r.options.on_loss = OnLoss::mask;
    Group group = r.group();
    expel(r, group, 2);
    if (r.rank != 2) {
      Trial trial(held({24, 24, 24}, Layout::expanded, 1), group, *r.machine);
      trial.expect(2, Fate::absent);
      trial.round_trip(r.launch());
    }
    r.barrier();
  });
}

}  // namespace
}  // namespace ferry::test
