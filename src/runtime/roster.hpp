// What the ranks tell each other about themselves, and what follows from it.
#pragma once

#include "backend/backend.hpp"
#include "os/identity.hpp"
#include "os/process.hpp"
#include "runtime/collective.hpp"

namespace ferry::runtime {

class Roster {
 public:
  struct Card {
    os::Identity process;
    Text<72> host;  // the name of its node, or else of its machine
    u64 node;       // a hash of that first name, or 0
    backend::Hardware hardware;
    Device device;
    bool force_host_windows;
    bool allow_slower_link;
    bool masks;
    bool once_a_node;
    i32 lanes;
    u64 staging_bytes;
    u64 pool_bytes;
    u64 nonce;  // rank 0's names the group
  };

  static Card card_of(const GroupOptions& options, const backend::Backend& backend);
  static void check_replacement(i32 rank, const Card& card, const Card& lost);
  // Throws unless the cards agree. A replacement takes the group's `nodes`, wherever the ranks that it knows
  // of were.
  Roster(i32 rank, std::vector<Card> cards, std::vector<int> nodes = {});

  [[nodiscard]] const Card& operator[](i32 rank) const { return cards_[rank]; }
  [[nodiscard]] i32 ranks() const { return static_cast<i32>(cards_.size()); }
  [[nodiscard]] bool in_this_process(i32 rank) const {
    return !is_remote(rank) && cards_[rank].process == cards_[rank_].process;
  }

  [[nodiscard]] const std::vector<int>& nodes() const { return nodes_; }
  [[nodiscard]] bool is_remote(i32 rank) const { return nodes_[rank] != nodes_[rank_]; }
  [[nodiscard]] std::string_view node_name(i32 rank) const { return cards_[rank].host.view(); }
  // The ranks below `end` on the node of `rank`.
  [[nodiscard]] i32 neighbors(i32 rank, i32 end = core::kMaxRanks) const;
  [[nodiscard]] i32 place_of(i32 rank) const { return neighbors(rank, rank); }
  [[nodiscard]] bool spans_nodes() const { return neighbors(rank_) < ranks(); }
  // For `core::Map`, which says when they are empty and 0.
  [[nodiscard]] std::vector<core::Whereabouts> whereabouts() const;
  [[nodiscard]] i32 map_name() const;
  // Even if it plays several nodes.
  [[nodiscard]] bool on_one_machine() const;

  // The ranks on this rank's device, itself included.
  [[nodiscard]] i32 sharing() const;
  // The other devices that ranks of this process use.
  [[nodiscard]] std::vector<i32> sibling_devices() const;
  [[nodiscard]] os::Process process_of(const os::Identity& identity) const;
  // The links to try, in order.
  [[nodiscard]] std::vector<Link> links(const backend::Backend& backend) const;

 private:
  void find_nodes();
  [[nodiscard]] bool sums_by_node() const;

  i32 rank_;
  std::vector<Card> cards_;
  std::vector<int> nodes_;
};

void check_timeout(std::chrono::milliseconds timeout);
// Throws unless each option lies in its range.
void check_options(const GroupOptions& options);

}  // namespace ferry::runtime
