// Where a replacement and the ranks of a running group hand each other their windows.
//
// It has its own thread, so a rank answers whatever its host is doing. A window that has come waits here
// until ranks rejoin.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "os/ticker.hpp"
#include "runtime/contact.hpp"

namespace ferry::runtime {

class Door {
 public:
  struct Arrival {
    os::Identity process;
    Contact door;
    os::Descriptor window;
    bool knocked;  // False: it has answered this rank's knock.
  };

  // `window` must outlive it.
  Door(i32 rank, const os::Descriptor& window);

  [[nodiscard]] Contact contact() const { return contact_; }

  void knock(i32 rank, Contact door);
  // And is still there.
  [[nodiscard]] bool has_knocked(i32 rank) const;
  std::optional<Arrival> take(i32 rank);

 private:
  struct Greeting {
    u64 secret;
    i32 from;
    i32 knocks;
    Contact door;
    os::Identity process;
  };
  struct Outgoing {
    Contact door;
    bool knocks;
  };

  void serve();

  i32 rank_;
  const os::Descriptor& window_;
  os::Identity process_ = os::Identity::mine();
  Contact contact_ = Contact::random();
  os::Descriptor socket_;

  mutable std::mutex mutex_;
  std::map<i32, Outgoing> outbox_;
  std::map<i32, Arrival> arrivals_;
  os::Ticker ticker_;
};

}  // namespace ferry::runtime
