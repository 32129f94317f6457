// What Ferry remembers of the caller's streams: the order of a lane's launches, and where memory was freed.
#pragma once

#include <map>
#include <mutex>

#include "backend/backend.hpp"
#include "cuda/driver.hpp"

namespace ferry::gpu {

// A stream, and the capture that it is in. Handles are reused, so an eager stream goes by its id.
struct Place {
  unsigned long long capture = 0;  // 0: eager
  unsigned long long stream = 0;
  cudaGraph_t graph = nullptr;

  static Place of(cudaStream_t stream);
  [[nodiscard]] std::pair<u64, u64> key() const { return {capture, stream}; }
};

// Keeps one lane's launches in issue order across streams. Eager launches are ordered among themselves, and
// so are those of one capture; where a graph's replay falls is up to the caller.
class LaneOrder {
 public:
  void before_launch(cudaStream_t stream, const Place& place);
  void after_launch(cudaStream_t stream, const Place& place);
  // Makes `stream` wait for what `other` has been given so far.
  void follow(cudaStream_t stream, cudaStream_t other);
  // Whether the eager launches so far have ended.
  [[nodiscard]] cudaError_t query() const { return cudaEventQuery(eager_.event.get()); }

 private:
  using Event = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;
  static Event make_event();

  struct Last {
    Event event = make_event();
    std::optional<Place> place;
  };

  Last& last_in(const Place& place) { return place.capture == 0 ? eager_ : captured_; }

  Last eager_;
  Last captured_;
  Event followed_ = make_event();
};

// Each stream is a timeline. So is each stream of a capture, and that one ends when the graph is destroyed:
// what a graph has captured is never handed to anyone else while it may be replayed.
class Timelines {
 public:
  std::shared_ptr<backend::Timeline> of(const Place& place);

 private:
  std::mutex mutex_;
  std::map<std::pair<u64, u64>, std::weak_ptr<backend::Timeline>> known_;
};

}  // namespace ferry::gpu
