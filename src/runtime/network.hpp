// A rank's boxes for the ranks of other nodes, and the proxy that carries them.
#pragma once

#include "net/proxy.hpp"
#include "runtime/roster.hpp"

namespace ferry::runtime {

class Network {
 public:
  // Collective. `window` is this rank's own.
  Network(const Membership& membership, const Roster& roster, backend::Backend& backend,
          const core::WindowLayout& layout, byte* window, const GroupOptions& options);

  [[nodiscard]] core::Addresses addresses(i32 rank) const;
  [[nodiscard]] core::ParcelQueue& queue() const {
    return *reinterpret_cast<core::ParcelQueue*>(memory_->base());
  }
  [[nodiscard]] net::Proxy& proxy() { return *proxy_; }
  // Throws unless all that was posted has landed.
  void flush(std::chrono::milliseconds patience);
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] const NetworkCard& card() const { return card_; }

 private:
  // Returns the inbound half of the memory. The outbound follows it.
  std::span<byte> make_berths(const Roster& roster, backend::Backend& backend, u64 box_bytes);

  i32 rank_;
  std::shared_ptr<backend::Region> memory_;
  std::size_t bytes_ = 0;
  std::vector<net::Proxy::Remote> remotes_;
  NetworkCard card_;
  std::optional<net::Proxy> proxy_;
};

}  // namespace ferry::runtime
