// Names for this machine and this process.
#pragma once

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <fstream>
#include <random>

namespace ferry::os {

struct Identity {
  std::array<char, 36> boot{};  // the running kernel's
  std::uint64_t pid_namespace = 0;
  std::int64_t pid = 0;

  static Identity mine() {
    Identity identity;
    std::ifstream("/proc/sys/kernel/random/boot_id").read(identity.boot.data(), identity.boot.size());
    struct stat status{};
    if (::stat("/proc/self/ns/pid", &status) == 0) identity.pid_namespace = status.st_ino;
    identity.pid = ::getpid();
    return identity;
  }

  bool operator==(const Identity&) const = default;
};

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
