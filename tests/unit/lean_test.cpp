// A usual call that missed the lean kernels would only be slow, and no other test would tell.
#include "cuda/lean.hpp"

#include <gtest/gtest.h>

namespace ferry::gpu {
namespace {

constexpr core::Shape kUsual{.type = Type::bfloat16, .row_bytes = 14336, .picks = 8, .experts = 256};

template <class Call>
Call call_of(core::Shape shape, i32 ranks, i32 tokens) {
  Call call;
  call.lane.ranks = ranks;
  call.steps = {.open = true, .exchange = true};
  if constexpr (std::is_same_v<Call, core::CombineCall>) {
    shape.operation = core::Operation::combine;
    call.most_received = ranks * tokens;
  } else {
    call.reader.seating = {shape.experts, ranks};
  }
  call.header = {.shape = shape, .ahead = tokens <= 128, .tokens = tokens, .max_tokens = tokens};
  call.format = {shape, core::WindowLayout(ranks, 64 << 20, 1 << 20)};
  return call;
}

template <class Call>
bool runs_lean(const Call& call, i32 blocks) {
  return is_lean(call, geometry_of(call, {blocks, 16, 226 << 10, kCallThreads / kWarp}), blocks);
}

TEST(Lean, UsualCallsOfEverySizeAre) {
  for (const i32 ranks : {1, 2, 4, 8}) {
    for (const i32 tokens : {1, 2, 3, 16, 128, 4096}) {
      for (const i32 sms : {2, 4, 8, 16}) {
        SCOPED_TRACE(testing::Message() << ranks << " x " << tokens << " on " << sms);
        EXPECT_TRUE(runs_lean(call_of<core::DispatchCall>(kUsual, ranks, tokens), sms));
        EXPECT_TRUE(runs_lean(call_of<core::CombineCall>(kUsual, ranks, tokens), sms));
      }
    }
  }
}

// The sizes of the usual decode batch, and of held_rows_test.cpp.
TEST(Lean, SendersWithATokenEachHoldTheirRows) {
  const auto holds = [](i32 row_bytes, i32 tokens, i32 blocks) {
    const auto call =
        call_of<core::DispatchCall>({.row_bytes = row_bytes, .picks = 6, .experts = 12}, 3, tokens);
    const Geometry geometry = geometry_of(call, {blocks, 16, 226 << 10, kCallThreads / kWarp});
    return geometry.holds_own_rows && is_lean(call, geometry, blocks);
  };
  EXPECT_TRUE(holds(14336, 128, 32));
  EXPECT_TRUE(holds(8192, 24, 4));
  EXPECT_FALSE(holds(8192, 25, 4));
  EXPECT_TRUE(holds(8192, 42, 8));
  EXPECT_FALSE(holds(8192, 43, 8));
  EXPECT_FALSE(holds(8192, 1, 8));
}

TEST(Lean, CallsThatNeedOtherCodeAreNot) {
  const auto dispatch = [](auto change) {
    core::Shape shape = kUsual;
    change(shape);
    return runs_lean(call_of<core::DispatchCall>(shape, 8, 4096), 16);
  };
  EXPECT_FALSE(dispatch([](core::Shape& shape) { shape.picks = 33; }));
  EXPECT_FALSE(dispatch([](core::Shape& shape) { shape.row_bytes = 20'000; }));
  EXPECT_FALSE(dispatch([](core::Shape& shape) { shape.experts = 255; }));
  EXPECT_FALSE(dispatch([](core::Shape& shape) { shape.experts = 1024; })) << "the letters do not fit";
  EXPECT_FALSE(dispatch([](core::Shape& shape) { shape.scales = shape.scale_size = 1; }));

  auto masking = call_of<core::DispatchCall>(kUsual, 4, 128);
  std::array<core::Standing, 4> standings{};
  masking.lane.standings = standings.data();
  EXPECT_FALSE(runs_lean(masking, 32));

  core::Shape wide = kUsual;
  wide.type = Type::float32;
  EXPECT_FALSE(runs_lean(call_of<core::CombineCall>(wide, 8, 1), 16));
  EXPECT_FALSE(runs_lean(call_of<core::CombineCall>(kUsual, 129, 4096), 64));
  EXPECT_FALSE(runs_lean(call_of<core::CombineCall>(kUsual, 16, 4096), 1)) << "fewer senders than queues";
}

}  // namespace
}  // namespace ferry::gpu
