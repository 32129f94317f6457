#include "net/endpoint.hpp"

#include <poll.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <algorithm>

#include "ferry/error.hpp"
#include "os/identity.hpp"

namespace ferry::net {
namespace {

constexpr std::size_t kMostInFlight = 1024;

}  // namespace

template <class Object, class Open>
void Endpoint::open(Owned<Object>& object, std::string_view action, Open function) {
  Object* opened = nullptr;
  library_.check(function(&opened), std::string(action) + " on " + card_.interface);
  object.reset(opened);
}

Endpoint::Endpoint(Card card, Waiting waiting, i32 ranks, std::size_t remotes, std::span<byte> porch,
                   std::span<byte> outbound)
    : card_(std::move(card)), peers_(ranks), aliases_(ranks), berths_(ranks) {
  fi_info& info = *card_.info;
  most_in_flight_ = std::clamp<std::size_t>(info.tx_attr->size / remotes, 2, 64);
  if (((info.mode | info.rx_attr->mode) & FI_RX_CQ_DATA) != 0)
    receives_.resize(std::min(kMostInFlight, info.rx_attr->size));
  for (Context& context : receives_) free_receives_.push_back(&context);

  open(fabric_, "open the network",
       [&](auto** out) { return library_.fabric(info.fabric_attr, out, nullptr); });
  open(domain_, "open the card", [&](auto** out) { return fi_domain(fabric_.get(), &info, out, nullptr); });
  open_queue(waiting, most_in_flight_ * remotes + receives_.size());
  fi_av_attr table{};
  table.count = ranks;
  open(addresses_, "make an address table",
       [&](auto** out) { return fi_av_open(domain_.get(), &table, out, nullptr); });
  open(endpoint_, "make an endpoint",
       [&](auto** out) { return fi_endpoint(domain_.get(), &info, out, nullptr); });
  library_.check(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "bind an address table");
  library_.check(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "bind a completion queue");
  library_.check(fi_enable(endpoint_.get()), "listen on " + card_.interface);
  address_.porch = register_memory(porch_, porch, FI_REMOTE_WRITE);
  register_memory(outbound_, outbound, FI_WRITE);
  if (!receives_.empty())
    register_memory(received_, std::as_writable_bytes(std::span(&received_word_, 1)), FI_RECV);
  library_.check(post_receives(), "post receives");

  std::size_t size = address_.name.size();
  library_.check(fi_getname(&endpoint_->fid, address_.name.data(), &size), "learn the endpoint's address");
  address_.life = os::random_word() | 1U;
}

// Not every provider has a descriptor to sleep on.
void Endpoint::open_queue(Waiting waiting, std::size_t operations) {
  fi_cq_attr attributes{};
  attributes.size = 2 * operations + 4 * kMostInFlight;
  attributes.format = FI_CQ_FORMAT_DATA;
  open(queue_, "make a completion queue", [&](auto** out) {
    attributes.wait_obj = FI_WAIT_FD;
    if (waiting == Waiting::sleeps && fi_cq_open(domain_.get(), &attributes, out, nullptr) == 0) return 0;
    attributes.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(domain_.get(), &attributes, out, nullptr);
  });
  if (attributes.wait_obj != FI_WAIT_FD || fi_control(&queue_->fid, FI_GETWAIT, &queue_descriptor_) != 0)
    queue_descriptor_ = -1;
}

// Where the key is ours to choose it is random, so that only the job can write.
Entrance Endpoint::register_memory(Owned<fid_mr>& region, std::span<byte> memory, u64 access) {
  const fi_domain_attr& domain = *card_.info->domain_attr;
  const u64 key = os::random_word() >> (64 - 8 * std::clamp<std::size_t>(domain.mr_key_size, 1, 8));
  const bool on_gpu = gpu_ && is_of_rings(memory.data());
  const iovec run{memory.data(), memory.size()};
  fi_mr_attr attributes{};
  attributes.mr_iov = &run;
  attributes.iov_count = 1;
  attributes.access = access;
  attributes.requested_key = key;
  attributes.iface = on_gpu ? FI_HMEM_CUDA : FI_HMEM_SYSTEM;
  attributes.device.cuda = on_gpu ? *gpu_ : 0;
  open(region, on_gpu ? "register the GPU's memory" : "register memory (see `ulimit -l`)",
       [&](auto** out) { return fi_mr_regattr(domain_.get(), &attributes, 0, out); });
  if ((domain.mr_mode & FI_MR_ENDPOINT) != 0) {
    library_.check(fi_mr_bind(region.get(), &endpoint_->fid, 0), "bind registered memory");
    library_.check(fi_mr_enable(region.get()), "enable registered memory");
  }
  const bool by_address = (domain.mr_mode & FI_MR_VIRT_ADDR) != 0;
  return {by_address ? reinterpret_cast<std::uintptr_t>(memory.data()) : 0, fi_mr_key(region.get())};
}

void Endpoint::take_rings(std::span<byte> memory, std::optional<int> gpu) {
  rings_ = memory;
  gpu_ = gpu;
  rings_of_ranks_.resize(peers_.size());
  register_memory(outbound_rings_, memory.subspan(memory.size() / 2), FI_WRITE);
}

bool Endpoint::is_of_rings(const byte* address) const {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(rings_.data()) <
         rings_.size();
}

// A new key stops the old holder's next write, but tcp would finish one that it has begun.
// The old registration is closed after the new one is made, so that a card cannot give it the same key.
Entrance Endpoint::expose(i32 rank, std::span<byte> memory) {
  if (is_of_rings(memory.data())) return register_memory(rings_of_ranks_[rank], memory, FI_REMOTE_WRITE);
  std::forward_list<os::Alias>& aliases = aliases_[rank];
  if (!aliases.empty()) aliases.front().cut_off();
  return register_memory(berths_[rank], aliases.emplace_front(memory).memory(), FI_REMOTE_WRITE);
}

ssize_t Endpoint::post_receives() {
  for (; !free_receives_.empty(); free_receives_.pop_back()) {
    const ssize_t result = fi_recv(endpoint_.get(), &received_word_, sizeof received_word_,
                                   fi_mr_desc(received_.get()), FI_ADDR_UNSPEC, free_receives_.back());
    if (result != 0) return result == -FI_EAGAIN ? 0 : result;
  }
  return 0;
}

void Endpoint::connect(i32 rank, const Address& address) {
  fi_addr_t handle = FI_ADDR_UNSPEC;
  if (fi_av_insert(addresses_.get(), address.name.data(), 1, &handle, 0, nullptr) != 1)
    throw SystemError("cannot use the network address of rank " + std::to_string(rank), rank);
  Peer& peer = all_peers_.emplace_back();
  peer.handle = handle;
  peer.writes.resize(most_in_flight_, {{}, &peer, false});
  for (Context& context : peer.writes) peer.free_writes.push_back(&context);
  peers_[rank] = &peer;
}

bool Endpoint::write(const Write& write) {
  Peer& peer = *peers_[write.rank];
  if (peer.free_writes.empty()) return false;
  Context* const context = peer.free_writes.back();
  context->vital = write.vital;
  const Owned<fid_mr>& source = is_of_rings(write.from) ? outbound_rings_ : outbound_;
  const ssize_t result =
      fi_writedata(endpoint_.get(), write.from, write.bytes, fi_mr_desc(source.get()), write.immediate,
                   peer.handle, write.to.base + write.offset, write.to.key, context);
  if (result == 0) {
    peer.free_writes.pop_back();
    peer.refused_since.reset();
  } else if (result != -FI_EAGAIN) {
    peer.error = static_cast<int>(-result);
  } else if (peer.free_writes.size() == most_in_flight_ && !peer.refused_since) {
    peer.refused_since = Clock::now();
  }
  return result == 0;
}

void Endpoint::complete(Context* context, int error) {
  if (context == nullptr) return;
  if (context->peer == nullptr) return free_receives_.push_back(context);
  Peer& peer = *context->peer;
  if (!peer.broken) peer.error = error;
  peer.broken |= error != 0 && context->vital;
  peer.free_writes.push_back(context);
}

bool Endpoint::poll(const std::function<void(u32)>& landed) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): it is on every poll
  std::array<fi_cq_data_entry, 64> entries;
  const ssize_t count = fi_cq_read(queue_.get(), entries.data(), entries.size());
  if (fi_cq_err_entry failure{}; count == -FI_EAVAIL && fi_cq_readerr(queue_.get(), &failure, 0) == 1)
    complete(static_cast<Context*>(failure.op_context), failure.err);
  for (const fi_cq_data_entry& entry : std::span(entries.data(), std::max<ssize_t>(count, 0))) {
    const bool remote = (entry.flags & FI_REMOTE_WRITE) != 0;
    if (remote && (entry.flags & FI_REMOTE_CQ_DATA) != 0) landed(static_cast<u32>(entry.data));
    // The context of a write that has landed means nothing unless it has used up a receive.
    if (!remote || !receives_.empty()) complete(static_cast<Context*>(entry.op_context), 0);
  }
  receive_error_ = static_cast<int>(-post_receives());
  return count > 0 || count == -FI_EAVAIL;
}

