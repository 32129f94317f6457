// A bad call on one rank is refused at once by all, and the next call works.
#include "tests/fixture.hpp"

namespace ferry::test {
namespace {

using testing::AllOf;

constexpr int kCulprit = 1;

struct Arguments {
  Tokens tokens;
  Routing routing;
  Launch launch;
  Outputs outputs;
};

class Refusals {
 public:
  Refusals(Rank& r, Layout layout, std::int64_t max_tokens)
      : r_(r), group_(r.group()), trial_(scenario(layout, max_tokens), group_, *r.machine) {}

  Group& group() { return group_; }
  Trial& trial() { return trial_; }

  // The culprit's host finds the fault, and its peers hear of it.
  void expect_objection(const std::function<void()>& call, const testing::Matcher<std::string>& text) {
    expect(r_.rank == kCulprit ? r_.failure_of<InvalidArgument>(group_, kCulprit, call)
                               : r_.failure_of<Refused>(group_, kCulprit, call),
           text);
  }

  // The headers show the fault.
  void expect_refusal(const std::function<void()>& call, const testing::Matcher<std::string>& text) {
    const std::string message = r_.failure_of<Refused>(group_, kCulprit, call);
    EXPECT_THAT(r_.log(), HasSubstr(message));
    expect(message, text);
  }

  // A dispatch whose arguments `spoil` changes on the culprit.
  std::function<void()> dispatch(const std::function<void(Arguments&)>& spoil) {
    return [this, spoil] {
      Arguments a{trial_.tokens(), trial_.routing(), r_.launch(), {}};
      if (r_.rank == kCulprit) spoil(a);
      group_.dispatch(a.tokens, a.routing, a.launch, a.outputs);
    };
  }

  std::function<void()> combine(const std::function<void(ExpertRows&, Route&, Sum&)>& spoil) {
    return [this, spoil, good = trial_.round_trip(r_.launch()).route] {
      ExpertRows rows = trial_.expert_rows();
      Route route = good;
      Sum sum = trial_.sum();
      if (r_.rank == kCulprit) spoil(rows, route, sum);
      group_.combine(rows, route, sum, r_.launch());
    };
  }

 private:
  static Scenario scenario(Layout layout, std::int64_t max_tokens) {
    Scenario scenario = scattered({100, 100, 100}, 32, 4);
    scenario.layout = layout;
    scenario.max_tokens = max_tokens;
    scenario.scales = 2;
    return scenario;
  }

  void expect(const std::string& message, const testing::Matcher<std::string>& text) {
    EXPECT_THAT(message, AllOf(testing::StartsWith(fmt::format("ferry: rank {}: ", r_.rank)),
                               HasSubstr("refused: rank 1 "), text));
    trial_.round_trip(r_.launch());
  }

  Rank& r_;
  Group group_;
  Trial trial_;
};

TEST_P(Suite, BadIds) {
  run(3, [](Rank& r) {
    for (const std::int64_t max_tokens : {0, 128}) {
      Refusals test(r, Layout::expanded, max_tokens);
      for (const std::int64_t id : {32LL, -2LL, (1LL << 32) + 1}) {
        Ids ids = test.trial().scenario().ids[r.rank];
        ids[7 * 4 + 2] = id;
        ids.back() = 99;  // only the first is named
        const Array picks = r.machine->upload(ids, Type::int64, 100, 4);
        test.expect_refusal(
            test.dispatch([&](Arguments& a) { a.routing.picks = picks; }),
            HasSubstr(fmt::format("passed picks[7][2] = {}; an id must be -1, or from 0 to 31", id)));
      }
    }
  });
}

TEST_P(Suite, ABadIdDeepInALargeBatch) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = scattered({5000, 5000}, 32, 4);
    Trial trial(scenario, group, *r.machine);
    if (r.rank == kCulprit) scenario.ids[kCulprit][4001 * 4 + 1] = scenario.ids[kCulprit][4900 * 4 + 3] = -7;
    const Array picks = r.machine->upload(scenario.ids[r.rank], Type::int64, 5000, 4);
    EXPECT_THAT(r.failure_of<Refused>(
                    group, kCulprit,
                    [&] { group.dispatch(trial.tokens(), {.picks = picks, .experts = 32}, r.launch()); }),
                HasSubstr("picks[4001][1] = -7"));
    trial.round_trip(r.launch());
  });
}

