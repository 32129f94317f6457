// All that the proxy asks of a network: writes that carry a word, and arrive in any order.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "net/address.hpp"

namespace ferry::net {

using Clock = std::chrono::steady_clock;

struct Write {
  i32 rank;
  const byte* from;  // in the outbound memory, and unchanged until the receiver has acted on it
  Entrance to;
  u64 offset;
  u32 bytes;
  u32 immediate;
  bool vital = false;  // Nothing makes up for its loss.
};

struct Fault {
  std::string reason;
  bool final;  // False: it means nothing while the rank has a heartbeat.
};

class Wire {
 public:
  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  [[nodiscard]] virtual const Address& address() const = 0;
  // Writes to `rank` go there from now on, and the fate of earlier ones is forgotten.
  virtual void connect(i32 rank, const Address& address) = 0;
  // Lets one rank write its berth, or its rings where they lie apart. No more bytes land in a berth from
  // whoever had that rank before, though an immediate may.
  virtual Entrance expose(i32 rank, std::span<byte> memory) = 0;

  [[nodiscard]] virtual u64 max_write_bytes() const = 0;
  // False: not now.
  [[nodiscard]] virtual bool write(const Write& write) = 0;
  // Gives the immediate of each write that has landed whole. Returns whether anything has happened.
  virtual bool poll(const std::function<void(u32)>& landed) = 0;
  // Until something may have happened, the descriptor `bell` can be read, or at most for `time`.
  virtual void idle(int bell, std::chrono::microseconds time) = 0;
  // Why no write can get to a rank, if that is known. A write to a dead one may still seem to succeed.
  [[nodiscard]] virtual std::optional<Fault> fault(i32 rank) const = 0;
};

}  // namespace ferry::net
