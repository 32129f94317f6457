// Several calls in flight.
#include <deque>
#include <thread>

#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

Scenario micro_batch(const std::vector<int>& tokens, Layout layout, std::int64_t seed) {
  Scenario scenario = scattered(tokens, 16, 4, seed);
  scenario.hidden = 1024;
  scenario.layout = layout;
  scenario.max_tokens = 40;
  return scenario;
}

TEST_P(Suite, ThreeSendsBeforeAnyReceive) {
  run(3, [](Rank& r) {
    Group group = r.group();
    std::deque<Trial> trials;
    for (const Layout layout : kLayouts)
      trials.emplace_back(micro_batch({33, 0, 12}, layout, std::ssize(trials)), group, *r.machine);

    // The ranks send one after another: a send that waited for a peer would never return.
    const auto in_turn = [&](const std::function<void()>& send) {
      for (int rank = 0; rank < 3; ++rank) {
        if (rank == r.rank) send();
        r.machine->synchronize();
        r.barrier();
      }
    };
    std::vector<Sent> sent;
    in_turn([&] {
      for (const Trial& trial : trials)
        sent.push_back(group.send_dispatch(trial.tokens(), trial.routing(), r.launch()));
    });
    EXPECT_THAT([&] { group.dispatch(trials[0].tokens(), trials[0].routing(), r.launch()); },
                testing::ThrowsMessage<InvalidArgument>(HasSubstr("all 3 lanes have a receive pending")));

    // Each rank receives in an order of its own.
    for (int i = 0; i < 3; ++i) sent[(i + r.rank) % 3].pending.receive();
    for (int i = 0; i < 3; ++i) {
      trials[i].check(sent[i].received);
      trials[i].run_experts(sent[i].received.route, i == 0);
    }
    r.barrier();
    std::vector<Pending> pending;
    in_turn([&] {
      for (int i = 0; i < 3; ++i) {
        pending.push_back(
            group.send_combine(trials[i].expert_rows(), sent[i].received.route, trials[i].sum(), r.launch()));
      }
    });
    for (int i = 0; i < 3; ++i) pending[(2 * i + r.rank) % 3].receive();
    for (Trial& trial : trials) trial.check_sum();
  });
}

// Over 4 MiB of tokens, most processors write the outputs past the cache, and AMD's the rings too.
TEST_P(CpuOnly, LargeStagedCallsWholeAndSplit) {
  SKIP_IF_NODES_ARE_SET();
  for (const OnLoss on_loss : {OnLoss::fail, OnLoss::mask}) {
    run(2, [&](Rank& r) {
      r.options.on_loss = on_loss;
      r.options.sms = 2;
      r.options.staging_bytes = 96 << 20;
      Group group = r.group();
      Scenario scenario = scattered({280, 280}, 4, 2);
      scenario.hidden = 7680;
      scenario.max_tokens = 280;
      Trial(scenario, group, *r.machine).round_trip(r.launch(Delivery::staged));

      ++scenario.seed;
      Trial split(scenario, group, *r.machine);
      const Received received = group.send_dispatch(split.tokens(), split.routing(), r.launch()).received;
      split.check(received);
      split.run_experts(received.route, false);
      group.send_combine(split.expert_rows(), received.route, split.sum(), r.launch()).receive();
      split.check_sum();
    });
  }
}

TEST_P(Suite, ASplitCallMeetsAWholeOne) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = micro_batch({40, 40}, Layout::expanded, 1);
    scenario.hidden = 4096;
    Trial trial(scenario, group, *r.machine);
    if (r.rank == 0) {
      const Received received = trial.round_trip(r.launch());
      trial.check(group.redispatch(trial.tokens(), received.route, r.launch()));
      return;
    }
    // A `Pending` that goes out of scope receives.
    const Received received = group.send_dispatch(trial.tokens(), trial.routing(), r.launch()).received;
    trial.check(received);
    trial.run_experts(received.route, false);
    Pending pending = group.send_combine(trial.expert_rows(), received.route, trial.sum(), r.launch());
    // What was sent is staged, so its memory is free again.
    r.machine->fill(const_cast<void*>(trial.expert_rows().rows.data), std::byte{},
                    received.route.rows * scenario.sum_bytes());
    pending.receive();
    pending.receive();
    trial.check_sum();
    const Received again = group.send_redispatch(trial.tokens(), received.route, r.launch()).received;
    trial.check(again);
  });
}

// A micro-batch with a stream of its own, that goes through layers without waiting for the device.
class MicroBatch {
 public:
  MicroBatch(Rank& r, Group& group, const Scenario& scenario, std::optional<int> lane)
      : group_(group),
        machine_(harness::Machine::open(r.options.device, r.rank)),
        trial_(scenario, group, *machine_),
        launch_{.stream = machine_->stream(), .lane = lane} {
    trial_.round_trip(launch_);
  }

  void layer() {
    const Received& received =
        received_.emplace_back(group_.dispatch(trial_.tokens(), trial_.routing(), launch_));
    Sum sum = trial_.sum();
    sum.out =
        sums_.emplace_back(group_.allocate(sum.out.type, sum.out.rows, sum.out.columns, launch_.stream));
    group_.combine(trial_.expert_rows(), received.route, sum, launch_);
  }

