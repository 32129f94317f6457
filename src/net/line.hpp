// What a proxy keeps for one rank of another node: who has that rank now, whether it is alive, and the
// channel.
//
// Two ranks *greet* each other, each with the key of the berth that it keeps for the other. A greeting from a
// new process waits until it is admitted. The berth then gets a new key, so the old one can do no harm.
#pragma once

#include "ferry/timeout.hpp"
#include "net/channel.hpp"

namespace ferry::net {

struct Health {
  Liveness liveness;
  std::string detail;  // unless it is alive
};

// What other threads may know of a line.
struct Vitals {
  // A peer that leaves a ping unanswered for this long is unreachable, or dead if the provider has lost it
  // too.
  static constexpr std::chrono::milliseconds kSilence{400};

  std::optional<Clock::time_point> heard = std::nullopt;
  std::optional<Clock::time_point> asked = std::nullopt;       // the first ping since
  std::optional<Clock::time_point> knock_ends = std::nullopt;  // unless a replacement greets again
  Clock::time_point checked = {};  // no answer can come while this rank's own proxy stands still
  std::string end = {};            // why it is over

  [[nodiscard]] bool is_silent() const { return asked && checked - *asked > kSilence; }
  [[nodiscard]] Health health() const;
  // And the process that it would replace is not alive.
  [[nodiscard]] bool has_replacement() const;
};

class Line {
 public:
  Line(i32 me, i32 peer, Wire& wire, const Berth& berth, const Channel::Hooks& hooks)
      : me_(me), peer_(peer), wire_(&wire), berth_(berth), hooks_(hooks), channel_(me, peer, berth, hooks) {}

  [[nodiscard]] i32 rank() const { return peer_; }
  [[nodiscard]] const Vitals& vitals() const { return vitals_; }
  [[nodiscard]] bool is_over() const { return !vitals_.end.empty(); }
  [[nodiscard]] bool is_awaited() const { return !vitals_.heard || vitals_.asked; }
  [[nodiscard]] Channel& channel() { return channel_; }

  // Starts afresh, with whoever is there.
  void meet(const Address& address);
  // The same with a replacement, if one is waiting.
  bool admit();

  // If it is a replacement's, it counts until `expiry`.
  void hear(const Greeting& greeting, Clock::time_point expiry);
  // Returns whether the inbox may have changed.
  bool take(Immediate immediate, Clock::time_point now);

  [[nodiscard]] bool has_work() const { return !is_over() && (greets_ || channel_.has_work()); }
  // Returns whether it has posted anything.
  bool send();
  // Or greets again, if the peer has never answered.
  void ping(Clock::time_point now);
  void look_after(Clock::time_point now);

 private:
  void turn_to(const Address& address);
  void open(const Greeting& greeting);

  i32 me_;
  i32 peer_;
  Wire* wire_;
  Berth berth_;
  Channel::Hooks hooks_;
  Channel channel_;
  Vitals vitals_;
  Address address_;
  Greeting knock_;
  u32 tenancy_ = 0;
  Clock::time_point insists_until_;  // on its first greeting, which waits for a connection
  bool greets_ = false;
  bool doubted_ = false;
};

}  // namespace ferry::net
