// What dispatch and combine have in common: where a call runs, and the second half of a split call.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "ferry/array.hpp"
#include "ferry/export.hpp"

namespace ferry {

/// A `cudaStream_t`. A CPU group ignores it: its calls return when they are done.
using Stream = void*;

/// How rows reach this rank in a dispatch, and leave it in a combine. Every choice gives the same bits.
enum class Delivery : std::uint8_t {
  automatic,  ///< Direct where the rows lie in the pool; a tiny batch is sent without waiting for its peers.
  direct,     ///< Peers write or read the rows in place. The call is refused if they cannot.
  staged,     ///< Rows for other ranks pass through the staging rings, and may lie in any memory.
};

struct Launch {
  Stream stream = nullptr;
  /// The most SMs that any kernel of the call takes; threads on a CPU. 0: the route's count, or the default.
  int sms = 0;
  /// Calls of one lane run in issue order, even across streams; a graph's replay is the caller's to order.
  /// Default: the lowest with no receive pending.
  std::optional<int> lane = std::nullopt;
  Delivery delivery = Delivery::automatic;
  /// Another stream. Each kernel of the call, a receive aside, first waits for what that one has been given.
  /// The outputs are then made for that stream: keep them until it has waited for the call, as it has if the
  /// call throws. A null pointer here is the default stream.
  std::optional<Stream> after = std::nullopt;
  /// [R] int64 counters. The call adds the nanoseconds that it waited for each rank to make it.
  std::optional<View> waits = std::nullopt;
  /// A send that cannot stage its whole batch receives at once, where it would be refused. It still holds its
  /// lane.
  bool send_may_wait = false;
};

namespace runtime {
class Receive;
}

/// The receive half of a split call. It holds its lane until `receive`.
class FERRY_API Pending {
 public:
  Pending();
  explicit Pending(std::unique_ptr<runtime::Receive> receive);
  Pending(Pending&& other) noexcept;
  Pending& operator=(Pending&& other) noexcept;
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  /// Receives if that is still to do, and leaves any failure for the group's next call to throw.
  ~Pending();

  /// Fills the call's outputs, on the stream of the send unless another is given. Later calls do nothing.
  void receive(std::optional<Stream> stream = std::nullopt);

 private:
  std::unique_ptr<runtime::Receive> receive_;
};

}  // namespace ferry
