// Falling back to a slower link, which one machine's devices never need to do by themselves.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backend/host_region.hpp"
#include "harness/launch.hpp"
#include "runtime/engine.hpp"

namespace ferry::runtime {
namespace {

using testing::HasSubstr;

class UnreachableRegion final : public backend::HostRegion {
 public:
  using HostRegion::HostRegion;

  os::Descriptor back(std::size_t offset, std::size_t bytes) override {
    own_ = true;
    return HostRegion::back(offset, bytes);
  }
  void adopt(std::size_t offset, std::size_t bytes, const os::Descriptor& memory) override {
    if (!own_) throw SystemError("no peer access");
    HostRegion::adopt(offset, bytes, memory);
  }

 private:
  bool own_ = false;
};

// Like GPUs that cannot map each other's memory. It runs no calls.
class IsolatedBackend final : public backend::Backend {
 public:
  // It has no memory for that one of its regions on the host, counting from 1.
  explicit IsolatedBackend(int refused = 0) : until_refusal_(refused) {}

  [[nodiscard]] backend::Hardware hardware() const override { return {}; }
  [[nodiscard]] std::vector<Link> links() const override { return {Link::gpu_peer, Link::pinned_host}; }
  [[nodiscard]] backend::Capacity capacity(Link, i32, bool) const override { return {1, 1, 1}; }
  std::shared_ptr<backend::Region> reserve(Link link, std::size_t bytes, std::span<const i32>) override {
    return link == Link::gpu_peer ? std::make_shared<UnreachableRegion>(bytes) : reserve_on_host(bytes);
  }
  std::shared_ptr<backend::Region> reserve_on_host(std::size_t bytes) override {
    if (--until_refusal_ == 0) throw SystemError("no memory for a card");
    return std::make_shared<backend::HostRegion>(bytes);
  }
  void copy(void* to, const void* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }
  void peek(std::span<u64>, u64*) override { ADD_FAILURE(); }
  void poke(u64&, u64) override { ADD_FAILURE(); }
  void zero(void* to, std::size_t bytes) override { std::memset(to, 0, bytes); }
  [[nodiscard]] std::optional<std::string> foreign(const void*) const override { return std::nullopt; }
  std::shared_ptr<backend::Timeline> timeline(Stream) override { return nullptr; }
  [[nodiscard]] bool capturing(Stream) const override { return false; }
  void launch(backend::AnyCall, backend::Target) override { ADD_FAILURE(); }
  [[nodiscard]] bool in_capture(Stream) const override { return false; }
  void launch_local(backend::LocalCall, Stream) override { ADD_FAILURE(); }
  void follow(Stream, Stream, i32) override {}
  void wait(Stream, u32&) override {}
  void wait_for_calls() override {}
  void wait_for_device() override {}

 private:
  int until_refusal_;
};

std::unique_ptr<backend::Backend> isolated(const GroupOptions& /*options*/) {
  return std::make_unique<IsolatedBackend>();
}

void on_two_processes(const std::function<void(const Membership&)>& body) {
  EXPECT_TRUE(harness::launch(2, harness::Ranks::processes, [&](const Membership& membership) {
    body(membership);
    return !testing::Test::HasFailure();
  }));
}

TEST(SetUp, FallsBackAndSaysWhy) {
  on_two_processes([](const Membership& membership) {
    std::string log;
    const Engine engine(membership, {.log = [&](std::string_view line) { log = line; }}, isolated);
    EXPECT_EQ(engine.link(), Link::pinned_host);
    EXPECT_EQ(engine.memory().pool_cap, 0);
    EXPECT_THAT(log, testing::AllOf(HasSubstr("falling back from GPU peer access to pinned host memory"),
                                    HasSubstr("no peer access")));
  });
}

TEST(SetUp, OneRankCanForbidFallingBack) {
  on_two_processes([](const Membership& membership) {
    EXPECT_THAT(
        [&] { const Engine engine(membership, {.allow_slower_link = membership.rank == 0}, isolated); },
        testing::ThrowsMessage<SystemError>(HasSubstr("no peer access")));
  });
}

TEST(SetUp, AskingForAGpuThatIsNotThereFailsOnEveryRank) {
  on_two_processes([](const Membership& membership) {
    const GroupOptions options{.device = membership.rank == 0 ? Device::cpu : Device::cuda,
                               .cuda_device = 4000};
    EXPECT_THAT([&] { const Group group(membership, options); },
                testing::ThrowsMessage<Error>(HasSubstr("failed on rank 1")));
  });
}

// Rank 1 gets its berths, but no rings beside them.
TEST(SetUp, GpuDirectFallsBackOnHostMemoryUnlessThatIsForbidden) {
  on_two_processes([](const Membership& membership) {
    const bool fails = membership.rank == 1;
    const auto backend = [&](const GroupOptions&) {
      return std::make_unique<IsolatedBackend>(fails ? 2 : 0);
    };
    std::string log;
    GroupOptions options{.node = harness::node_of(membership.rank, 1),
                         .force_gpu_direct = true,
                         .log = [&](std::string_view line) { log += line; }};
    {
      const Engine engine(membership, options, backend);
      EXPECT_EQ(engine.network_card().value_or(NetworkCard{}).gpu_direct, !fails);
      EXPECT_EQ(engine.lane(0).ring_shift == 0, fails);
    }
    EXPECT_EQ(log, fails ? "ferry: rank 1: rows for other nodes go through host memory (no memory for a card)"
                         : "");
    options.allow_slower_link = false;
    EXPECT_THAT(
        [&] { const Engine engine(membership, options, backend); },
        testing::ThrowsMessage<SystemError>(HasSubstr("failed on rank 1: on node-1, no memory for a card")));
  });
}

TEST(SetUp, EveryRankHearsOfAMalformedSwitch) {
  on_two_processes([](const Membership& membership) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): one thread so far
    ::setenv("FERRY_GPU_DIRECT", membership.rank == 1 ? "maybe" : "0", 1);
    EXPECT_THAT(
        [&] { const Engine engine(membership, {.node = harness::node_of(membership.rank, 1)}, isolated); },
        testing::ThrowsMessage<InvalidArgument>(HasSubstr("on rank 1: FERRY_GPU_DIRECT is 'maybe'")));
  });
}

}  // namespace
}  // namespace ferry::runtime
