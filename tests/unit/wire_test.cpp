// Between nodes: batches in any order, and what a rank does with bytes that no rank should have sent.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "backend/host_region.hpp"
#include "core/route.hpp"
#include "harness/launch.hpp"
#include "harness/trial.hpp"
#include "net/channel.hpp"
#include "net/endpoint.hpp"

namespace ferry::net {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr u64 kBox = 256 << 10;
constexpr i64 kRingShift = Berth::bytes(kBox);

// One end of a channel, whose writes stay here until the test lands them.
struct End final : Wire {
  explicit End(i32 rank, bool rings_apart = false, std::optional<Entrance> rings_there = std::nullopt)
      : channel(rank, 1 - rank, {in.data(), out.data(), kBox, rings_apart ? kRingShift : 0},
                {[](byte*, u64, u64) {}, [](byte*, u64, u64) {}}) {
    channel.open({.rings = rings_there});
  }

  [[nodiscard]] const Address& address() const override { return nowhere; }
  void connect(i32 /*rank*/, const Address& /*address*/) override {}
  Entrance expose(i32 /*rank*/, std::span<byte> /*memory*/) override { return {}; }
  [[nodiscard]] u64 max_write_bytes() const override { return 10'000; }
  bool write(const Write& write) override {
    flying.push_back(write);
    return true;
  }
  bool poll(const std::function<void(u32)>& /*landed*/) override { return false; }
  void idle(int /*bell*/, std::chrono::microseconds /*time*/) override {}
  [[nodiscard]] std::optional<Fault> fault(i32 /*rank*/) const override { return std::nullopt; }

  void land(std::size_t index, End& other) {
    const Write write = flying.at(index);
    flying.erase(flying.begin() + static_cast<std::ptrdiff_t>(index));
    std::memcpy(other.in.data() + write.offset, write.from, write.bytes);
    other.channel.take(Immediate::of(write.immediate));
  }
  [[nodiscard]] u64 flag() const { return *reinterpret_cast<const u64*>(in.data()); }

  std::vector<byte> in = std::vector<byte>(2 * Berth::bytes(kBox));
  std::vector<byte> out = in;
  Address nowhere;
  std::vector<Write> flying;
  Channel channel;
};

// The flag counts the slots that have been filled. There are more batches than an immediate can number.
TEST(Channel, AFlagFollowsItsDataAndKeepsItsOrder) {
  constexpr u64 kSlots = 12;
  constexpr u32 kSlot = 20'000;
  End sender(0);
  End receiver(1);
  std::mt19937 random(5);  // NOLINT(cert-msc32-c, cert-msc51-cpp): the test is seeded
  const auto bytes_of = [](u64 message) { return message % 64 < 12 ? kSlot : 16; };
  const auto place_of = [](u64 message) { return 128 + message % kSlots * kSlot; };
  u64 sent = 0;
  for (u64 seen = 0; seen < u64{8} * Immediate::kNumbers;) {
    if (sent < seen + kSlots && random() % 3 == 0) {
      std::memset(&sender.out[place_of(sent)], static_cast<int>(sent % 251), bytes_of(sent));
      sender.channel.add({place_of(sent), bytes_of(sent), 0, sent + 1});
      ++sent;
    }
    sender.channel.send(sender);
    receiver.channel.send(receiver);
    if (!sender.flying.empty()) sender.land(random() % sender.flying.size(), receiver);
    if (!receiver.flying.empty() && random() % 2 == 0)
      receiver.land(random() % receiver.flying.size(), sender);
    ASSERT_GE(receiver.flag(), seen);
    for (; seen < receiver.flag(); ++seen) {
      const auto slot = std::span(receiver.in).subspan(place_of(seen), bytes_of(seen));
      ASSERT_EQ(std::ranges::count(slot, static_cast<byte>(seen % 251)), slot.size());
    }
  }
}

TEST(Channel, AnItemWaitsUntilItIsDueOrAnotherIs) {
  End sender(0);
  End receiver(1);
  sender.channel.add({.flag = 8, .value = 1, .due = Clock::now() + std::chrono::hours(1)});
  EXPECT_FALSE(sender.channel.send(sender));
  EXPECT_TRUE(sender.channel.has_work());
  sender.channel.add({.flag = 0, .value = 2, .due = Clock::now()});
  EXPECT_TRUE(sender.channel.send(sender));
  ASSERT_EQ(sender.flying.size(), 1);
  sender.land(0, receiver);
  EXPECT_EQ(receiver.flag(), 2);
  EXPECT_EQ(receiver.in[8], byte{1});

  sender.channel.add({256, 16, 16, 1, core::Order::loose, true});
  EXPECT_TRUE(sender.channel.send(sender));
  sender.channel.add({.offset = 128, .bytes = 16, .flag = 24, .value = 1, .due = Clock::time_point::max()});
  EXPECT_TRUE(sender.channel.send(sender)) << "a header waits for rows that have left";
}

// A proxy cannot copy to or from a GPU's memory, so however small a row is, it never rides in a manifest.
TEST(Channel, RingsThatLieApartAreWrittenByTheCardAlone) {
  for (const auto& [here, there] : {std::pair(true, true), {true, false}, {false, true}}) {
    End sender(0, here, there ? std::optional(Entrance{.key = 7}) : std::nullopt);
    sender.channel.add({128, 16, 0, 1});
    sender.channel.add({144, 16, 8, 1, core::Order::loose, true});
    sender.channel.send(sender);
    ASSERT_EQ(sender.flying.size(), 2);
    const Write& row = sender.flying[0];
    EXPECT_EQ(row.from - sender.out.data(), 144 + (here ? kRingShift : 0));
    EXPECT_EQ(std::tuple(row.to.key, row.offset, row.bytes), std::tuple(there ? 7 : 0, 144, 16));
    EXPECT_EQ(sender.flying[1].to.key, 0);
  }
}

TEST(Channel, TurnsDownWhatLiesOutsideItsBox) {
  const auto expect = [](const Channel::Item& item, std::optional<u64> spoiled_word, const char* text) {
    End sender(0);
    End receiver(1);
    sender.channel.add(item);
    sender.channel.send(sender);
    if (spoiled_word) std::memset(&sender.out[kBox + *spoiled_word * 4], 0xff, 4);
    EXPECT_THAT([&] { sender.land(0, receiver); }, ThrowsMessage<SystemError>(HasSubstr(text)));
    EXPECT_EQ(receiver.flag(), 0);
  };
  expect({0, 0, kBox, 1}, {}, "8 bytes for offset 262144");
  expect({0, 0, 4, 1}, {}, "a flag at offset 4");
  expect({kBox - 8, 16, 0, 1}, {}, "16 bytes for offset 262136");
  expect({128, 16, 0, 1}, 1, "too long");             // its flags
  expect({128, 16, 0, 1}, 2, "too long");             // its pieces
  expect({128, 16, 0, 1}, 11, "of a box of 262144");  // a piece's size
  EXPECT_THAT([] { End(1).channel.take({0, Immediate::data, 8}); },
              ThrowsMessage<SystemError>(HasSubstr("batch 8")));
}

// A GPU's stores may reach the host in any order, and over what an earlier lap has left.
TEST(Parcel, IsTakenOnlyWhenEachOfItsWordsHasCome) {
  const auto queue = std::make_unique<core::ParcelQueue>();
  std::array<u64, 2> flags{};
  core::Envelope& envelope = queue->envelopes[5];
  for (u64 lap = 0; lap < 600; ++lap) {
    const u64 place = lap * core::ParcelQueue::kParcels + 5;
    const u64 value = ~lap << 52U | lap;
    const core::Envelope old = envelope;
    core::Tickets tickets{.issued = place, .taken = place};
    const core::Release label =
        core::wrap(*queue, tickets, {&flags.at(lap % 2), value}, {&flags, 8, core::Order::patient, true});
    *label.word = label.value;
    for (u64 core::Envelope::* const late :
         {&core::Envelope::data, &core::Envelope::flag, &core::Envelope::value, &core::Envelope::label}) {
      const u64 word = std::exchange(envelope.*late, old.*late);
      ASSERT_FALSE(core::unwrap(*queue, place).has_value());
      envelope.*late = word;
    }
    const auto [flag, taken, cargo] = core::unwrap(*queue, place).value_or(core::Parcel{});
    ASSERT_EQ(std::tuple(flag, taken, cargo.data, cargo.bytes, cargo.order, cargo.in_ring),
              std::tuple(&flags.at(lap % 2), value, &flags, 8, core::Order::patient, true));
  }
}

// The write is larger than a socket holds, so it is still under way when its sender is replaced.
TEST(Endpoint, AWriteThatHasBegunDoesNotEndInABerthThatHasANewTenant) {
  constexpr u32 kBytes = 64 << 20;
  backend::HostRegion memory(kBytes);
  memory.back(0, kBytes);
  const std::span berth(memory.base(), kBytes);
  std::vector rows(kBytes, byte{1});
  std::array<byte, 64> porch{};
  const Card card = choose(cards(), {"tcp", "lo", "", true, 0});
  Endpoint sender(card, Endpoint::Waiting::polls, 2, 1, porch, rows);
  Endpoint receiver(card, Endpoint::Waiting::polls, 2, 1, porch, porch);
  sender.connect(1, receiver.address());
  const Write write{1, rows.data(), receiver.expose(0, berth), 0, kBytes, 0};

  bool landed = false;
  const auto poll_until = [&](const auto& condition) {
    for (const auto deadline = Clock::now() + std::chrono::minutes(1); !condition();) {
      ASSERT_LT(Clock::now(), deadline);
      sender.poll([](u32) {});
      receiver.poll([&](u32) { landed = true; });
    }
  };
  poll_until([&] { return sender.write(write); });
  poll_until([&] { return berth.front() == byte{1}; });
  ASSERT_FALSE(landed);
  receiver.expose(0, berth);
  poll_until([&] { return landed || sender.fault(1); });
  EXPECT_EQ(berth.back(), byte{0});
}

// Rank 1 spoils its route, and sends along it.
void redispatch_spoiled(const std::function<void(core::Counts, core::Pick*)>& spoil,
                        const std::function<void(Group&, const std::function<Received()>&)>& expect) {
  EXPECT_TRUE(harness::launch(2, harness::Ranks::processes, [&](const Membership& membership) {
    const auto machine = harness::Machine::open(Device::cpu, 0);
    Group group(membership, {.timeout = std::chrono::seconds(20),
                             .node = harness::node_of(membership.rank, 1),
                             .log = [](std::string_view) {}});
    harness::Trial trial({.experts = 4, .picks = 1, .ids = {{}, {0, 1, 0}}, .layout = Layout::expanded},
                         group, *machine);
    const Route route = trial.round_trip({}).route;
    const auto send = [&] { return group.redispatch(trial.tokens(), route); };
    if (membership.rank == 0) {
      expect(group, send);
      return !testing::Test::HasFailure();
    }
    const core::TableLayout layout(2, 4, 2, 3);
    auto* const words = static_cast<i32*>(route.table.data);
    spoil(core::Ledger{words + layout.ledger, 2}.sent(), reinterpret_cast<core::Pick*>(words + layout.plan));
    try {
      send();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is rank 0 that is under test
    }
    return true;
  }));
}

TEST(Wire, CountsThatNoBatchCouldHaveCutTheirSenderOff) {
  for (const i32 count : {-1, 4}) {
    redispatch_spoiled(
        [&](core::Counts counts, core::Pick*) { counts.picks_of(1) = count; },
        [](Group&, const auto& send) {
          EXPECT_THAT(send, ThrowsMessage<Timeout>(HasSubstr(
                                "rank 1 is dead (cut off for sending counts that 3 tokens cannot make)")));
        });
  }
}

TEST(Wire, MoreTokensThanPicksAreRefused) {
  redispatch_spoiled([](core::Counts counts, core::Pick*) { counts.picks_of(0) = 0; },
                     [](Group&, const auto& send) {
                       EXPECT_THAT(
                           send, ThrowsMessage<Refused>(HasSubstr("rank 1 sent counts that do not add up")));
                     });
}

TEST(Wire, ANoteCannotPutARowOutsideTheOutput) {
  redispatch_spoiled(
      [](core::Counts, core::Pick* plan) {
        plan[0].in_expert = INT32_MAX / 2;
        plan[1].seat = 3;
      },
      [](Group&, const auto& send) { EXPECT_EQ(static_cast<const i32*>(send().experts.data)[1], 0); });
}

// Rank 2 names a message that lies far past the end of its chute.
TEST(Wire, AnItineraryCannotLeadOutsideTheChutes) {
  EXPECT_TRUE(harness::launch(3, harness::Ranks::processes, [&](const Membership& membership) {
    const auto machine = harness::Machine::open(Device::cpu, 0);
    Group group(membership, {.timeout = std::chrono::seconds(20),
                             .node = harness::node_of(membership.rank, 2),
                             .log = [](std::string_view) {}});
    harness::Trial trial({.experts = 3, .picks = 2, .ids = {{}, {}, {0, 1}}}, group, *machine);
    const Route route = trial.round_trip({}).route;
    auto* const plan = static_cast<i32*>(route.table.data) + core::TableLayout(3, 3, 1, 2).plan;
    if (membership.rank == 2) reinterpret_cast<core::Pick*>(plan)->token_in_rank = INT32_MAX;
    harness::barrier(membership);
    group.set_timeout(std::chrono::seconds(1));
    const auto send = [&] {
      group.redispatch(trial.tokens(), route);
      group.barrier();
    };
    EXPECT_THROW(send(), Timeout);
    harness::barrier(membership);
    return !testing::Test::HasFailure();
  }));
}

TEST(Cards, AreChosenByProviderAndInterface) {
  const std::vector<Card> all{{"verbs", "mlx5_0", {}, {}},
                              {"verbs", "mlx5_1", {}, {}},
                              {"tcp", "lo", {}, {}},
                              {"tcp", "ens9", {}, {}}};
  EXPECT_EQ(choose(all, {"", "", "", false, 0}).interface, "mlx5_0");
  EXPECT_EQ(choose(all, {"", "", "", false, 3}).interface, "mlx5_1");
  EXPECT_EQ(choose(all, {"tcp", "", "", false, 3}).interface, "ens9");
  EXPECT_EQ(choose(all, {"tcp", "", "", true, 0}).interface, "lo");
  EXPECT_EQ(choose(all, {"", "ens9", "", true, 0}).provider, "tcp");
  EXPECT_THAT([&] { choose(all, {"verbs", "lo", "", true, 0}); },
              ThrowsMessage<SystemError>(HasSubstr("no interface lo; it has mlx5_0, mlx5_1")));
}

}  // namespace
}  // namespace ferry::net
