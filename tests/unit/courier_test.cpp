#include "runtime/courier.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

namespace ferry::runtime {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::Optional;

void ignore(i32 /*rank*/, Extent /*extent*/, const os::Descriptor& /*memory*/) {}

TEST(Courier, ANeighborThatWasStoppedCatchesUp) {
  constexpr u64 kExtents = 400;  // more than a socket holds
  const os::Descriptor memory(::memfd_create("test", MFD_CLOEXEC), "create memory");
  Courier owner(0);
  Courier stopped(1);
  owner.start({{1, stopped.contact()}}, ignore);
  for (u64 offset = 0; offset < kExtents; ++offset) {
    ASSERT_THAT(owner.share({Area::pool, offset, 1}, memory, os::Clock::now()),
                Optional(HasSubstr("rank 1")));
  }
  EXPECT_EQ(owner.reach(Area::pool), 0);

  stopped.start({{0, owner.contact()}}, ignore);
  // Replies come in order, so the answer to this one follows all the others.
  EXPECT_EQ(owner.share({Area::window, 0, 1}, memory, os::Clock::now() + 30s), std::nullopt);
  EXPECT_EQ(owner.reach(Area::pool), kExtents);
}

TEST(Courier, ANeighborThatHasLeftKeepsNoOtherFromMapping) {
  const os::Descriptor memory(::memfd_create("test", MFD_CLOEXEC), "create memory");
  std::atomic<int> adopted = 0;
  Courier owner(0);
  Courier present(2);
  present.start({{0, owner.contact()}}, [&](i32, Extent, const os::Descriptor&) { ++adopted; });
  const Contact gone = Courier(1).contact();
  owner.start({{1, gone}, {2, present.contact()}}, ignore);
  EXPECT_THAT(owner.share({Area::pool, 0, 1}, memory, os::Clock::now() + 30s),
              Optional(HasSubstr("rank 1 has not mapped it: it has left")));
  EXPECT_EQ(adopted, 1);
}

}  // namespace
}  // namespace ferry::runtime
