// One thread's additions to counters that threads share, held back until it is destroyed.
#pragma once

#include <array>
#include <cstdint>

#include "core/portable.hpp"

namespace ferry::cpu {

// An atomic addition waits for all of its core's stores to finish, and a row's are still on their way.
class Meter {
 public:
  Meter() = default;
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter() {
    for (const Debt& debt : debts_) debt.pay();
  }

  void add(u64& counter, u64 more) {
    Debt& debt = debts_[reinterpret_cast<std::uintptr_t>(&counter) / sizeof counter % debts_.size()];
    if (debt.counter != &counter) {
      debt.pay();
      debt = {&counter, 0};
    }
    debt.amount += more;
  }

 private:
  struct Debt {
    u64* counter;
    u64 amount;

    void pay() const {
      if (counter != nullptr) core::add_relaxed(*counter, amount);
    }
  };

  std::array<Debt, 64> debts_{};  // enough for the links to a dozen ranks
};

}  // namespace ferry::cpu
