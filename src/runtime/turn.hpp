// One call's turn in a lane. Whatever happens on the host, the call takes exactly one sequence number, so
// that the ranks stay in step and no peer is left waiting.
#pragma once

#include "runtime/arguments.hpp"
#include "runtime/engine.hpp"

namespace ferry::runtime {

enum class Mode : u8 { whole, split };

class Turn {
 public:
  Turn(Engine& engine, core::Operation operation, const Launch& launch, Mode mode);

  [[nodiscard]] core::Lane lane() const { return engine_.lane(hold_.index()); }

  // Runs host work that may throw. If it does, the peers hear why and this rank throws.
  template <class Work>
  void attempt(Work work) {
    try {
      work();
    } catch (const std::exception& error) {
      refuse(error);
    }
  }

  // Settles the SM count: the launch's, or else `preferred`, or else the group's default.
  i32 choose_sms(i32 preferred);

  // Whether the call stages its whole batch at once, given the most `messages` that it can send to one rank
  // in a pass. Throws if it is split and cannot.
  [[nodiscard]] bool sends_ahead(const core::Format& format, i64 messages, bool in_place) const;

  // Where peers find these rows in this rank's pool, if the launch lets them and they can.
  [[nodiscard]] core::Offer offer(core::Input rows, i64 count, i64 row_bytes) const;

  template <class Call>
  void run(Call& call, core::Steps steps) {
    call.steps = steps;
    engine_.backend().launch(&call, {launch_.stream, sms_});
    opened_ = true;
  }

  // Runs the whole call or its send. `keepsake` holds whatever the receive will touch.
  template <class Call>
  Pending complete(Call& call, std::shared_ptr<const void> keepsake) {
    run(call, {.open = !opened_, .exchange = mode_ == Mode::whole});
    if (mode_ == Mode::whole) return {};
    call.steps = {.exchange = true};
    return pending([call, keepsake = std::move(keepsake)]() -> backend::AnyCall { return &call; });
  }

 private:
  [[noreturn]] void refuse(const std::exception& error);
  Pending pending(std::function<backend::AnyCall()> call);

  Engine& engine_;
  core::Operation operation_;
  Launch launch_;
  Mode mode_;
  Lanes::Hold hold_;
  i32 sms_ = 1;
  bool opened_ = false;
};

}  // namespace ferry::runtime
