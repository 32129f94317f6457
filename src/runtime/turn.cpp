#include "runtime/turn.hpp"

#include <algorithm>

#include "runtime/messages.hpp"

namespace ferry::runtime {

Turn::Turn(Engine& engine, core::Operation operation, const Launch& launch, Mode mode)
    : engine_(engine),
      operation_(operation),
      launch_(launch),
      mode_(mode),
      at_once_(mode == Mode::whole),
      hold_(engine.lanes().take(launch.lane)) {
  engine.watchdog().throw_if_halted();
}

core::Output Turn::waits() const {
  return output(engine_.backend(), launch_.waits, {"waits", {Type::int64}, engine_.ranks(), 1});
}

i32 Turn::choose_sms(i32 preferred) {
  const backend::Capacity& capacity = engine_.capacity();
  if (launch_.sms < 0 || launch_.sms > capacity.fair_share) {
    throw Objection("passed {} for sms; expected 0 to {}, so that all {} ranks on its device can run at once",
                    launch_.sms, capacity.fair_share, engine_.sharing());
  }
  if (launch_.sms > 0) return sms_ = launch_.sms;

  // Lanes may run side by side, and a kernel that cannot start would keep the others waiting.
  const bool beside_others = engine_.options().sms == 0 && (launch_.lane || mode_ == Mode::split);
  const i32 limit =
      beside_others ? std::max(1, capacity.fair_share / engine_.options().lanes) : capacity.fair_share;
  return sms_ = std::min(preferred > 0 ? preferred : engine_.default_sms(), limit);
}

void Turn::choose_way(core::Call& call, i64 messages, i64 max_tokens, bool in_place) {
  const bool can_relay = call.lane.relays() && !call.header.shape.each_row;
  // One rank that goes ahead keeps all from relaying, so a small batch of its own is no reason to.
  call.header.ahead = can_relay && mode_ == Mode::whole
                          ? max_tokens > 0 && sends_ahead(call, max_tokens, true)
                          : sends_ahead(call, messages, in_place);
  call.header.relays = can_relay && !call.header.ahead;
  call.header.light = call.header.ahead && engine_.layout().takes_light_calls() &&
                      messages * call.format.pieces() * call.format.ring(core::Way::light).slot_bytes <=
                          engine_.layout().half_ring_bytes();
}

i32 Turn::spare_sms(const core::Call& call, i64 max_tokens, i64 received) {
  const i64 messages = std::max<i64>(call.header.tokens, received) * call.format.pieces();
  i64 useful = std::max<i64>(messages, core::kCrewsOfASmallCall);
  // Blocks that read a word of the host's memory do so one after another, so a small call is quicker on few.
  if (call.header.ahead && max_tokens > 0 && call.lane.spans_nodes()) {
    constexpr i64 kBytesAnSm = 128 << 10;
    const i64 usual_bytes = max_tokens * call.header.shape.picks * call.header.shape.row_bytes;
    useful = std::min(useful, ceil_div(usual_bytes, kBytesAnSm));
  }
  return sms_ = static_cast<i32>(std::min<i64>(useful, sms_));
}

// Of the bytes for one rank. A dispatch's wait is the longer, since the counts must then be added up. Ranks
// that may relay all need the same answer.
i64 Turn::cheaper_than_waiting(const core::Call& call) const {
  constexpr i64 kLeast = 128 << 10;
  constexpr i64 kMost = 1 << 20;
  if (call.header.shape.operation == core::Operation::combine || call.lane.relays()) return kLeast;
  return std::clamp(sms_ * engine_.capacity().ahead_bytes, kLeast, kMost);
}

bool Turn::sends_ahead(const core::Call& call, i64 messages, bool in_place) {
  const core::Ring& ring = call.format.ring(core::Way::ahead);
  const i64 slots = messages * call.format.pieces();
  check_range("the number of messages to one rank", slots, 0, INT32_MAX);
  const i64 bytes = slots * ring.slot_bytes;
  if (mode_ == Mode::split) {
    if (launch_.delivery == Delivery::direct)
      throw Objection("asked for direct delivery in a split call, which stages");
    if (slots <= ring.slots.value()) return true;
    const i64 needed = core::WindowLayout::staging_for(engine_.ranks(), bytes) * engine_.options().lanes;
    if (!launch_.send_may_wait) {
      throw Objection(
          "split a call that may send {} bytes to one rank, capacity is {}; raise staging_bytes to {}", bytes,
          engine_.layout().ring_bytes(), needed);
    }
    if (engine_.first_waiting_send())
      engine_.log(fmt::format("sends receive at once, since leaving that for later takes {} bytes of staging",
                              needed));
    at_once_ = true;
    return false;
  }
  if (launch_.delivery == Delivery::direct || slots > ring.slots.value()) return false;
  // Going ahead saves the wait for the headers, but costs the receiver a copy that direct rows do not need.
  if (in_place) return bytes <= cheaper_than_waiting(call);
  // It saves the credits too, which is worth falling out of the cache for a few laps of a streamed ring.
  // Where every row travels, `bytes` is for all picks on one rank, and a batch mostly spreads over several.
  constexpr i64 kLaps = 4;
  const i32 spread = call.header.shape.each_row ? std::min(engine_.ranks(), call.header.shape.picks) : 1;
  return bytes / spread <= kLaps * engine_.layout().streaming_bytes();
}

core::Offer Turn::offer(core::Input rows, i64 count, i64 row_bytes) const {
  core::Offer offer{.row_stride = rows.row_stride};
  if (launch_.delivery == Delivery::direct && engine_.masks())
    throw Objection("asked for direct delivery in a group that masks, which stages");
  if (launch_.delivery == Delivery::staged || mode_ == Mode::split || count == 0) return offer;
  const i64 offset = engine_.pool().offset_of(rows.data, (count - 1) * rows.row_stride + row_bytes);
  const bool aligned =
      row_bytes % core::kRowAlignment != 0 || (offset | rows.row_stride) % core::kRowAlignment == 0;
  if (offset != core::Offer::kStaged && aligned) {
    offer.pool_offset = offset;
  } else if (launch_.delivery == Delivery::direct) {
    throw Objection("asked for direct delivery of {} rows that are not {}", count,
                    offset == core::Offer::kStaged ? "in the pool; see pool_bytes" : "aligned to 16 bytes");
  }
  return offer;
}

std::exception_ptr Turn::publish_refusal(const std::exception& error) {
  const bool objection = dynamic_cast<const Objection*>(&error) != nullptr;
  const std::string reason = objection ? error.what() : fmt::format("could not go on: {}", error.what());
  const i32 rank = engine_.rank();
  const std::string message =
      fmt::format("ferry: rank {0}: {1} refused: rank {0} {2}", rank, name_of(operation_), reason);
  // A captured refusal would be replayed for ever, and no peer waits for a call that is only being captured.
  if (!capturing()) {
    core::BareCall call{
        .lane = lane(), .steps = {.open = !opened_}, .operation = operation_, .refused = true};
    reason.copy(call.reason.text, core::Reason::kBytes - 1);
    engine_.backend().launch(&call, {launch_.stream, 1});
    if (mode_ == Mode::split) engine_.options().log(message);
  }
  return objection ? std::make_exception_ptr(InvalidArgument(message, rank))
                   : std::make_exception_ptr(SystemError(message, rank));
}

Pending Turn::refuse(const std::exception& error) {
  const std::exception_ptr failure = publish_refusal(error);
  if (mode_ == Mode::whole || capturing()) std::rethrow_exception(failure);
  // The peers hold this lane until they receive, so this rank does too.
  return pending([failure](Engine& engine, Stream) { engine.watchdog().add(failure); });
}

void Turn::join_streams() {
  if (opened_ && launch_.after) engine_.backend().follow(*launch_.after, launch_.stream, hold_.index());
}

Pending Turn::pending(Receive::Work work) {
  return Pending(std::make_unique<Receive>(engine_, hold_, launch_.stream, std::move(work)));
}

}  // namespace ferry::runtime