TEST_P(Suite, OverCapacity) {
  run(3, [](Rank& r) {
    Refusals test(r, Layout::compact, 128);
    Scenario larger = scattered({129, 129, 129}, 32, 4);
    larger.scales = 2;
    const Trial large(larger, test.group(), *r.machine);
    const auto pass_129 = [&](Arguments& a) {
      a.tokens = large.tokens();
      a.routing.picks = large.routing().picks;
    };
    test.expect_objection(test.dispatch(pass_129),
                          HasSubstr("passed 129 tokens, capacity is 128; raise max_tokens"));
    test.expect_refusal(test.dispatch([&](Arguments& a) {
      pass_129(a);
      a.routing.max_tokens = 200;
    }),
                        HasSubstr("passed 129 tokens, capacity on rank 0 is 128"));

    for (const Layout layout : kLayouts) {
      Refusals small(r, layout, 128);
      small.expect_refusal(small.dispatch([](Arguments& a) { a.routing.max_rows = 5; }),
                           AllOf(HasSubstr("would receive "), HasSubstr("capacity is 5; raise max_rows")));
    }
  });
}

TEST_P(Suite, BadDispatchArguments) {
  run(3, [](Rank& r) {
    Refusals test(r, Layout::expanded, 0);
    const auto expect = [&](const std::function<void(Arguments&)>& spoil, const char* text) {
      test.expect_objection(test.dispatch(spoil), HasSubstr(text));
    };
    expect([](Arguments& a) { a.tokens.rows.data = nullptr; }, "a null pointer for rows");
    expect([](Arguments& a) { a.tokens.rows.column_stride = 2; },
           "rows with strides (64, 2); expected contiguous rows");
    expect([](Arguments& a) { a.tokens.rows.columns = 0; }, "0 for the columns of rows");
    expect([](Arguments& a) { a.tokens.weights = {a.tokens.rows.data, Type::float16, 100, 4}; },
           "weights of type float16; expected float32");
    expect([](Arguments& a) { a.tokens.scales = {a.tokens.rows.data, Type::float32, 99, 2}; },
           "scales of shape [99, 2]; expected [100, any]");
    expect([](Arguments& a) { a.routing.picks.type = Type::float32; }, "picks of type float32");
    expect([](Arguments& a) { a.routing.picks.columns = 65; },
           "65 for the columns of picks; expected 1 to 64");
    expect([](Arguments& a) { a.routing.experts = 8193; }, "8193 for experts; expected 1 to 8192");
    expect([](Arguments& a) { a.routing.alignment = 0; }, "0 for alignment");
    expect([](Arguments& a) { a.launch.sms = 999; }, "999 for sms");
    expect([](Arguments& a) { a.launch.lane = -1; }, "-1 for lane; expected 0 to 2");
    expect([&](Arguments& a) { a.routing.placement = test.group().place(std::vector{0, 1}); },
           "a placement of 2 experts");
    // These two come to light only after the counts have been exchanged.
    expect(
        [&](Arguments& a) {
          a.launch.delivery = Delivery::direct;
          a.outputs.allocator = [&](std::size_t bytes, Part, const Route&) {
            return r.machine->allocate(bytes);
          };
        },
        "rows that are not in the pool");
    expect(
        [&](Arguments& a) {
          a.outputs.allocator = [&](std::size_t bytes, Part part, const Route&) {
            return part == Part::rows ? nullptr : r.machine->allocate(bytes);
          };
        },
        "a null pointer for the allocator's memory");
  });
}

