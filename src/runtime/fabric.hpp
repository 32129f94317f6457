// The window and pool of every rank of a node, mapped into this one.
#pragma once

#include "runtime/courier.hpp"
#include "runtime/roster.hpp"

namespace ferry::runtime {

class Fabric {
 public:
  // Collective. Throws `SystemError` on every rank if some rank cannot reach another through `link`.
  Fabric(const Membership& membership, const Roster& roster, backend::Backend& backend, Link link,
         std::chrono::milliseconds timeout);
  // For a replacement. Every peer's window is a stand-in that no one reads, until `replace_window`.
  Fabric(const Membership& membership, const Roster& roster, backend::Backend& backend, Link link,
         i64 streaming_bytes);

  [[nodiscard]] bool reaches(i32 rank) const { return !areas_[rank].stand_in; }
  // With the device idle.
  void replace_window(i32 rank, const os::Descriptor& memory);
  [[nodiscard]] const os::Descriptor& window_memory() const { return window_memory_; }

  [[nodiscard]] Link link() const { return link_; }
  [[nodiscard]] const core::WindowLayout& layout() const { return layout_; }
  [[nodiscard]] std::size_t window_bytes() const { return window_bytes_; }
  [[nodiscard]] byte* window() const { return areas_[rank_].window->base(); }
  // Of a rank of this node.
  [[nodiscard]] core::Addresses addresses(i32 rank) const;

  // This rank's pool, with no memory behind it yet. Null if there is none.
  [[nodiscard]] const std::shared_ptr<backend::Region>& pool() const { return areas_[rank_].pool; }
  [[nodiscard]] Courier& courier() { return *courier_; }

 private:
  struct Areas {
    std::shared_ptr<backend::Region> window;
    std::shared_ptr<backend::Region> pool;
    bool stand_in = false;
  };

  // Makes this rank's window, with its flags at zero.
  void make_window();
  void lay_out(i64 streaming_bytes);
  [[nodiscard]] Areas reserve(u64 pool_bytes, std::span<const i32> devices) const;

  const Roster& roster_;
  backend::Backend& backend_;
  i32 rank_;
  Link link_;
  core::WindowLayout layout_;
  std::size_t window_bytes_ = 0;
  os::Descriptor window_memory_;
  std::vector<Areas> areas_;
  std::optional<Courier> courier_;  // last: its thread maps into `areas_`
};

}  // namespace ferry::runtime
