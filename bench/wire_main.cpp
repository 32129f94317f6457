// What libfabric does by itself between two endpoints of this machine: the ceiling for Ferry's proxy.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "net/endpoint.hpp"
#include "runtime/environment.hpp"

namespace ferry::bench {
namespace {

// As much memory as the rings go through, in writes as large as a batch.
constexpr u32 kWriteBytes = 1 << 20;
constexpr u32 kPlaces = 8;

class Side {
 public:
  Side(const net::Card& card, i32 rank)
      : peer_(1 - rank), endpoint_(card, net::Endpoint::Waiting::polls, 2, 1, inbound_, outbound_) {}

  void connect(const Side& other) {
    endpoint_.connect(peer_, other.endpoint_.address());
    there_ = other.endpoint_.address().porch;
  }

  // Both sides write, each at most `window` ahead of what it has got.
  void trade(u32 writes, u32 bytes, u32 window) {
    u32 sent = 0;
    for (landed_ = 0; sent < writes || landed_ < writes;) {
      const u64 place = u64{sent % kPlaces} * kWriteBytes;
      const bool posted = sent < writes && sent < landed_ + window &&
                          endpoint_.write({peer_, outbound_.data() + place, there_, place, bytes, 0});
      sent += posted ? 1 : 0;
      if (!poll() && !posted) std::this_thread::yield();
    }
  }

  bool poll() {
    return endpoint_.poll([this](u32) { ++landed_; });
  }

 private:
  i32 peer_;
  net::Entrance there_;
  u32 landed_ = 0;
  std::vector<byte> inbound_ = std::vector<byte>(std::size_t{kPlaces} * kWriteBytes);
  std::vector<byte> outbound_ = std::vector(std::size_t{kPlaces} * kWriteBytes, byte{1});
  net::Endpoint endpoint_;
};

// The median of five runs. With a `window` of 0, the second side only answers.
double seconds(Side& first, Side& second, u32 writes, u32 bytes, u32 window) {
  std::array<double, 5> times{};
  for (double& time : times) {
    const net::Clock::time_point start = net::Clock::now();
    std::atomic<int> done = 0;
    const auto play = [&](Side& side, u32 ahead) {
      side.trade(writes, bytes, ahead);
      for (++done; done < 2; std::this_thread::yield()) side.poll();  // its last writes may need it
    };
    const std::jthread other(play, std::ref(second), window);
    play(first, std::max(window, 1U));
    time = std::chrono::duration<double>(net::Clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[2];
}

}  // namespace
}  // namespace ferry::bench

int main() try {
  using namespace ferry;
  const GroupOptions options = runtime::with_environment({});
  const net::Card card = net::choose(net::cards(), {options.provider, options.interface, {}, true, 0});
  bench::Side first(card, 0);
  bench::Side second(card, 1);
  first.connect(second);
  second.connect(first);
  constexpr u32 kWrites = 128;
  constexpr u32 kTrips = 1000;
  const double stream = bench::seconds(first, second, kWrites, bench::kWriteBytes, bench::kPlaces);
  const auto one_way_us = [&](u32 bytes) {
    return 1e6 * bench::seconds(first, second, kTrips, bytes, 0) / kTrips / 2;
  };
  fmt::print(R"({{"provider": "{}", "gb_s": {}, "one_way_us": {}, "one_way_us_8_kib": {}}})", card.provider,
             2e-9 * kWrites * bench::kWriteBytes / stream, one_way_us(8), one_way_us(8 << 10));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "ferry-bench-wire: %s\n", error.what());
  return 1;
}
