// Names for this machine and this process.
#pragma once

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <fstream>
#include <random>
#include <string>

namespace ferry::os {

struct Identity {
  std::array<char, 36> boot{};  // the running kernel's
  std::uint64_t pid_namespace = 0;
  std::uint64_t network_namespace = 0;
  std::int64_t pid = 0;

  static Identity mine() {
    Identity identity;
    std::ifstream("/proc/sys/kernel/random/boot_id").read(identity.boot.data(), identity.boot.size());
    struct stat status{};
    if (::stat("/proc/self/ns/pid", &status) == 0) identity.pid_namespace = status.st_ino;
    if (::stat("/proc/thread-self/ns/net", &status) == 0) identity.network_namespace = status.st_ino;
    identity.pid = ::getpid();
    return identity;
  }

  // So that each can reach the other's local sockets.
  [[nodiscard]] bool is_beside(const Identity& other) const {
    return boot == other.boot && network_namespace == other.network_namespace;
  }
  bool operator==(const Identity&) const = default;
};

inline std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

inline std::uint64_t random_word() {
  std::random_device device;
  return std::uint64_t{device()} << 32U | device();
}

// The cores that this process may run on.
inline int usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace ferry::os