void Endpoint::idle(int bell, std::chrono::microseconds time) {
  constexpr std::chrono::microseconds kNap(50);
  fid* queue = &queue_->fid;
  if (queue_descriptor_ < 0) {
    time = std::min(time, kNap);
  } else if (fi_trywait(fabric_.get(), &queue, 1) != FI_SUCCESS) {
    return;
  }
  std::array<pollfd, 2> entries{{{bell, POLLIN, 0}, {queue_descriptor_, POLLIN, 0}}};
  const timespec limit{0, std::chrono::nanoseconds(time).count()};
  ::ppoll(entries.data(), entries.size(), &limit, nullptr);
}

// A tcp provider that cannot connect again says only "not now". With nothing in flight, that is no backlog.
// With verbs it may be: a stopped peer gives no credits.
std::optional<Fault> Endpoint::fault(i32 rank) const {
  const Peer& peer = *peers_[rank];
  if (peer.error != 0) return Fault{library_.strerror(peer.error), peer.broken};
  if (receive_error_ != 0)
    return Fault{std::string("this rank cannot receive: ") + library_.strerror(receive_error_), false};
  if (card_.provider == "tcp" && peer.refused_since &&
      Clock::now() - *peer.refused_since > std::chrono::milliseconds(300))
    return Fault{"no connection", false};
  return std::nullopt;
}

}  // namespace ferry::net
