#include "cpu/idler.hpp"

#include <gtest/gtest.h>

#include <optional>
#include <vector>

namespace ferry::cpu {
namespace {

// As much of a window as holds its bell.
struct Window {
  alignas(core::WindowLayout::kLine) byte bytes[core::WindowLayout::kLine]{};

  void fall_asleep() { core::WindowLayout::bell(bytes) |= 1U; }
  bool asleep() { return (core::WindowLayout::bell(bytes) & 1U) != 0; }
};

TEST(Idler, RingsAtOnceForASleeperThatItSees) {
  Window own;
  std::vector<Window> peers(20);
  const Idler idler(own.bytes);
  for (Window& peer : peers) {
    peer.fall_asleep();
    Idler::wake(peer.bytes);
    EXPECT_FALSE(peer.asleep());
  }
}

// A bit that is set after the first look stands for one that this look has missed for lack of a fence.
TEST(Idler, LooksOnceMoreWhenItResetsPausesOrEnds) {
  using Maybe = std::optional<Idler>;
  for (const auto step :
       {+[](Maybe& idler) { idler.value().reset(); }, +[](Maybe& idler) { idler.value().pause(); },
        +[](Maybe& idler) { idler.reset(); }}) {
    Window own;
    std::vector<Window> peers(3);
    Maybe idler(own.bytes);
    {
      const Idler inner(own.bytes);
    }
    for (Window& peer : peers) {
      for (int flag = 0; flag < 20; ++flag) Idler::wake(peer.bytes);
      peer.fall_asleep();
    }
    step(idler);
    for (Window& peer : peers) {
      EXPECT_FALSE(peer.asleep());
      peer.fall_asleep();
    }
    idler.reset();
    for (Window& peer : peers) EXPECT_TRUE(peer.asleep());
  }
}

}  // namespace
}  // namespace ferry::cpu
