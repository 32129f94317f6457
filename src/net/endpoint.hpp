// A wire over one reliable-datagram endpoint of libfabric. One thread at a time may use it.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <deque>
#include <forward_list>

#include "net/library.hpp"
#include "net/wire.hpp"
#include "os/alias.hpp"

namespace ferry::net {

class Endpoint final : public Wire {
 public:
  // One that is only polled saves two system calls a completion, and can only nap.
  enum class Waiting : bool { polls, sleeps };

  Endpoint(Card card, Waiting waiting, i32 ranks, std::size_t remotes, std::span<byte> porch,
           std::span<byte> outbound);

  // The rings lie apart from the berths, the outbound ones in the second half of `memory`. That is of `gpu`,
  // or else of the host. Throws `SystemError` if the card cannot reach it.
  void take_rings(std::span<byte> memory, std::optional<int> gpu);

  [[nodiscard]] const Address& address() const override { return address_; }
  void connect(i32 rank, const Address& address) override;
  Entrance expose(i32 rank, std::span<byte> memory) override;

  [[nodiscard]] u64 max_write_bytes() const override { return card_.info->ep_attr->max_msg_size; }
  bool write(const Write& write) override;
  bool poll(const std::function<void(u32)>& landed) override;
  void idle(int bell, std::chrono::microseconds time) override;
  [[nodiscard]] std::optional<Fault> fault(i32 rank) const override;

 private:
  struct Closer {
    void operator()(auto* object) const { fi_close(&object->fid); }
  };
  template <class Object>
  using Owned = std::unique_ptr<Object, Closer>;

  struct Peer;

  // The provider owns `scratch` until the operation completes.
  struct Context {
    fi_context2 scratch;
    Peer* peer;  // null for a receive
    bool vital;
  };

  struct Peer {
    fi_addr_t handle = FI_ADDR_UNSPEC;
    std::vector<Context> writes;
    std::vector<Context*> free_writes;
    std::optional<Clock::time_point> refused_since;
    int error = 0;
    bool broken = false;  // a vital write has failed
  };

  template <class Object, class Open>
  void open(Owned<Object>& object, std::string_view action, Open function);
  void open_queue(Waiting waiting, std::size_t operations);
  Entrance register_memory(Owned<fid_mr>& region, std::span<byte> memory, u64 access);
  [[nodiscard]] bool is_of_rings(const byte* address) const;
  ssize_t post_receives();
  void complete(Context* context, int error);

  const Library& library_ = Library::get();
  Card card_;
  std::vector<Context> receives_;  // for a provider that uses one up for each write that lands
  std::vector<Context*> free_receives_;
  // Also those that have been replaced, whose writes may complete at any time.
  std::deque<Peer> all_peers_;
  std::vector<Peer*> peers_;
  Address address_;
  std::span<byte> rings_;
  std::optional<int> gpu_;
  // For each peer, so that one that takes nothing cannot hold up the others.
  std::size_t most_in_flight_ = 0;
  u64 received_word_ = 0;
  int receive_error_ = 0;  // of the last try to post one
  int queue_descriptor_ = -1;

  // In the order in which they must outlive each other.
  std::vector<std::forward_list<os::Alias>> aliases_;  // of each berth, the latest first
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_cq> queue_;
  Owned<fid_av> addresses_;
  Owned<fid_mr> porch_;
  std::vector<Owned<fid_mr>> berths_;
  std::vector<Owned<fid_mr>> rings_of_ranks_;
  Owned<fid_mr> outbound_;
  Owned<fid_mr> outbound_rings_;
  Owned<fid_mr> received_;
  Owned<fid_ep> endpoint_;
};

}  // namespace ferry::net