TEST_P(Suite, ADispatchThatExpectsItsRowsTakesOneTurn) {
  run(3, [](Rank& r) {
    Refusals test(r, Layout::compact, 0);
    const std::int64_t rows = test.trial().round_trip(r.launch()).route.rows;
    // Its allocator fails from the `first` request for rows on.
    const auto expect_failure = [&](std::int64_t expected, int first) {
      const auto call = test.dispatch([&](Arguments& a) {
        a.outputs.expected_rows = expected;
        a.outputs.allocator = [&](std::size_t bytes, Part part, const Route&) {
          if (part == Part::rows && first-- <= 0) throw std::runtime_error("full");
          return r.machine->allocate(bytes);
        };
      });
      EXPECT_THAT(r.rank == kCulprit ? r.failure_of<SystemError>(test.group(), kCulprit, call)
                                     : r.failure_of<Refused>(test.group(), kCulprit, call),
                  HasSubstr("could not go on: full"));
      test.trial().round_trip(r.launch());
    };
    expect_failure(rows, 0);
    expect_failure(rows - 1, 1);
    test.expect_refusal(test.dispatch([&](Arguments& a) {
      a.outputs.expected_rows = rows;
      a.routing.alignment = 2;
    }),
                        HasSubstr("alignment"));
    test.expect_objection(test.dispatch([](Arguments& a) { a.outputs.expected_rows = -1; }),
                          HasSubstr("-1 for expected_rows"));
  });
}

TEST_P(Suite, BadCombineArguments) {
  run(3, [](Rank& r) {
    Refusals test(r, Layout::compact, 0);
    const auto expect = [&](const std::function<void(ExpertRows&, Route&, Sum&)>& spoil, const char* text) {
      test.expect_objection(test.combine(spoil), HasSubstr(text));
    };
    expect([](ExpertRows& rows, Route&, Sum&) { rows.rows.type = Type::byte; }, "rows of type byte");
    expect([](ExpertRows& rows, Route&, Sum&) { rows.rows.rows = 1; }, "rows of shape [1, 64]; expected [");
    expect([](ExpertRows&, Route& route, Sum&) { route = {}; }, "a route that no dispatch has made");
    expect([](ExpertRows&, Route& route, Sum&) { route.rank = 0; }, "the route of rank 0 of 3");
    expect([](ExpertRows&, Route&, Sum& sum) { sum.out.row_stride = 8; }, "its elements overlap");
    expect([](ExpertRows&, Route&, Sum& sum) { sum.biases[1] = {sum.out.data, Type::float16, 100, 64}; },
           "biases[1] of type float16");
    expect([](ExpertRows&, Route&, Sum& sum) { sum.weights = {sum.out.data, Type::float32, 100, 4}; },
           "with the compact layout");
    expect([](ExpertRows&, Route&, Sum& sum) { sum.pick_values = {sum.out.data, Type::float32, 100, 4}; },
           "only one of");
  });
}

TEST_P(GpuOnly, AHostArray) {
  run(3, [](Rank& r) {
    Refusals test(r, Layout::compact, 128);
    const std::vector<std::uint16_t> on_host(std::size_t{100} * 64);
    test.expect_objection(test.dispatch([&](Arguments& a) { a.tokens.rows.data = on_host.data(); }),
                          AllOf(HasSubstr("passed rows at 0x"), HasSubstr("which is host memory")));
  });
}

TEST_P(GpuOnly, APlacementOfAnotherDevice) {
  run(3, [](Rank& r) {
    Refusals test(r, Layout::compact, 128);
    const Placement on_host = Group(r.membership).place(std::vector(32, 0));
    test.expect_objection(test.dispatch([&](Arguments& a) { a.routing.placement = on_host; }),
                          HasSubstr("a placement that was made for another device"));
  });
}

