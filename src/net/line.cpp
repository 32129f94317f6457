#include "net/line.hpp"

#include <fmt/format.h>

#include <cstring>
#include <utility>

#include "ferry/error.hpp"

namespace ferry::net {

Health Vitals::health() const {
  if (!end.empty()) return {Liveness::dead, end};
  if (!heard) return {Liveness::unreachable, "never heard from"};
  if (!is_silent()) return {Liveness::alive, {}};
  const std::chrono::duration<double> silence = checked - *heard;
  return {Liveness::unreachable, fmt::format("no heartbeat for {:.1f} s", silence.count())};
}

bool Vitals::has_replacement() const {
  return knock_ends > Clock::now() && health().liveness != Liveness::alive;
}

void Line::meet(const Address& address) {
  channel_ = Channel(me_, peer_, berth_, hooks_);
  vitals_ = {};
  doubted_ = false;
  turn_to(address);
}

void Line::turn_to(const Address& address) {
  tenancy_ = (tenancy_ + 1) % Immediate::kTenancies;
  Greeting mine{wire_->address(), wire_->expose(peer_, {berth_.in, Berth::bytes(berth_.box_bytes)}),
                tenancy_};
  if (berth_.ring_shift != 0)
    mine.rings = wire_->expose(peer_, {berth_.in + berth_.ring_shift, berth_.box_bytes});
  std::memcpy(berth_.greeting(), &mine, sizeof mine);
  wire_->connect(peer_, address);
  address_ = address;
  greets_ = true;
  insists_until_ = Clock::now() + std::chrono::seconds(30);
}

bool Line::admit() try {
  if (!vitals_.has_replacement()) return false;
  meet(knock_.from);
  open(knock_);
  return true;
} catch (const SystemError& error) {
  vitals_.end = error.what();
  return false;
}

void Line::open(const Greeting& greeting) {
  channel_.open(greeting);
  channel_.say(Immediate::receipt);
  vitals_.asked.reset();
}

void Line::hear(const Greeting& greeting, Clock::time_point expiry) try {
  const bool is_new = greeting.from.life != address_.life;
  if (!channel_.is_open() && !(is_new && (vitals_.heard || is_over()))) {
    if (is_new) turn_to(greeting.from);  // This rank is a replacement, and so is that one.
    open(greeting);
  } else if (is_new) {
    knock_ = greeting;
    vitals_.knock_ends = expiry;
    ping(Clock::now());
  }
} catch (const SystemError& error) {
  vitals_.end = error.what();
}

bool Line::take(Immediate immediate, Clock::time_point now) try {
  if (is_over() || immediate.tenancy != tenancy_) return false;
  vitals_.heard = now;
  vitals_.asked.reset();
  return channel_.take(immediate);
} catch (const SystemError& error) {
  vitals_.end = fmt::format("cut off for sending {}", error.what());
  return false;
}

bool Line::send() {
  if (is_over()) return false;
  const bool greeted =
      greets_ && wire_->write({peer_, berth_.greeting(), address_.porch, me_ * sizeof(Greeting),
                               sizeof(Greeting), Immediate{me_, Immediate::greeting, 0}.word()});
  if (greeted) insists_until_ = {};
  // Where no one may be listening, it does not try at every turn.
  if (greets_ && (greeted || wire_->fault(peer_))) greets_ = false;
  return channel_.send(*wire_) || greeted;
}

void Line::ping(Clock::time_point now) {
  greets_ = !vitals_.heard;
  vitals_.asked = vitals_.asked.value_or(now);
  channel_.say(Immediate::ping);
}

void Line::look_after(Clock::time_point now) {
  vitals_.checked = now;
  greets_ |= now < insists_until_;
  if (!channel_.is_open() || is_over()) return;
  // A batch asks for a receipt as a ping does.
  if (!channel_.is_flushed()) vitals_.asked = vitals_.asked.value_or(now);
  const std::optional<Fault> fault = wire_->fault(peer_);
  if (fault && vitals_.asked) channel_.say(Immediate::ping);  // Only a write that succeeds clears it.
  // What it sent last may still be landing, so even a final fault gets a second look.
  const bool final = fault && fault->final && std::exchange(doubted_, true);
  if (final || (fault && vitals_.is_silent())) vitals_.end = fault->reason;
  if (channel_.peer_has_left()) vitals_.end = "it has closed its group";
}

}  // namespace ferry::net