  void check() {
    for (const Received& received : received_) trial_.check(received);
    for (const Array& sum : sums_) {
      machine_->copy(trial_.sum().out.data, sum.data, sum.rows * trial_.scenario().sum_bytes());
      trial_.check_sum();
    }
  }

 private:
  Group& group_;
  std::unique_ptr<harness::Machine> machine_;
  Trial trial_;
  Launch launch_;
  std::vector<Received> received_;
  std::vector<Array> sums_;
};

TEST_P(Suite, TwoMicroBatchesOnTwoStreams) {
  run(2, [](Rank& r) {
    Group group = r.group();
    for (const bool named : {false, true}) {
      MicroBatch a(r, group, micro_batch({33, 33}, Layout::compact, 1),
                   named ? std::optional(0) : std::nullopt);
      MicroBatch b(r, group, micro_batch({0, 0}, Layout::compact, 2),
                   named ? std::optional(1) : std::nullopt);
      for (int layer = 0; layer < 100; ++layer) {
        a.layer();
        b.layer();
      }
      a.check();
      b.check();
      group.check();
      r.barrier();
    }
  });
}

TEST_P(Suite, TwoThreadsDriveOneGroup) {
  run(2, [](Rank& r) {
    Group group = r.group();
    MicroBatch a(r, group, micro_batch({33, 5}, Layout::expanded, 1), 0);
    MicroBatch b(r, group, micro_batch({0, 21}, Layout::compact, 2), 2);
    const auto layers = [](MicroBatch* batch) {
      for (int layer = 0; layer < 30; ++layer) batch->layer();
    };
    std::thread other(layers, &b);
    layers(&a);
    other.join();
    a.check();
    b.check();
    r.barrier();
  });
}

TEST_P(Suite, ALaneThatCannotBeHadIsAnErrorAtOnce) {
  run(1, [](Rank& r) {
    Group group = r.group();
    Trial trial(micro_batch({3}, Layout::compact, 1), group, *r.machine);
    const auto dispatch_in = [&](int lane) {
      return [&, lane] {
        group.dispatch(trial.tokens(), trial.routing(), {.stream = r.machine->stream(), .lane = lane});
      };
    };
    Sent sent = group.send_dispatch(trial.tokens(), trial.routing(), r.launch());
    EXPECT_THAT(dispatch_in(0),
                testing::ThrowsMessage<InvalidArgument>(HasSubstr("lane 0 has a receive pending")));
    EXPECT_THAT(dispatch_in(3),
                testing::ThrowsMessage<InvalidArgument>(HasSubstr("passed 3 for lane; expected 0 to 2")));
    trial.round_trip(r.launch());
    sent.pending.receive();
    trial.check(sent.received);
  });
}

TEST_P(Suite, ARefusedSendHoldsItsLaneLikeItsPeers) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Trial trial(micro_batch({20, 20}, Layout::expanded, 1), group, *r.machine);
    Routing routing = trial.routing();
    routing.alignment -= r.rank;
    Sent bad = group.send_dispatch(trial.tokens(), routing, r.launch());
    EXPECT_EQ(r.log().find("passed 0 for alignment") != std::string::npos, r.rank == 1);
    Sent good = group.send_dispatch(trial.tokens(), trial.routing(), r.launch());
    good.pending.receive();
    trial.check(good.received);
    const auto receive = [&] { bad.pending.receive(); };
    EXPECT_THAT(r.rank == 1 ? r.failure_of<InvalidArgument>(group, 1, receive)
                            : r.failure_of<Refused>(group, 1, receive),
                HasSubstr("passed 0 for alignment"));

    // A `Pending` that is dropped leaves its failure to the group.
    group.send_dispatch(trial.tokens(), routing, r.launch());
    r.failure_of<Error>(group, 1, [] {});
    trial.round_trip(r.launch());
  });
}

TEST_P(Suite, ARouteIsNoneUntilItsDispatchIsReceived) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Trial trial(micro_batch({20, 20}, Layout::compact, 1), group, *r.machine);
    // This leaves a good route in the memory that the next one takes.
    group.dispatch(trial.tokens(), trial.routing(), r.launch());
    Sent sent = group.send_dispatch(trial.tokens(), trial.routing(), r.launch());
    EXPECT_THAT(r.failure_of<Refused>(
                    group, 0, [&] { group.redispatch(trial.tokens(), sent.received.route, r.launch()); }),
                HasSubstr("or has not been received"));
    sent.pending.receive();
    trial.check(sent.received);
  });
}

TEST_P(Suite, ASplitCallThatDoesNotFitSaysWhatWould) {
  run(2, [](Rank& r) {
    const Scenario scenario = micro_batch({40, 40}, Layout::compact, 1);
    r.options.staging_bytes = kSmallestStaging;
    {
      Group group = r.group();
      Trial trial(scenario, group, *r.machine);
      const std::string text = r.failure_of<InvalidArgument>(group, r.rank, [&] {
        group.send_dispatch(trial.tokens(), trial.routing(), r.launch()).pending.receive();
      });
      ASSERT_THAT(text, HasSubstr("raise staging_bytes to "));
      r.options.staging_bytes = std::stoull(text.substr(text.rfind(' ')));
    }
    Group group = r.group();
    const Trial trial(scenario, group, *r.machine);
    const Received received = group.send_dispatch(trial.tokens(), trial.routing(), r.launch()).received;
    trial.check(received);
  });
}

}  // namespace
}  // namespace ferry::test