TEST_P(Suite, RanksInDifferentCalls) {
  run(3, [](Rank& r) {
    Refusals test(r, Layout::expanded, 128);
    const auto dispatch = test.dispatch([](Arguments&) {});
    const auto combine = test.combine([](ExpertRows&, Route&, Sum&) {});
    test.expect_refusal(r.rank == kCulprit ? combine : dispatch,
                        HasSubstr("rank 1 is in combine, while rank 0 (like 1 more) is in dispatch"));

    const auto expect = [&](const std::function<void(Arguments&)>& spoil, const char* theirs,
                            const char* ours) {
      test.expect_refusal(test.dispatch(spoil),
                          AllOf(HasSubstr(fmt::format("rank 1 {}, while", theirs)), HasSubstr(ours)));
    };
    expect([](Arguments& a) { a.tokens.rows.columns = 32; }, "passed rows of 32 x bfloat16",
           "passed rows of 64 x bfloat16");
    expect([](Arguments& a) { a.tokens.weights.reset(); }, "passed no weights", "passed weights");
    expect([](Arguments& a) { a.routing.experts = 33; }, "passed 33 experts", "passed 32 experts");
    expect([](Arguments& a) { a.routing.layout = Layout::compact; }, "asked for the compact layout",
           "the expanded layout");

    const Route earlier = test.trial().round_trip(r.launch()).route;
    test.expect_refusal(test.combine([&](ExpertRows&, Route& route, Sum&) { route = earlier; }),
                        HasSubstr("passed the route of dispatch "));
  });
}

// Until a GPU's host hears of a refusal, later kernels see the failed call's outputs.
TEST_P(Suite, ARefusedCallLeavesNothingThatLooksLikeRows) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = scattered({6, 6}, 8, 2);
    scenario.max_tokens = 8;
    scenario.pick_values = true;
    Trial trial(scenario, group, *r.machine);
    trial.round_trip(r.launch());
    Routing routing = trial.routing();
    routing.alignment += r.rank;
    Sent sent = group.send_dispatch(trial.tokens(), routing, r.launch());
    r.failure_of<Refused>(group, kCulprit, [&] { sent.pending.receive(); });
    const Route& route = sent.received.route;
    EXPECT_EQ(r.machine->download<std::int64_t>(sent.received.experts), Ids(std::size_t{16} * 2, -1));
    EXPECT_EQ(r.machine->download<int>(route.expert_counts()), std::vector(4, 0));
    EXPECT_EQ(r.machine->download<int>(route.expert_ends()), std::vector(4, 0));
    EXPECT_EQ(r.machine->download<int>(route.rank_ends()), std::vector(2, 0));

    const Sum& sum = trial.sum();
    r.machine->fill(sum.out.data, std::byte{}, sum.out.rows * scenario.sum_bytes());
    EXPECT_THAT(
        r.failure_of<Refused>(group, 0, [&] { group.combine(trial.expert_rows(), route, sum, r.launch()); }),
        HasSubstr("the route of a dispatch that failed"));
    const std::vector<std::uint16_t> out = r.machine->download<std::uint16_t>(sum.out);
    EXPECT_THAT(out, AllOf(testing::SizeIs(6 * 64), testing::Each(testing::Truly([](std::uint16_t bits) {
                             return std::isnan(harness::value_of(bits, Type::bfloat16));
                           }))));
    r.failure_of<Refused>(group, 0, [&] { group.redispatch(trial.tokens(), route, r.launch()); });
    trial.round_trip(r.launch());
  });
}

TEST_P(GpuOnly, ACallThatThrowsAnEarlierRefusalStillTakesItsTurn) {
  run(2, [](Rank& r) {
    Group group = r.group();
    Scenario scenario = scattered({6, 6}, 8, 2);
    scenario.max_tokens = 8;
    Trial trial(scenario, group, *r.machine);
    const Route route = trial.round_trip(r.launch()).route;
    Routing routing = trial.routing();
    routing.alignment += r.rank;

    // Rank 0's host returns before rank 1 has called, so only a later call can tell it.
    if (r.rank == 0) group.dispatch(trial.tokens(), routing, r.launch());
    r.barrier();
    const auto combine = [&] { group.combine(trial.expert_rows(), route, trial.sum(), r.launch()); };
    if (r.rank == 0) {
      r.machine->synchronize();
      EXPECT_THAT(combine, testing::ThrowsMessage<Refused>(HasSubstr("dispatch 3 refused")));
    } else {
      r.failure_of<Refused>(group, kCulprit, [&] { group.dispatch(trial.tokens(), routing, r.launch()); });
      combine();
    }
    trial.check_sum();
  });
}

}  // namespace
}  // namespace ferry::test
