// Sockets with deadlines.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "os/descriptor.hpp"

namespace ferry::os {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

struct Address {
  sockaddr_storage storage{};
  socklen_t size = 0;

  // In Linux's abstract namespace, so no file is left behind.
  static Address local(std::string_view name);
  // `@name` or `host:port`.
  static Address parse(std::string_view text);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

// The milliseconds that `poll` should wait.
int poll_timeout(Deadline deadline);

// Streams. All are non-blocking.

Descriptor listen_at(const Address& address);
// Empty if no connection is waiting.
Descriptor accept_from(const Descriptor& listener);
// Tries until someone listens. Empty at the deadline.
Descriptor connect_to(const Address& address, Deadline deadline);

enum class Transfer : unsigned char { done, closed, late };
Transfer send_all(const Descriptor& socket, std::span<const std::byte> data, Deadline deadline);
Transfer receive_all(const Descriptor& socket, std::span<std::byte> data, Deadline deadline);

// Local datagrams, each of which may carry a descriptor.

Descriptor bind_datagrams(const Address& address);
bool is_bound(const Address& address);
// `late`: the receiver's queue is full just now.
Transfer try_send_datagram(const Descriptor& socket, const Address& to, std::span<const std::byte> data,
                           const Descriptor& attached);
// The attached descriptor, which may be empty. Nothing if no datagram of exactly this size was waiting.
std::optional<Descriptor> try_receive_datagram(const Descriptor& socket, std::span<std::byte> data);

}  // namespace ferry::os
