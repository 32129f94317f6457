// What has become of each rank: /proc tells for those of this node, and heartbeats for the others.
#pragma once

#include "net/proxy.hpp"
#include "runtime/roster.hpp"

namespace ferry::runtime {

struct Condition {
  Liveness liveness;
  std::string node;    // empty if the group has only one
  std::string detail;  // of a rank on another node that is not alive
};

class Lookout {
 public:
  // Build it while all ranks are still in set-up. `proxy` is null if the group has one node.
  Lookout(const Roster& roster, i32 rank, net::Proxy* proxy) : roster_(&roster), rank_(rank), proxy_(proxy) {
    for (i32 peer = 0; peer < roster.ranks(); ++peer)
      processes_.push_back(roster_->is_remote(peer) ? os::Process()
                                                    : roster.process_of(roster[peer].process));
  }

  [[nodiscard]] i32 ranks() const { return roster_->ranks(); }

  [[nodiscard]] Condition condition(i32 rank) const {
    if (proxy_ == nullptr) return {processes_[rank].liveness(), {}, {}};
    std::string node(roster_->node_name(rank));
    if (!roster_->is_remote(rank)) return {processes_[rank].liveness(), std::move(node), {}};
    net::Health health = proxy_->vitals(rank).health();
    return {health.liveness, std::move(node), std::move(health.detail)};
  }

  // Another rank may have told of its loss before it is missed here: a process that is killed can lose its
  // connections long before it has let go of its GPU.
  void await_news_of(i32 rank, bool found_dead = false) const {
    using namespace std::chrono_literals;
    if (roster_->is_remote(rank)) proxy_->await_news_of(rank);
    const auto is_unsettled = [&] {
      const Liveness seen = condition(rank).liveness;
      return (found_dead || processes_[rank].is_exiting()) && rank != rank_ &&
             (seen == Liveness::alive || seen == Liveness::unreachable);
    };
    for (const auto end = net::Clock::now() + 3s; is_unsettled() && net::Clock::now() < end;)
      std::this_thread::sleep_for(5ms);
  }

  // The rank is another process from now on.
  void watch(i32 rank, const os::Identity& process) { processes_[rank] = roster_->process_of(process); }

 private:
  const Roster* roster_;
  i32 rank_;
  net::Proxy* proxy_;
  std::vector<os::Process> processes_;
};

}  // namespace ferry::runtime
