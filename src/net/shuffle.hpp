// A wire that holds each write back for a random time, to show that nothing counts on their order.
#pragma once

#include <map>
#include <memory>
#include <random>

#include "net/wire.hpp"

namespace ferry::net {

class Shuffle final : public Wire {
 public:
  Shuffle(std::unique_ptr<Wire> wire, u64 seed) : wire_(std::move(wire)), random_(seed) {}

  [[nodiscard]] const Address& address() const override { return wire_->address(); }
  void connect(i32 rank, const Address& address) override {
    std::erase_if(held_, [&](const auto& entry) { return entry.second.rank == rank; });
    wire_->connect(rank, address);
  }
  Entrance expose(i32 rank, std::span<byte> memory) override { return wire_->expose(rank, memory); }

  // Small, so that a batch takes many writes.
  [[nodiscard]] u64 max_write_bytes() const override {
    return std::min<u64>(wire_->max_write_bytes(), 48 << 10);
  }

  bool write(const Write& write) override {
    if (random_() % 16 == 0) return false;
    const std::chrono::microseconds delay(random_() % (random_() % 64 == 0 ? 3000 : 200));
    held_.emplace(Clock::now() + delay, write);
    return true;
  }

  bool poll(const std::function<void(u32)>& landed) override {
    const Clock::time_point now = Clock::now();
    for (auto due = held_.begin(); due != held_.end() && due->first <= now;)
      due = wire_->write(due->second) ? held_.erase(due) : std::next(due);
    return wire_->poll(landed);
  }

  void idle(int bell, std::chrono::microseconds time) override {
    wire_->idle(bell, held_.empty() ? time : std::min(time, std::chrono::microseconds(50)));
  }

  [[nodiscard]] std::optional<Fault> fault(i32 rank) const override { return wire_->fault(rank); }

 private:
  std::unique_ptr<Wire> wire_;
  std::mt19937_64 random_;
  std::multimap<Clock::time_point, Write> held_;
};

}  // namespace ferry::net
