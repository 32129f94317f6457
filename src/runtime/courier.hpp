// Carries new memory to the ranks in other processes, and maps theirs here.
//
// It has its own thread, so a pool can grow while a peer's host is busy or its kernels are waiting.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/collective.hpp"
#include "runtime/contact.hpp"

namespace ferry::runtime {

enum class Area : u8 { window, pool };

struct Extent {
  Area area;
  u64 offset;
  u64 bytes;
};

class Courier {
 public:
  struct Neighbor {
    i32 rank;
    Contact contact;
  };
  using Adopt = std::function<void(i32 rank, Extent extent, const os::Descriptor& memory)>;

  explicit Courier(i32 rank);
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  ~Courier();

  [[nodiscard]] Contact contact() const { return contact_; }

  // Messages that came earlier have waited in the socket.
  void start(const std::vector<Neighbor>& neighbors, Adopt adopt);

  // Hands the next extent of an area to every neighbor, and waits until the deadline for all to map it.
  // Returns what stands in the way, if anything. A neighbor that is only late still maps it.
  std::optional<std::string> share(Extent extent, const os::Descriptor& memory, os::Deadline deadline);

  // How far every neighbor has mapped this rank's area.
  [[nodiscard]] u64 reach(Area area) const;

 private:
  struct Message {
    u64 secret;
    i32 from;
    bool reply;
    Extent extent;
    Text<160> error;
  };
  struct Outgoing {
    Message message;
    std::shared_ptr<const os::Descriptor> memory;
  };
  struct Peer : Neighbor {
    std::deque<Outgoing> outbox;  // in order, since an area's reach grows only from its end
    std::array<u64, 2> reach{};   // by area
    std::string error;
  };

  void serve();
  void take(const Message& message, const os::Descriptor& memory);
  // False if some message has to wait for room in its neighbor's socket.
  bool send_outboxes();

  i32 rank_;
  Contact contact_;
  os::Descriptor socket_;
  os::Descriptor bell_;  // wakes the thread
  std::atomic<bool> stopping_ = false;
  Adopt adopt_;

  mutable std::mutex mutex_;
  std::condition_variable replied_;
  std::vector<Peer> peers_;
  std::thread thread_;
};

}  // namespace ferry::runtime
