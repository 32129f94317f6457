// Ranges of indices, to loop over alone or to share among threads.
#pragma once

#include "core/portable.hpp"

namespace ferry::core {

// Most of the protocol's loops run once or twice on a GPU. These stay rolled: unrolled, they make the kernels
// several times as long, and spill registers.
template <class Index>
class Indices {
 public:
  FERRY_HD Indices(Index first, Index end, Index stride) : index_(first), end_(end), stride_(stride) {}

  [[nodiscard]] FERRY_HD Indices begin() const { return *this; }
  [[nodiscard]] FERRY_HD Index end() const { return end_; }
  FERRY_HD Index operator*() const { return index_; }
  FERRY_HD bool operator!=(Index end) const { return index_ < end; }
  FERRY_HD void operator++() {
    index_ += stride_;
#ifdef __CUDA_ARCH__
    asm volatile(".pragma \"nounroll\";");
    if constexpr (sizeof(Index) == sizeof(i32)) {
      asm("" : "+r"(index_));
    } else {
      asm("" : "+l"(index_));
    }
#endif
  }

 private:
  Index index_, end_, stride_;
};

template <class Index>
FERRY_HD Indices<Index> below(Index end) {
  return {0, end, 1};
}

// The calling thread's share of `below(end)` within its crew.
template <class Crew, class Index>
FERRY_HD Indices<Index> by_thread(const Crew& crew, Index end) {
  return {static_cast<Index>(crew.thread()), end, static_cast<Index>(crew.threads())};
}

// The calling lane's share of `below(end)` within its agent.
template <class Agent>
FERRY_HD Indices<i32> by_lane(const Agent& agent, i32 end) {
  return {agent.lane(), end, Agent::kLanes};
}

}  // namespace ferry::core
