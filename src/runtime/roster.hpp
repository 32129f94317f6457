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
    backend::Hardware hardware;
    Device device;
    bool force_host_windows;
    bool allow_slower_link;
    bool masks;
    i32 lanes;
    u64 staging_bytes;
    u64 pool_bytes;
    u64 nonce;  // rank 0's names the group
  };

  // Checks this rank's options, and that they agree with the others'.
  static Card card_of(const GroupOptions& options, const backend::Backend& backend);
  static void check_replacement(i32 rank, const Card& card, const Card& lost);
  Roster(i32 rank, std::vector<Card> cards);

  [[nodiscard]] const Card& operator[](i32 rank) const { return cards_[rank]; }
  [[nodiscard]] bool in_this_process(i32 rank) const { return cards_[rank].process == cards_[rank_].process; }
  // The ranks on this rank's device, itself included.
  [[nodiscard]] i32 sharing() const;
  // The other devices that ranks of this process use.
  [[nodiscard]] std::vector<i32> sibling_devices() const;
  [[nodiscard]] os::Process process_of(const os::Identity& identity) const;
  // Every rank's. Call it while all are still in set-up.
  [[nodiscard]] std::vector<os::Process> processes() const;
  // The links to try, in order.
  [[nodiscard]] std::vector<Link> links(const backend::Backend& backend) const;

 private:
  i32 rank_;
  std::vector<Card> cards_;
};

void check_timeout(std::chrono::milliseconds timeout);
// Throws unless each option lies in its range.
void check_options(const GroupOptions& options);

}  // namespace ferry::runtime
