// The suite is only as good as its checks, so each must notice one wrong bit.
#include <gtest/gtest.h>

#include "harness/dispatch_check.hpp"
#include "harness/trial.hpp"

namespace ferry::harness {
namespace {

TEST(Reference, NoticesOneWrongBitInAnyResult) {
  const auto machine = Machine::open(Device::cpu, 0);
  Group group({});
  for (const Layout layout : {Layout::compact, Layout::expanded}) {
    Trial trial({.experts = 3,
                 .ids = {{2, 0, -1, 2, 1, 1}},
                 .scales = 3,
                 .layout = layout,
                 .alignment = 4,
                 .zero_padding = true,
                 .pick_values = true},
                group, *machine);
    const Received received = trial.round_trip({});
    const auto flip_last_bit = [](const View& view) {
      static_cast<std::byte*>(view.data)[(view.rows * view.columns - 1) * size_of(view.type)] ^= std::byte{1};
    };
    const Route& route = received.route;
    for (const View& array :
         std::vector<View>{received.rows, received.scales, received.experts, received.weights,
                           route.rank_ends(), route.expert_counts(), route.expert_ends(), route.origins}) {
      flip_last_bit(array);
      EXPECT_THROW(trial.check(received), Mismatch);
      flip_last_bit(array);
    }
    for (const View& view : {trial.sum().out, trial.sum().pick_values.value_or(View{})}) {
      group.combine(trial.expert_rows(), route, trial.sum());
      flip_last_bit(view);
      EXPECT_THROW(trial.check_sum(), Mismatch);
    }
  }
}

}  // namespace
}  // namespace ferry::harness
