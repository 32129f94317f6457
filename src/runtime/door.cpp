#include "runtime/door.hpp"

namespace ferry::runtime {

Door::Door(i32 rank, const os::Descriptor& window)
    : rank_(rank),
      window_(window),
      socket_(os::bind_datagrams(contact_.address())),
      ticker_(std::chrono::milliseconds(20), [this] { serve(); }) {}

void Door::knock(i32 rank, Contact door) {
  const std::lock_guard lock(mutex_);
  // A door that has knocked here is newer than the store's word.
  outbox_.try_emplace(rank, Outgoing{door, true});
}

bool Door::has_knocked(i32 rank) const {
  const std::lock_guard lock(mutex_);
  const auto arrival = arrivals_.find(rank);
  return arrival != arrivals_.end() && arrival->second.knocked &&
         os::is_bound(arrival->second.door.address());
}

std::optional<Door::Arrival> Door::take(i32 rank) {
  const std::lock_guard lock(mutex_);
  auto node = arrivals_.extract(rank);
  if (!node || !os::is_bound(node.mapped().door.address())) return std::nullopt;
  return std::move(node.mapped());
}

void Door::serve() {
  const std::lock_guard lock(mutex_);
  Greeting greeting{};
  while (auto window = os::try_receive_datagram(socket_, std::as_writable_bytes(std::span(&greeting, 1)))) {
    if (greeting.secret != contact_.secret || !*window) continue;
    arrivals_[greeting.from] = {greeting.process, greeting.door, std::move(*window), greeting.knocks != 0};
    if (greeting.knocks != 0) outbox_[greeting.from] = {greeting.door, false};
  }
  // A rank that is stopped has a full socket, and gets its greeting later.
  std::erase_if(outbox_, [&](const auto& entry) {
    const Outgoing& to = entry.second;
    const Greeting mine{to.door.secret, rank_, to.knocks ? 1 : 0, contact_, process_};
    return os::try_send_datagram(socket_, to.door.address(), std::as_bytes(std::span(&mine, 1)), window_) !=
           os::Transfer::late;
  });
}

}  // namespace ferry::runtime
