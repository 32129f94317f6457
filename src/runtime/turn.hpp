// One call's turn in a lane. Whatever happens on the host, the call takes exactly one sequence number, so
// that the ranks stay in step and no peer is left waiting.
#pragma once

#include "runtime/arguments.hpp"
#include "runtime/receive.hpp"

namespace ferry::runtime {

enum class Mode : u8 { whole, split };

class Turn {
 public:
  Turn(Engine& engine, core::Operation operation, const Launch& launch, Mode mode);

  [[nodiscard]] core::Lane lane() const { return engine_.lane(hold_.index()); }

  // Runs the host's side of the call, which ends in `complete`. If it throws first, the peers hear why.
  template <class Work>
  Pending take(Work work) {
    try {
      check_range("lane", launch_.lane.value_or(0), 0, engine_.options().lanes - 1);
      Pending pending = work();
      end();
      // A send leaves earlier refusals to its receive: throwing here would force it to wait for the peers.
      if (mode_ == Mode::whole) engine_.watchdog().throw_next();
      return pending;
    } catch (const std::exception& error) {
      join_streams();
      if (ended_) throw;
      return refuse(error);
    }
  }

  // Tells the peers why this rank cannot make the call, and returns what it is to throw.
  [[nodiscard]] std::exception_ptr publish_refusal(const std::exception& error);

  // Publishes the refusal. A whole call then throws it, and a split one leaves that to its receive.
  Pending refuse(const std::exception& error);

  // The device has ended the call, so whatever is thrown from now on is no news to the peers.
  void end() { ended_ = true; }

  // Comes before a call lets go of arrays that a launch has had. They go back to the stream that it follows.
  void join_streams();

  // A stream that is to wait for one in a capture joins that capture.
  [[nodiscard]] bool capturing() const {
    return engine_.backend().capturing(launch_.stream) ||
           (launch_.after && engine_.backend().capturing(*launch_.after));
  }

  [[nodiscard]] core::Output waits() const;

  // Settles the SM count: the launch's, or else `preferred`, or else the group's default.
  i32 choose_sms(i32 preferred);

  // Settles whether the call stages its whole batch at once, or is relayed. It sends at most `messages` to
  // one rank in a pass, and no rank has over `max_tokens`, unless that is 0. Throws if it is split, and does
  // not fit.
  void choose_way(core::Call& call, i64 messages, i64 max_tokens, bool in_place);

  // After that, gives up the SMs that the call has no work for, and returns those that are left. This rank
  // has at most `received` tokens of the peers.
  i32 spare_sms(const core::Call& call, i64 max_tokens, i64 received);

  // Where peers find these rows in this rank's pool, if the launch lets them and they can.
  [[nodiscard]] core::Offer offer(core::Input rows, i64 count, i64 row_bytes) const;

  template <class Call>
  void run(Call& call, core::Steps steps) {
    call.steps = steps;
    engine_.backend().launch(&call, {launch_.stream, sms_, engine_.capacity().filling_sms, launch_.after});
    opened_ = true;
  }

  // Runs the whole call or its send. `keepsake` holds whatever the receive will touch.
  template <class Call>
  Pending complete(Call& call, std::shared_ptr<const void> keepsake) {
    run(call, {.open = !opened_, .exchange = at_once_});
    if (mode_ == Mode::whole) return {};
    if (at_once_) return pending([](Engine&, Stream) {});
    call.steps = {.exchange = true};
    return pending([call, sms = sms_, keepsake = std::move(keepsake)](Engine& engine, Stream stream) {
      engine.backend().launch(&call, {stream, sms, engine.capacity().filling_sms});
    });
  }

 private:
  [[nodiscard]] i64 cheaper_than_waiting(const core::Call& call) const;
  [[nodiscard]] bool sends_ahead(const core::Call& call, i64 messages, bool in_place);
  Pending pending(Receive::Work work);

  Engine& engine_;
  core::Operation operation_;
  Launch launch_;
  Mode mode_;
  bool at_once_;  // the first launch to move rows also receives
  Lanes::Hold hold_;
  i32 sms_ = 1;
  bool opened_ = false;
  bool ended_ = false;
};

}  // namespace ferry::runtime
