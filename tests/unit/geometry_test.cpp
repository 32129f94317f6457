// A block's share-out needs no GPU to be checked.
#include "cuda/geometry.hpp"

#include <gtest/gtest.h>

#include "core/queues.hpp"
#include "ferry/error.hpp"
#include "harness/numbers.hpp"

namespace ferry::gpu {
namespace {

constexpr i32 kSharedBytesOfHopper = 226 << 10;

template <class Call>
Call relayed_call(i32 ranks, core::Shape shape) {
  Call call;
  call.lane.ranks = ranks;
  call.lane.map.name = 1;
  shape.operation =
      std::is_same_v<Call, core::CombineCall> ? core::Operation::combine : core::Operation::dispatch;
  call.header = {.shape = shape, .relays = true, .tokens = 4096};
  call.format = {shape, core::WindowLayout(ranks, 16 << 20, 1 << 20)};
  return call;
}

template <class Call>
void expect_every_shift_to_fit(const Call& call, i32 blocks, i32 filling_blocks) {
  const Geometry geometry =
      geometry_of(call, {blocks, filling_blocks, kSharedBytesOfHopper, kCallThreads / 32});
  for (const Shift& shift : geometry.shifts) {
    i32 warps = 0;
    i32 bytes = geometry.table_bytes;
    i32 barriers = 0;
    for (const Teams& teams : {shift.senders, shift.receivers, shift.relays}) {
      if (teams.count == 0) continue;
      warps += teams.count * teams.warps;
      bytes += teams.count * teams.bytes;
      barriers += teams.barriers();
      EXPECT_GE(teams.bytes - teams.buffer_offset, call.format.piece_bytes());
      EXPECT_GE(teams.streams, core::streams_an_agent(call.lane.ranks, teams.count * blocks));
    }
    EXPECT_LE(warps * 32, kCallThreads);
    EXPECT_LE(bytes, kSharedBytesOfHopper);
    EXPECT_LT(barriers, kClerksBarrier);
  }
  EXPECT_GT(geometry.shifts[static_cast<int>(core::Duty::all)].relays.count, 0);
}

TEST(Geometry, TheTeamsOfAnyShapeFitABlock) {
  for (i64 seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    harness::Dice dice(seed);
    const i32 ranks = 3 + dice.below(254);
    const i32 blocks = 1 + dice.below(32);
    const i32 filling_blocks = 1 + dice.below(32);
    const core::Shape shape{.weights = dice.chance(),
                            .row_bytes = 1 + dice.size(18),
                            .picks = 1 + dice.below(kMaxPicks),
                            .experts = 1 + dice.below(kMaxExperts)};
    expect_every_shift_to_fit(relayed_call<core::DispatchCall>(ranks, shape), blocks, filling_blocks);
    auto combine = relayed_call<core::CombineCall>(ranks, shape);
    combine.pullable = dice.chance();
    expect_every_shift_to_fit(combine, blocks, filling_blocks);
  }
}

core::DispatchCall random_call_that_goes_ahead(i64 seed) {
  harness::Dice dice(seed);
  auto call = relayed_call<core::DispatchCall>(1 + dice.below(64), {.row_bytes = 1 + dice.size(16),
                                                                    .picks = 1 + dice.below(kMaxPicks),
                                                                    .experts = 1 + dice.below(kMaxExperts)});
  call.header = {.shape = call.header.shape, .ahead = true, .tokens = dice.size(16)};
  call.steps = {.open = true, .exchange = true};
  return call;
}

TEST(Geometry, ThePlannersCoverEveryPick) {
  for (i32 seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    const core::DispatchCall call = random_call_that_goes_ahead(seed);
    const i32 blocks = 1 + seed % 132;
    const Geometry g = geometry_of(call, {blocks, 16, kSharedBytesOfHopper, kCallThreads / kWarp});
    EXPECT_GE(g.plan_blocks * g.plan_warps * g.plan_stretch, call.header.tokens * call.header.shape.picks);
    EXPECT_EQ(g.plan_stretch % kWarp, 0);
    EXPECT_LE(g.plan_blocks, blocks);
    EXPECT_LE(g.plan_blocks * (call.keys() + 1), core::LaneState::kScratchWords);
    EXPECT_LE(g.plan_warps * kWarp, kCallThreads);
    EXPECT_LE(g.table_bytes + g.plan_warps * (call.keys() + 1) * i32{sizeof(i32)}, kSharedBytesOfHopper);
  }
}

TEST(Geometry, ReceiversThatStartBesideTheSendersShareNothingWithThem) {
  i32 beside = 0;
  for (i32 seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    const Geometry geometry = geometry_of(random_call_that_goes_ahead(seed),
                                          {1 + seed % 132, 16, kSharedBytesOfHopper, kCallThreads / kWarp});
    const Teams& senders = geometry.shifts[static_cast<int>(core::Duty::send)].senders;
    const Teams& receivers = geometry.shifts[static_cast<int>(core::Duty::receive)].receivers;
    if (receivers.first_warp == 0) continue;
    ++beside;
    EXPECT_EQ(receivers.first_warp, senders.count);
    EXPECT_LE(senders.count * kWarp, kCallThreads / 2) << "the last half are the clerks";
    EXPECT_GE(receivers.first_byte, senders.count * senders.bytes);
    EXPECT_LE(geometry.table_bytes + receivers.first_byte + receivers.count * receivers.bytes,
              kSharedBytesOfHopper);
  }
  EXPECT_GT(beside, 100);
}

TEST(Geometry, SendersHoldRowsOnlyIfEachHasOneAndKeepsItsBuffer) {
  i32 holding = 0;
  for (i32 seed = 0; seed < 6000; ++seed) {
    SCOPED_TRACE(seed);
    core::DispatchCall call = random_call_that_goes_ahead(seed);
    const Resources resources{1 + seed % 132, 16, kSharedBytesOfHopper, kCallThreads / kWarp};
    call.header.tokens = seed % (8 * resources.blocks);
    const Geometry geometry = geometry_of(call, resources);
    if (!geometry.holds_own_rows) continue;
    ++holding;
    const Teams& senders = geometry.shifts[static_cast<int>(core::Duty::send)].senders;
    EXPECT_LE(call.header.tokens * call.format.pieces(),
              senders.count * (resources.blocks - senders.first_block));
    EXPECT_EQ(geometry.shifts[static_cast<int>(core::Duty::receive)].receivers.first_warp, senders.count);
    for (const core::Steps steps : {core::Steps{.open = true}, {.exchange = true}, {true, true, true}}) {
      call.steps = steps;
      EXPECT_FALSE(geometry_of(call, resources).holds_own_rows);
    }
  }
  EXPECT_GT(holding, 100);
}

TEST(Geometry, GatherersThatStartBesideTheSendersShareNothingWithThem) {
  i32 beside_summers = 0;
  i32 beside_copiers = 0;
  for (i32 seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    harness::Dice dice(seed);
    auto call = relayed_call<core::CombineCall>(
        1 + dice.below(64),
        {.each_row = dice.chance(), .row_bytes = 1 + dice.size(16), .picks = 1 + dice.below(kMaxPicks)});
    call.header = {.shape = call.header.shape, .ahead = true, .tokens = dice.size(10)};
    call.steps = {.open = true, .exchange = true};
    call.most_received = dice.size(12);
    call.pullable = !call.header.shape.each_row && dice.chance();
    const Geometry geometry =
        geometry_of(call, {1 + seed % 132, 16, kSharedBytesOfHopper, kCallThreads / kWarp});
    const Teams& senders = geometry.shifts[static_cast<int>(core::Duty::send)].senders;
    const Teams& gatherers = geometry.shifts[static_cast<int>(core::Duty::receive)].receivers;
    EXPECT_LT(senders.barriers(), kLastTeamBarrier);
    if (gatherers.first_warp == 0) continue;
    const bool presums = !call.pullable && !call.header.shape.each_row;
    ++(presums ? beside_summers : beside_copiers);
    EXPECT_EQ(gatherers.first_warp, senders.count * senders.warps);
    EXPECT_LE(gatherers.first_warp * kWarp, kCallThreads - kCombineClerks);
    EXPECT_LE((gatherers.first_warp + gatherers.count * gatherers.warps) * kWarp, kCallThreads);
    EXPECT_EQ(gatherers.first_barrier, 1 + senders.barriers());
    EXPECT_LE(gatherers.first_barrier + gatherers.barriers(), kClerksBarrier);
    EXPECT_EQ(gatherers.first_byte, senders.count * senders.bytes);
    EXPECT_LE(geometry.table_bytes + gatherers.first_byte + gatherers.count * gatherers.bytes,
              kSharedBytesOfHopper);
    const i32 to_sum = call.format.piece_bytes() + (call.header.shape.picks + 2) * kBufferAlignment;
    EXPECT_GE(senders.bytes - senders.buffer_offset, presums ? to_sum : call.format.piece_bytes());
    EXPECT_GE(gatherers.bytes - gatherers.buffer_offset, to_sum);
  }
  EXPECT_GT(beside_summers, 100);
  EXPECT_GT(beside_copiers, 100);
}

// The figures of docs/scale.md.
TEST(Geometry, AThousandRanksFitAndTwoThousandAreRefused) {
  const auto shape = [](i32 experts) {
    return core::Shape{.row_bytes = 14336, .picks = 8, .experts = experts};
  };
  expect_every_shift_to_fit(relayed_call<core::DispatchCall>(1024, shape(1024)), 4, 4);
  expect_every_shift_to_fit(relayed_call<core::CombineCall>(1024, shape(1024)), 4, 4);
  EXPECT_THROW(
      geometry_of(relayed_call<core::DispatchCall>(2048, shape(2048)), {4, 4, kSharedBytesOfHopper, 32}),
      SystemError);
}

}  // namespace
}  // namespace ferry::gpu
