// What the tests of lost ranks share.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <filesystem>
#include <thread>

#include "tests/fixture.hpp"

namespace ferry::test {

using harness::Fate;

// A `T` in memory that all ranks share, since a lost rank takes the rendezvous with it.
template <class T>
std::shared_ptr<T> shared_with_ranks() {
  void* const memory = ::mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {std::construct_at(static_cast<T*>(memory)), [](T* object) { ::munmap(object, sizeof(T)); }};
}

template <class Condition>
void wait_until(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("the test waited in vain");
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
}

// Processes of which one is to be killed or stopped. The last are spares, which can replace a rank.
class Cast {
 public:
  explicit Cast(int ranks, int spares = 1);
  Cast(const Cast&) = delete;
  Cast& operator=(const Cast&) = delete;
  ~Cast();

  // `body` gets a rank of the group, or a spare, numbered from `ranks`.
  [[nodiscard]] bool run(Device device, int killed, const std::function<void(Rank&)>& body) const;
  // Makes a spare that rank.
  void replace(Rank& spare, int rank) const;

 private:
  int ranks_;
  int spares_;
  std::string token_ = harness::random_token();
  std::string name_;
  std::filesystem::path store_;
};

// With the smallest staging.
Group masking_group(Rank& r);
std::vector<int> masked_ranks(const Group& group);
// Collective. Ranks 0 and 1 mask `rank`, and every rank hears of it.
void expel(Rank& r, Group& group, int rank);

// The flags must be set for just the tokens that pick one of `lost`.
void expect_flags(Rank& r, Group& group, const Trial& trial, const Route& route,
                  const std::vector<int>& lost);

}  // namespace ferry::test
