#include "net/line.hpp"

#include <fmt/format.h>

#include <cstring>
#include <utility>

#include "ferry/error.hpp"

namespace ferry::net {

Health Vitals::health() const {
  if (!end.empty()) return {Liveness::dead, end};
  if (!heard) return {Liveness::unreachable, "never heard from"};
  if (!is_silent(Clock::now())) return {Liveness::alive, {}};
  const std::chrono::duration<double> silence = Clock::now() - *heard;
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
  const Greeting mine{wire_->address(), wire_->expose(peer_, {berth_.in, Berth::bytes(berth_.box_bytes)}),
                      tenancy_};
  std::memcpy(berth_.greeting(), &mine, sizeof mine);
  wire_->connect(peer_, address);
  address_ = address;
  greets_ = true;
}

bool Line::admit() try {
  if (!vitals_.has_replacement()) return false;
  meet(knock_.from);
  take(knock_, Clock::now(), {});
  return true;
} catch (const SystemError& error) {
  vitals_.end = error.what();
  return false;
}

void Line::take(const Greeting& greeting, Clock::time_point now, Clock::duration patience) try {
  if (greeting.from.life != address_.life) {
    if (channel_.is_open() || vitals_.heard || is_over()) {
      knock_ = greeting;
      vitals_.knock_ends = now + patience;
      if (vitals_.heard) ping(now);
      return;
    }
    turn_to(greeting.from);  // This rank is a replacement, and so is that one.
  }
  channel_.open(greeting.berth, greeting.tenancy);
  channel_.say(Immediate::receipt);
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
  // Where no one listens, one try for each ping is enough.
  if (greets_ && (greeted || wire_->fault(peer_))) greets_ = false;
  return channel_.send(*wire_) || greeted;
}

void Line::ping(Clock::time_point now) {
  greets_ = !vitals_.heard;
  vitals_.asked = vitals_.asked.value_or(now);
  channel_.say(Immediate::ping);
}

void Line::look_after(Clock::time_point now) {
  if (!vitals_.heard || is_over()) return;
  const std::optional<Fault> fault = wire_->fault(peer_);
  // What it sent last may still be landing, so even a final fault gets a second look.
  const bool final = fault && fault->final && std::exchange(doubted_, true);
  if (final || (fault && vitals_.is_silent(now))) vitals_.end = fault->reason;
  if (channel_.peer_has_left()) vitals_.end = "it has closed its group";
}

}  // namespace ferry::net
