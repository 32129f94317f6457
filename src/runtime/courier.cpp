#include "runtime/courier.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "os/identity.hpp"

namespace ferry::runtime {
namespace {

os::Address address_of(Courier::Contact contact) {
  return os::Address::local(fmt::format("ferry-{:016x}", contact.name));
}

}  // namespace

Courier::Courier(i32 rank)
    : rank_(rank),
      contact_{os::random_word(), os::random_word()},
      socket_(os::bind_datagrams(address_of(contact_))),
      stop_(::eventfd(0, EFD_CLOEXEC), "create an event") {}

Courier::~Courier() {
  if (!thread_.joinable()) return;
  ::eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Courier::start(std::vector<Neighbor> neighbors, Adopt adopt) {
  neighbors_ = std::move(neighbors);
  adopt_ = std::move(adopt);
  progress_.resize(neighbors_.size());
  if (!neighbors_.empty()) thread_ = std::thread(&Courier::serve, this);
}

std::optional<std::string> Courier::share(Extent extent, const os::Descriptor& memory,
                                          os::Deadline deadline) {
  for (const Neighbor& neighbor : neighbors_) {
    const Outgoing outgoing{neighbor.contact, {neighbor.contact.secret, rank_, false, extent, {}}};
    os::Transfer transfer = try_send(outgoing, memory);
    while (transfer == os::Transfer::late && os::Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      transfer = try_send(outgoing, memory);
    }
    if (transfer != os::Transfer::done) {
      return fmt::format(
          "rank {} cannot be reached: it has left, is stopped, or is in another network namespace",
          neighbor.rank);
    }
  }

  std::unique_lock lock(mutex_);
  for (std::size_t i = 0; i < neighbors_.size(); ++i) {
    const Progress& progress = progress_[i];
    const auto mapped = [&] {
      return progress.reach.at(static_cast<int>(extent.area)) >= extent.offset + extent.bytes;
    };
    replied_.wait_until(lock, deadline, [&] { return mapped() || !progress.error.empty(); });
    if (mapped()) continue;
    return fmt::format("rank {} has not mapped it: {}", neighbors_[i].rank,
                       progress.error.empty() ? "no answer in time" : progress.error);
  }
  return std::nullopt;
}

u64 Courier::reach(Area area) const {
  const std::lock_guard lock(mutex_);
  u64 least = UINT64_MAX;
  for (const Progress& progress : progress_)
    least = std::min(least, progress.reach.at(static_cast<int>(area)));
  return least;
}

// This thread never blocks on a send: two couriers with full queues would wait for each other.
void Courier::serve() {
  std::vector<Outgoing> replies;
  for (;;) {
    std::array<pollfd, 2> entries{{{socket_.get(), POLLIN, 0}, {stop_.get(), POLLIN, 0}}};
    ::poll(entries.data(), entries.size(), replies.empty() ? -1 : 1);
    if (entries[1].revents != 0) return;
    Message message{};
    if (const auto memory =
            os::try_receive_datagram(socket_, std::as_writable_bytes(std::span(&message, 1)))) {
      if (message.secret == contact_.secret) take(message, *memory, replies);
    }
    // Replies keep their order, since an area's reach grows only from its end.
    while (!replies.empty() && try_send(replies.front(), {}) != os::Transfer::late)
      replies.erase(replies.begin());
  }
}

void Courier::take(const Message& message, const os::Descriptor& memory, std::vector<Outgoing>& replies) {
  const auto neighbor = std::find_if(neighbors_.begin(), neighbors_.end(),
                                     [&](const Neighbor& other) { return other.rank == message.from; });
  if (neighbor == neighbors_.end()) return;
  if (message.reply) {
    const std::lock_guard lock(mutex_);
    Progress& progress = progress_[neighbor - neighbors_.begin()];
    u64& reach = progress.reach.at(static_cast<int>(message.extent.area));
    if (!message.error.view().empty()) {
      progress.error = message.error.view();
    } else if (reach == message.extent.offset) {
      reach += message.extent.bytes;
    }
    replied_.notify_all();
    return;
  }
  Message reply{neighbor->contact.secret, rank_, true, message.extent, {}};
  try {
    adopt_(message.from, message.extent, memory);
  } catch (const std::exception& error) {
    reply.error = Text<160>(error.what());
  }
  replies.push_back({neighbor->contact, reply});
}

os::Transfer Courier::try_send(const Outgoing& outgoing, const os::Descriptor& memory) const {
  return os::try_send_datagram(socket_, address_of(outgoing.to),
                               std::as_bytes(std::span(&outgoing.message, 1)), memory);
}

}  // namespace ferry::runtime
