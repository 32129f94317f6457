// Which lane a call takes.
#pragma once

#include <fmt/format.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "core/portable.hpp"
#include "ferry/error.hpp"
#include "runtime/messages.hpp"

namespace ferry::runtime {

// The choice depends only on which receives are pending, never on how many calls came before: ranks may
// replay different graphs in the same step.
class Lanes {
 public:
  // A lane that one thread has to itself while it launches.
  class Hold {
   public:
    Hold(Lanes& lanes, i32 index) : lanes_(lanes), index_(index) {}
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold() { lanes_.let_go(index_, ticket_); }

    [[nodiscard]] i32 index() const { return index_; }
    // Keeps the lane for a receive, which shows the returned ticket.
    u64 keep() { return ticket_ = lanes_.next_ticket(); }

   private:
    Lanes& lanes_;
    i32 index_;
    u64 ticket_ = 0;
  };

  Lanes(i32 rank, i32 count) : rank_(rank), states_(count) {}

  // A call that wants a lane that does not exist gets the default one, to be refused there.
  Hold take(std::optional<int> wanted) {
    std::unique_lock lock(mutex_);
    for (;; free_.wait(lock)) {
      const i32 index = choose(wanted);
      if (!std::exchange(states_[index].held, true)) return {*this, index};
    }
  }

  Hold resume(i32 index, u64 ticket) {
    const std::lock_guard lock(mutex_);
    if (states_[index].ticket != ticket) throw_invalid(rank_, "the group was reset after this call was sent");
    states_[index].held = true;
    return {*this, index};
  }

  void drop_pending() {
    const std::lock_guard lock(mutex_);
    for (State& state : states_) state.ticket = 0;
  }

 private:
  struct State {
    bool held = false;
    u64 ticket = 0;  // of the pending receive
  };

  [[nodiscard]] i32 choose(std::optional<int> wanted) const {
    const auto count = static_cast<i32>(states_.size());
    if (wanted && *wanted >= 0 && *wanted < count) {
      if (states_[*wanted].ticket != 0)
        throw_invalid(rank_, fmt::format("lane {} has a receive pending; finish that first", *wanted));
      return *wanted;
    }
    for (i32 index = 0; index < count; ++index) {
      if (states_[index].ticket == 0) return index;
    }
    throw_invalid(
        rank_, fmt::format("all {} lanes have a receive pending; finish one first, or raise lanes", count));
  }

  u64 next_ticket() {
    const std::lock_guard lock(mutex_);
    return ++tickets_;
  }

  void let_go(i32 index, u64 ticket) {
    const std::lock_guard lock(mutex_);
    states_[index] = {false, ticket};
    free_.notify_all();
  }

  i32 rank_;
  std::mutex mutex_;
  std::condition_variable free_;
  std::vector<State> states_;
  u64 tickets_ = 0;
};

}  // namespace ferry::runtime
