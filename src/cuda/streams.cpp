#include "cuda/streams.hpp"

#include <tuple>

namespace ferry::gpu {
namespace {

using Timeline = std::shared_ptr<backend::Timeline>;

void end_with_graph(const Timeline& timeline, cudaGraph_t graph) {
  const auto end = [](void* pointer) {
    (*std::unique_ptr<Timeline>(static_cast<Timeline*>(pointer)))->ended = true;
  };
  auto held = std::make_unique<Timeline>(timeline);
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, held.get(), end, 1, cudaUserObjectNoDestructorSync),
        "tie memory to a graph");
  std::ignore = held.release();  // the object owns it now
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "tie memory to a graph");
}

}  // namespace

Place Place::of(cudaStream_t stream) {
  Place place;
  cudaStreamCaptureStatus status{};
  check(cudaStreamGetCaptureInfo(stream, &status, &place.capture, &place.graph), "use the stream");
  if (status == cudaStreamCaptureStatusInvalidated)
    throw SystemError("the stream's capture has already failed");
  if (status == cudaStreamCaptureStatusActive) {
    place.stream = reinterpret_cast<std::uintptr_t>(stream);
  } else {
    place = {};
    check(cudaStreamGetId(stream, &place.stream), "use the stream");
  }
  return place;
}

LaneOrder::Event LaneOrder::make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event, cudaEventDestroy};
}

void LaneOrder::follow(cudaStream_t stream, cudaStream_t other) {
  check(cudaEventRecord(followed_.get(), other), "use the stream to wait for");
  check(cudaStreamWaitEvent(stream, followed_.get()), "wait for another stream");
}

void LaneOrder::before_launch(cudaStream_t stream, const Place& place) {
  const Last& last = last_in(place);
  if (last.place && last.place->capture == place.capture && last.place->stream != place.stream) {
    check(cudaStreamWaitEvent(stream, last.event.get()), "wait for the lane's previous call");
  }
}

// The event is recorded now because the stream may be gone by the time that the next call needs it.
void LaneOrder::after_launch(cudaStream_t stream, const Place& place) {
  Last& last = last_in(place);
  check(cudaEventRecord(last.event.get(), stream), "record the end of a call");
  last.place = place;
}

Timeline Timelines::of(const Place& place) {
  const std::lock_guard lock(mutex_);
  if (Timeline known = known_[place.key()].lock()) return known;
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  auto timeline = std::make_shared<backend::Timeline>();
  timeline->replays = place.graph != nullptr;
  if (timeline->replays) end_with_graph(timeline, place.graph);
  known_[place.key()] = timeline;
  return timeline;
}

}  // namespace ferry::gpu
