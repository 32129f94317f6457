// The second half of a split call, behind a `Pending`.
#pragma once

#include "runtime/engine.hpp"

namespace ferry::runtime {

class Receive {
 public:
  using Work = std::function<void(Engine&, Stream)>;

  // Keeps the lane until `work` has run.
  Receive(Engine& engine, Lanes::Hold& hold, Stream stream, Work work)
      : engine_(engine.weak_from_this()),
        lane_(hold.index()),
        ticket_(hold.keep()),
        stream_(stream),
        work_(std::move(work)) {}

  // Returns the engine, whose watchdog has any failure of the call.
  [[nodiscard]] std::shared_ptr<Engine> run(std::optional<Stream> stream) const {
    std::shared_ptr<Engine> engine = engine_.lock();
    if (!engine) throw InvalidArgument("ferry: the group was closed after this call was sent");
    const Lanes::Hold hold = engine->lanes().resume(lane_, ticket_);
    work_(*engine, stream.value_or(stream_));
    return engine;
  }

 private:
  std::weak_ptr<Engine> engine_;
  i32 lane_;
  u64 ticket_;
  Stream stream_;
  Work work_;
};

}  // namespace ferry::runtime
