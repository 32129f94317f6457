#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <netinet/in.h>

#include <future>

#include "harness/launch.hpp"
#include "os/identity.hpp"
#include "os/socket.hpp"

namespace ferry {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::string_view kToken = "the token of this test";

std::string local_address() { return fmt::format("@ferry-test-{}", os::random_word()); }

std::string loopback_address() {
  const os::Descriptor socket = os::listen_at(os::Address::parse("127.0.0.1:0"));
  sockaddr_in bound{};
  socklen_t size = sizeof bound;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&bound), &size);
  return fmt::format("127.0.0.1:{}", ntohs(bound.sin_port));
}

void on_ranks(const std::vector<int>& ranks, const std::function<void(int)>& body) {
  std::vector<std::future<void>> futures;
  futures.reserve(ranks.size());
  for (const int rank : ranks) futures.push_back(std::async(std::launch::async, body, rank));
  for (std::future<void>& future : futures) future.get();
}

TEST(Rendezvous, GathersInRankOrderAndCanUseAnAddressAgain) {
  for (const std::string& address : {local_address(), loopback_address()}) {
    on_ranks({2, 1, 0}, [&](int rank) {
      for (int round = 0; round < 2; ++round) {
        const Membership membership = rendezvous(address, rank, 3, 20s, kToken);
        EXPECT_THAT(harness::gather(membership, 10 * rank), testing::ElementsAre(0, 10, 20));
        std::vector<int> all(3 << 18);
        membership.all_gather(std::as_bytes(std::span<const int>(std::vector(1 << 18, rank))),
                              std::as_writable_bytes(std::span(all)));
        EXPECT_EQ(std::count(all.begin() + (2 << 18), all.end(), 2), 1 << 18);
      }
    });
  }
}

TEST(Rendezvous, NamesTheRankThatNeverComes) {
  const std::string address = local_address();
  on_ranks({0, 1, 3}, [&](int rank) {
    EXPECT_THAT([&] { rendezvous(address, rank, 4, 1s, kToken); },
                ThrowsMessage<Timeout>(HasSubstr("rank 2 did not arrive within 1 s")));
  });
  EXPECT_THAT([&] { rendezvous(address, 1, 2, 50ms, kToken); },
              ThrowsMessage<Timeout>(HasSubstr("rank 0 did not arrive")));
  const std::vector<Membership> threads = thread_rendezvous(2, 50ms);
  EXPECT_THAT([&] { harness::barrier(threads[0]); },
              ThrowsMessage<Timeout>(HasSubstr("rank 1 did not arrive")));
}

TEST(Rendezvous, NamesTheRankThatLeft) {
  const std::string address = local_address();
  on_ranks({0, 1, 2}, [&](int rank) {
    const Membership membership = rendezvous(address, rank, 3, 20s, kToken);
    if (rank == 1) return;
    EXPECT_THAT([&] { harness::barrier(membership); },
                ThrowsMessage<SystemError>(HasSubstr("rank 1 has left")));
  });
}

TEST(Rendezvous, OtherConnectionsHoldNoOneUp) {
  const std::string address = local_address();
  on_ranks({0, 1}, [&](int rank) {
    os::Descriptor silent;
    if (rank == 1) {
      silent = os::connect_to(os::Address::parse(address), os::Clock::now() + 20s);
      EXPECT_THAT([&] { rendezvous(address, 1, 5, 20s, kToken); },
                  ThrowsMessage<SystemError>(HasSubstr("another token or number of ranks")));
    }
    EXPECT_THAT(harness::gather(rendezvous(address, rank, 2, 20s, kToken), rank), testing::ElementsAre(0, 1));
  });
}

TEST(Rendezvous, AdmitsOnlyHoldersOfTheToken) {
  for (const std::string& address : {local_address(), loopback_address()}) {
    on_ranks({0, 1}, [&](int rank) {
      if (rank == 1) {
        EXPECT_THAT([&] { rendezvous(address, 1, 2, 20s, "the token of that test"); },
                    ThrowsMessage<SystemError>(HasSubstr("another token")));
      }
      EXPECT_THAT(harness::gather(rendezvous(address, rank, 2, 20s, kToken), rank),
                  testing::ElementsAre(0, 1));
    });
  }
  EXPECT_THAT([] { rendezvous("@x", 0, 1, 1s, "short"); },
              ThrowsMessage<InvalidArgument>(HasSubstr("has 5 characters")));
}

TEST(Rendezvous, RefusesBadArguments) {
  EXPECT_THAT([] { rendezvous("nowhere", 0, 1, 1s, kToken); },
              ThrowsMessage<InvalidArgument>(HasSubstr("neither host:port nor @name")));
  EXPECT_THAT([] { rendezvous("@x", 2, 2); }, ThrowsMessage<InvalidArgument>(HasSubstr("no rank 2 among 2")));
  EXPECT_THROW(thread_rendezvous(0), InvalidArgument);
}

}  // namespace
}  // namespace ferry
