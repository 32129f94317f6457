// How a process is reached on this machine.
#pragma once

#include <fmt/format.h>

#include "core/portable.hpp"
#include "os/identity.hpp"
#include "os/socket.hpp"

namespace ferry::runtime {

// Anyone can find a socket by its name, so a message counts only if it has the owner's secret.
struct Contact {
  u64 name;
  u64 secret;

  static Contact random() { return {os::random_word(), os::random_word()}; }
  [[nodiscard]] os::Address address() const { return os::Address::local(fmt::format("ferry-{:016x}", name)); }
};

}  // namespace ferry::runtime
