#include "runtime/courier.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

namespace ferry::runtime {

Courier::Courier(i32 rank)
    : rank_(rank),
      contact_(Contact::random()),
      socket_(os::bind_datagrams(contact_.address())),
      bell_(::eventfd(0, EFD_CLOEXEC), "create an event") {}

Courier::~Courier() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  ::eventfd_write(bell_.get(), 1);
  thread_.join();
}

void Courier::start(const std::vector<Neighbor>& neighbors, Adopt adopt) {
  for (const Neighbor& neighbor : neighbors) peers_.push_back({neighbor});
  adopt_ = std::move(adopt);
  if (!peers_.empty()) thread_ = std::thread(&Courier::serve, this);
}

std::optional<std::string> Courier::share(Extent extent, const os::Descriptor& memory,
                                          os::Deadline deadline) {
  if (peers_.empty()) return std::nullopt;
  const auto kept =
      std::make_shared<os::Descriptor>(::fcntl(memory.get(), F_DUPFD_CLOEXEC, 0), "share memory");
  std::unique_lock lock(mutex_);
  for (Peer& peer : peers_) peer.outbox.push_back({{peer.contact.secret, rank_, false, extent, {}}, kept});
  ::eventfd_write(bell_.get(), 1);

  std::optional<std::string> obstacle;
  for (const Peer& peer : peers_) {
    const u64& reach = peer.reach.at(static_cast<int>(extent.area));
    // A neighbor that has yet to map an earlier extent has been waited for once already.
    replied_.wait_until(lock, deadline, [&] { return reach != extent.offset || !peer.error.empty(); });
    if (reach > extent.offset || obstacle) continue;
    obstacle = fmt::format("rank {} has not mapped it: {}", peer.rank,
                           peer.error.empty() ? "no answer in time" : peer.error);
  }
  return obstacle;
}

u64 Courier::reach(Area area) const {
  const std::lock_guard lock(mutex_);
  u64 least = UINT64_MAX;
  for (const Peer& peer : peers_) least = std::min(least, peer.reach.at(static_cast<int>(area)));
  return least;
}

// This thread never blocks on a send: two couriers with full queues would wait for each other.
void Courier::serve() {
  while (!stopping_) {
    std::array<pollfd, 2> entries{{{socket_.get(), POLLIN, 0}, {bell_.get(), POLLIN, 0}}};
    ::poll(entries.data(), entries.size(), send_outboxes() ? -1 : 1);
    if (eventfd_t rings = 0; entries[1].revents != 0) ::eventfd_read(bell_.get(), &rings);
    Message message{};
    if (const auto memory =
            os::try_receive_datagram(socket_, std::as_writable_bytes(std::span(&message, 1)))) {
      if (message.secret == contact_.secret) take(message, *memory);
    }
  }
}

void Courier::take(const Message& message, const os::Descriptor& memory) {
  const auto peer = std::find_if(peers_.begin(), peers_.end(),
                                 [&](const Peer& other) { return other.rank == message.from; });
  if (peer == peers_.end()) return;
  if (message.reply) {
    const std::lock_guard lock(mutex_);
    u64& reach = peer->reach.at(static_cast<int>(message.extent.area));
    if (!message.error.view().empty()) {
      peer->error = message.error.view();
    } else if (reach == message.extent.offset) {
      reach += message.extent.bytes;
    }
    replied_.notify_all();
    return;
  }
  Message reply{peer->contact.secret, rank_, true, message.extent, {}};
  try {
    adopt_(message.from, message.extent, memory);
  } catch (const std::exception& error) {
    reply.error = Text<160>(error.what());
  }
  const std::lock_guard lock(mutex_);
  peer->outbox.push_back({reply, std::make_shared<os::Descriptor>()});
}

bool Courier::send_outboxes() {
  const std::lock_guard lock(mutex_);
  bool all_sent = true;
  for (Peer& peer : peers_) {
    for (; !peer.outbox.empty(); peer.outbox.pop_front()) {
      const Outgoing& next = peer.outbox.front();
      const os::Transfer transfer = os::try_send_datagram(
          socket_, peer.contact.address(), std::as_bytes(std::span(&next.message, 1)), *next.memory);
      if (transfer == os::Transfer::late) break;
      if (transfer == os::Transfer::done) continue;
      peer.error = "it has left, or is in another network namespace";
      replied_.notify_all();
    }
    all_sent &= peer.outbox.empty();
  }
  return all_sent;
}

}  // namespace ferry::runtime
