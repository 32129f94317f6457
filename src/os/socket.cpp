#include "os/socket.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <thread>

namespace ferry::os {
namespace {

Descriptor open_socket(const Address& address, int kind) {
  Descriptor socket(::socket(address.storage.ss_family, kind | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                    "open a socket");
  if (address.storage.ss_family != AF_UNIX) {
    const int on = 1;
    ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
  return socket;
}

bool ready(const Descriptor& socket, short events, Deadline deadline) {
  for (;;) {
    pollfd entry{socket.get(), events, 0};
    if (::poll(&entry, 1, poll_timeout(deadline)) > 0) return true;
    if (Clock::now() >= deadline) return false;
  }
}

template <class Byte, class Move>
Transfer move_all(const Descriptor& socket, std::span<Byte> data, short events, Deadline deadline,
                  Move move) {
  while (!data.empty()) {
    const ssize_t moved = move(data);
    if (moved > 0) {
      data = data.subspan(moved);
    } else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) {
      return Transfer::closed;
    } else if (!ready(socket, events, deadline)) {
      return Transfer::late;
    }
  }
  return Transfer::done;
}

// A message of one buffer, with room for one descriptor.
struct Envelope {
  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};

  msghdr message() {
    msghdr header{};
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
    return header;
  }
};

}  // namespace

Address Address::local(std::string_view name) {
  Address address;
  auto& local = reinterpret_cast<sockaddr_un&>(address.storage);
  if (name.empty() || name.size() >= sizeof local.sun_path) {
    throw InvalidArgument("a local address needs 1 to 107 characters after the @");
  }
  local.sun_family = AF_UNIX;
  name.copy(&local.sun_path[1], name.size());
  address.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  return address;
}

Address Address::parse(std::string_view text) {
  if (text.starts_with('@')) return local(text.substr(1));
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || colon == 0 || colon + 1 == text.size()) {
    throw InvalidArgument("the address '" + std::string(text) + "' is neither host:port nor @name");
  }
  std::string host(text.substr(0, colon));
  if (host.front() == '[' && host.back() == ']') host = host.substr(1, host.size() - 2);
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* found = nullptr;
  if (const int error =
          ::getaddrinfo(host.c_str(), std::string(text.substr(colon + 1)).c_str(), &hints, &found)) {
    throw InvalidArgument("cannot resolve '" + std::string(text) + "': " + ::gai_strerror(error));
  }
  Address address;
  std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
  address.size = found->ai_addrlen;
  ::freeaddrinfo(found);
  return address;
}

int poll_timeout(Deadline deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  return static_cast<int>(std::clamp<decltype(+left)>(left, 0, 60'000));
}

Descriptor listen_at(const Address& address) {
  Descriptor socket = open_socket(address, SOCK_STREAM);
  if (::bind(socket.get(), address.get(), address.size) != 0 || ::listen(socket.get(), SOMAXCONN) != 0) {
    throw_errno("listen");
  }
  return socket;
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) throw_errno("accept a rank");
  return socket;
}

Descriptor connect_to(const Address& address, Deadline deadline) {
  while (Clock::now() < deadline) {
    Descriptor socket = open_socket(address, SOCK_STREAM);
    int error = ::connect(socket.get(), address.get(), address.size) == 0 ? 0 : errno;
    if (error == EINPROGRESS && ready(socket, POLLOUT, deadline)) {
      socklen_t size = sizeof error;
      ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    if (error == 0) return socket;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return {};
}

Transfer send_all(const Descriptor& socket, std::span<const std::byte> data, Deadline deadline) {
  return move_all(socket, data, POLLOUT, deadline,
                  [&](auto rest) { return ::send(socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL); });
}

Transfer receive_all(const Descriptor& socket, std::span<std::byte> data, Deadline deadline) {
  return move_all(socket, data, POLLIN, deadline,
                  [&](auto rest) { return ::recv(socket.get(), rest.data(), rest.size(), 0); });
}

Descriptor bind_datagrams(const Address& address) {
  Descriptor socket = open_socket(address, SOCK_DGRAM);
  if (::bind(socket.get(), address.get(), address.size) != 0) throw_errno("bind a local socket");
  return socket;
}

bool is_bound(const Address& address) {
  return ::connect(open_socket(address, SOCK_DGRAM).get(), address.get(), address.size) == 0;
}

Transfer try_send_datagram(const Descriptor& socket, const Address& to, std::span<const std::byte> data,
                           const Descriptor& attached) {
  Envelope envelope{{const_cast<std::byte*>(data.data()), data.size()}};
  msghdr message = envelope.message();
  message.msg_name = const_cast<sockaddr*>(to.get());
  message.msg_namelen = to.size;
  if (attached) {
    cmsghdr* const rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    const int number = attached.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  } else {
    message.msg_controllen = 0;
  }
  if (::sendmsg(socket.get(), &message, MSG_NOSIGNAL) >= 0) return Transfer::done;
  // ETOOMANYREFS: this user has as many descriptors in flight as it may have open.
  return errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS ? Transfer::late : Transfer::closed;
}

std::optional<Descriptor> try_receive_datagram(const Descriptor& socket, std::span<std::byte> data) {
  Envelope envelope{{data.data(), data.size()}};
  msghdr message = envelope.message();
  const ssize_t size = ::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC | MSG_TRUNC);
  if (size < 0) return std::nullopt;
  Descriptor attached;
  const cmsghdr* const rights = CMSG_FIRSTHDR(&message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    // Alignment leaves room for a second descriptor, which must not stay open.
    for (std::size_t offset = 0; CMSG_LEN(offset) < rights->cmsg_len; offset += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + offset, sizeof number);
      attached = Descriptor(number);
    }
  }
  if (static_cast<std::size_t>(size) != data.size()) return std::nullopt;
  return attached;
}

}  // namespace ferry::os
