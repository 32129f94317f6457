// Prints the tables of docs/scale.md.
#include <fmt/format.h>

#include "harness/scale.hpp"

int main() {
  constexpr double kMebibyte = 1 << 20;
  for (const double ranks : {16, 32, 64, 128, 256, 512, 1024, 2048}) {
    const ferry::harness::Cluster cluster{.ranks = ranks, .experts = std::max(256.0, ranks)};
    fmt::print("| {} | {:.2f} | {:.2f} | {:.0f} | {:.2f} | {:.0f} | {:.0f} | {:.0f} | {:.0f} |\n", ranks,
               cluster.copies(cluster.node_size), cluster.copies(1), cluster.row_traffic() / 1e6,
               cluster.count_traffic() / 1e6, cluster.all_traffic() / 1e6, cluster.messages() / 1e3,
               cluster.device_memory() / kMebibyte, cluster.host_memory() / kMebibyte);
  }
  fmt::print("\n");
  for (const double ranks : {16, 32, 64, 128, 256}) {
    const double bytes = ferry::harness::Cluster{.ranks = ranks, .tokens = 128}.all_traffic();
    fmt::print("| {} | {:.1f} | {:.0f} |\n", ranks, bytes / 1e6, bytes / 50e3);
  }
}
