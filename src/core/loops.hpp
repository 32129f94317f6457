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

  // For a loop that gives no thread of a lean kernel two indices. There it compiles to a branch.
  [[nodiscard]] FERRY_HD Indices once_if_lean() const {
    Indices short_loop = *this;
    short_loop.once_ = FERRY_IS_LEAN;
    return short_loop;
  }

  [[nodiscard]] FERRY_HD Indices begin() const { return *this; }
  [[nodiscard]] FERRY_HD Index end() const { return end_; }
  FERRY_HD Index operator*() const {
#ifdef __CUDA_ARCH__
    if (!once_) asm volatile(".pragma \"nounroll\";");  // It counts only in a loop's first block.
#endif
    return index_;
  }
  FERRY_HD bool operator!=(Index end) const { return index_ < end; }
  FERRY_HD void operator++() {
    if (FERRY_IS_LEAN && once_) {
      index_ = end_;
      return;
    }
    index_ += stride_;
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Index) == sizeof(i32)) {
      asm("" : "+r"(index_));
    } else {
      asm("" : "+l"(index_));
    }
#endif
  }

 private:
  Index index_, end_, stride_;
  bool once_ = false;
};

template <class Index>
FERRY_HD Indices<Index> below(Index end) {
  return {0, end, 1};
}

// One of several threads that divide a loop among them.
struct Share {
  i32 index;
  i32 count;

  template <class Index>
  [[nodiscard]] FERRY_HD Indices<Index> of(Index end) const {
    return {static_cast<Index>(index), end, static_cast<Index>(count)};
  }
};

template <class Crew>
FERRY_HD Share among_threads(const Crew& crew) {
  return {crew.thread(), crew.threads()};
}

template <class Agent>
FERRY_HD Share among_lanes(const Agent& agent) {
  return {agent.lane(), Agent::kLanes};
}

// The calling warp among those of its crew, counted from the last.
template <class Crew>
FERRY_HD Share among_warps(const Crew& crew) {
  using Lanes = typename Crew::Lanes;
  return {Lanes::common((crew.threads() - 1 - crew.thread()) / Lanes::kLanes),
          crew.threads() / Lanes::kLanes};
}

// The calling thread's share of `below(end)` within its crew.
template <class Crew, class Index>
FERRY_HD Indices<Index> by_thread(const Crew& crew, Index end) {
  return among_threads(crew).of(end);
}

// The calling lane's share of `below(end)` within its agent.
template <class Agent>
FERRY_HD Indices<i32> by_lane(const Agent& agent, i32 end) {
  return among_lanes(agent).of(end);
}

// The same, for the picks of one token, or its legs or terms.
template <class Agent>
FERRY_HD Indices<i32> by_pick(const Agent& agent, i32 end) {
  return by_lane(agent, end).once_if_lean();
}

}  // namespace ferry::core
