// A rank's boxes for the ranks of other nodes, and the proxy that carries them.
#pragma once

#include "net/endpoint.hpp"
#include "net/proxy.hpp"
#include "runtime/roster.hpp"

namespace ferry::runtime {

class Network {
 public:
  struct Introduction {
    net::Address address;
    Text<32> provider;
  };

  // `window` is this rank's own.
  Network(i32 rank, const Roster& roster, backend::Backend& backend, const core::WindowLayout& layout,
          byte* window, const GroupOptions& options);

  [[nodiscard]] const Introduction& introduction() const { return introduction_; }
  // Throws unless this rank's provider is that of all `peers`.
  void check_providers(std::span<const Introduction> peers) const;
  // Starts to greet every rank of another node.
  void start(std::span<const Introduction> peers);
  // Throws unless all of them answer.
  void await_contact(std::chrono::milliseconds patience);

  [[nodiscard]] core::Addresses addresses(i32 rank) const;
  [[nodiscard]] core::ParcelQueue& queue() const {
    return *reinterpret_cast<core::ParcelQueue*>(memory_->base());
  }
  [[nodiscard]] net::Proxy& proxy() { return *proxy_; }
  [[nodiscard]] const net::Proxy& proxy() const { return *proxy_; }
  // Throws unless all that was posted has landed.
  void flush(std::chrono::milliseconds patience);
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] i64 ring_shift() const { return remotes_.front().berth.ring_shift; }
  [[nodiscard]] const NetworkCard& card() const { return card_; }

 private:
  void make_berths(u64 box_bytes);
  [[nodiscard]] std::unique_ptr<net::Endpoint> open(const net::Card& card, const GroupOptions& options) const;
  // Null, once it has logged why, if the card cannot reach the GPU's memory after all.
  [[nodiscard]] std::unique_ptr<net::Endpoint> open_with_gpu_direct(net::Card card,
                                                                    const GroupOptions& options);
  [[nodiscard]] std::span<net::Greeting> porch() const;

  i32 rank_;
  const Roster& roster_;
  backend::Backend& backend_;
  Introduction introduction_;
  std::shared_ptr<backend::Region> memory_;
  std::span<byte> berths_;       // the inbound half, and then the outbound
  std::shared_ptr<byte> rings_;  // laid out as the berths are, if the card reaches the GPU's memory
  std::size_t bytes_ = 0;
  std::vector<net::Proxy::Remote> remotes_;
  NetworkCard card_;
  std::optional<net::Proxy> proxy_;
};

}  // namespace ferry::runtime
