// What a round trip costs one rank of a large group, in closed form. docs/scale.md explains it, and a test
// holds it to the counters.
#pragma once

#include <algorithm>
#include <cmath>

namespace ferry::harness {

// Equal nodes of several ranks. Each token picks different experts, any as likely as another, and
// `max_tokens` is set.
struct Cluster {
  double ranks;
  double node_size = 8;
  double tokens = 4096;
  double experts = 256;
  double picks = 8;
  double row_bytes = 7168;
  double scale_bytes = 224;
  double sum_bytes = 14336;
  double staging_bytes = 56 << 20;
  double lanes = 3;

  [[nodiscard]] double strangers() const { return ranks - node_size; }

  // Of a token that goes to each `unit` of ranks once, the copies that leave its node.
  [[nodiscard]] double copies(double unit) const {
    double none_there = 1;
    for (int k = 0; k < picks; ++k) none_there *= 1 - experts * unit / ranks / (experts - k);
    return strangers() / unit * (1 - none_there);
  }
  [[nodiscard]] double crossings() const { return tokens * copies(node_size); }

  // Sent to other nodes, in a dispatch and its combine together.
  [[nodiscard]] double row_traffic() const { return crossings() * (row_bytes + scale_bytes + sum_bytes); }
  [[nodiscard]] double count_traffic() const { return strangers() * 4 * (2 * ranks + experts); }
  [[nodiscard]] double messages() const {
    const double each_way = crossings() / (ranks / node_size - 1);
    const auto credits = [&](double slots) { return std::max(0.0, each_way - std::floor(slots)); };
    const double itineraries = std::max(64.0, ring() / 2048) / std::ceil(picks / 8);
    return 4 * strangers() + 4 * crossings() +
           (ranks / node_size - 1) *
               (credits(ring() / slot()) + credits(ring() / sum_bytes) + 2 * credits(itineraries));
  }
  [[nodiscard]] double all_traffic() const {
    constexpr double kFlag = 16;
    // A header or the word that a call has ended: itself, its receipt, and their packets.
    constexpr double kSmallWrite = 300;
    return crossings() * (slot() + sum_bytes + 2 * 8 * picks) + count_traffic() + kFlag * messages() +
           kSmallWrite * 4 * strangers();
  }

  // At most, whatever the ranks do: 80 pings, their answers, and the packets of both.
  static constexpr double kPingBytesASecond = 80 * 350;

  [[nodiscard]] double device_memory() const {
    const double chute = std::min(ring(), std::clamp(ring() / 8, 65536.0, 524288.0)) + ring() / 16;
    const double chutes = strangers() + std::ceil(strangers() / node_size) * node_size;
    return mapped(lanes * (node_size * box() + chutes * chute)) + mapped(lanes * 250e3);
  }
  [[nodiscard]] double host_memory() const {
    return mapped(512 * 1024 + 2 * strangers() * (lanes * box() + 132 * 1024));
  }

 private:
  static double mapped(double bytes) { return std::ceil(bytes / (2 << 20)) * (2 << 20); }
  [[nodiscard]] double slot() const {
    return row_bytes + std::ceil((16 * (picks + 1) + scale_bytes) / 128) * 128;
  }
  [[nodiscard]] double ring() const { return std::max(32768.0, staging_bytes / lanes / ranks * 16 / 17); }
  [[nodiscard]] double box() const {
    const double notice = 33 * 1024 + 8 * ranks;
    return (8 * notice <= ring() ? 2 : 1) * notice + ring() * 17 / 16 + 80 * std::max(64.0, ring() / 2048);
  }
};

}  // namespace ferry::harness
