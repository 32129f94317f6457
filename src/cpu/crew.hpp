// One CPU thread as a crew of the protocol, and as that crew's only agent. See core/frame.hpp.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/dispatch.hpp"
#include "core/relay_roles.hpp"
#include "cpu/idler.hpp"
#include "cpu/meter.hpp"
#include "cpu/mover.hpp"
#include "cpu/plan.hpp"
#include "cpu/porter.hpp"
#include "cpu/scratch.hpp"

namespace ferry::cpu {

class Agent : public OneLane {
 public:
  using Idler = cpu::Idler;
  // Lines of flags then change cores once for all that they hold, and as many wakes share a fence.
  static constexpr i32 kStepsATurn = 32;
  // To keep a line of the output, a core would first read it from memory, which costs more than it saves.
  static constexpr core::Reuse kReadBack = core::Reuse::none;

  Agent(const core::Call& call, i32 threads, Backlog& backlog)
      : backlog_(backlog),
        batch_(overlap_of(call, threads) == Overlap::none ? kShortBatch : kBatch),
        desk_memory_(core::Desk::bytes(call.legs(), core::streams_an_agent(call.lane.ranks, threads),
                                       (batch_ - 1) * call.legs())),
        note_memory_(call.format.note_bytes()),
        buffer_(pieces_to_buffer(call) * call.format.piece_bytes()),
        desk_(desk_memory_.data(), call.legs(), core::streams_an_agent(call.lane.ranks, threads)),
        mover_(call, threads, backlog, note_memory_.data(), buffer_.data()) {}

  // A role's lanes meet every hundred instructions or so, which suits the backlog.
  void sync() const { backlog_.go_on(); }

  [[nodiscard]] i32 batch() const { return batch_; }
  [[nodiscard]] const core::Desk& desk() const { return desk_; }
  Mover& mover() { return mover_; }
  void meter(u64& counter, u64 more) { meter_.add(counter, more); }

 private:
  // Each fence finishes the backlog, and waits for the rows to reach memory. But a combine's ring has few
  // slots for several threads, and the wire waits for its flags.
  static constexpr i32 kBatch = 16;
  static constexpr i32 kShortBatch = 4;

  static std::size_t pieces_to_buffer(const core::Call& call) {
    const core::Shape& shape = call.header.shape;
    if (shape.operation == core::Operation::combine) return call.lane.sums_by_node() ? shape.picks / 2 : 0;
    return shape.quantization ? 1 : 0;
  }

  Backlog& backlog_;
  i32 batch_;
  Scratch<> desk_memory_;
  Scratch<> note_memory_;
  Scratch<> buffer_;
  core::Desk desk_;
  Mover mover_;
  Meter meter_;
};

// A role that ends and waits as `role` does, but whose steps are shared with another.
template <class Role, class Step>
struct InStep {
  const Role& role;
  const Step& step;

  [[nodiscard]] bool done() const { return role.done(); }
  [[nodiscard]] core::Stall stall() const { return role.stall(); }
};

class Crew {
 public:
  using Lanes = OneLane;
  using Idler = cpu::Idler;

  Crew(i32 block, i32 blocks, i32 table_bytes) : block_(block), blocks_(blocks), tables_(table_bytes) {}

  static i32 thread() { return 0; }
  static i32 threads() { return 1; }
  [[nodiscard]] i32 block() const { return block_; }
  [[nodiscard]] i32 blocks() const { return blocks_; }
  static void sync() {}
  static bool any(bool yes) { return yes; }
  // Sums wrap, as on a GPU.
  static void scan(i32* values, i32 count) {
    std::exclusive_scan(values, values + count, values, 0U, [](u32 sum, u32 value) { return sum + value; });
  }
  static void count(i32& word, i32 more = 1) { word += more; }
  template <class Job>
  void by_clerks(const core::Call& /*call*/, Job job) {
    job(*this);
  }
  static bool only_sends() { return false; }
  static bool any_that_remains(bool yes) { return yes; }
  void tell(core::News news, core::Agreement found) { told_.at(static_cast<std::size_t>(news)) = found; }
  [[nodiscard]] core::Agreement hear(core::News news) const {
    return told_.at(static_cast<std::size_t>(news));
  }
  static void await_launch_before() {}
  static void release_next_launch() {}
  static void drain() {}  // see `play`
  byte* tables() { return tables_.data(); }

  // One thread plans: a pick takes nanoseconds, and its row microseconds.
  [[nodiscard]] core::Planned plan(const core::DispatchCall& call, const core::Frame& frame) const {
    return {.ok = true, .bad_pick = block_ == 0 ? cpu::plan(call, frame) : core::kNoBadPick};
  }

  [[nodiscard]] core::Staff staff(core::Duty /*duty*/) const { return {blocks_, blocks_, blocks_}; }

  template <template <class> class Sender, class Call>
  void send_ahead(const Call& call, const core::Frame& frame) {
    Agent sending = agent_for(call);
    play(sending, frame, Sender<Agent>(sending, call, frame, post()));
  }

  template <template <class> class Sender, template <class> class Receiver, class Call, class Go>
  void work(const Call& call, const core::Frame& frame, core::Duty duty, Go go) {
    if (!go()) return;
    Agent receiving = agent_for(call);
    Receiver<Agent> receiver(receiving, call, frame, post());
    if (duty == core::Duty::receive) return play(receiving, frame, receiver);
    Agent sending = agent_for(call);
    Sender<Agent> sender(sending, call, frame, post());
    if (duty == core::Duty::both) return exchange(sending, call, frame, receiver, sender);
    Agent relaying = agent_for(call);
    play(sending, frame, core::Guide(relaying, call, frame, post()),
         core::Gateway(relaying, call, frame, post()), receiver, sender);
  }

 private:
  // While a reply's row is in the backlog, the thread sums a token.
  void exchange(Agent& agent, const core::CombineCall& call, const core::Frame& frame, auto& receiver,
                auto& sender) const {
    if (overlap_of(call, blocks_) == Overlap::none) return play(agent, frame, receiver, sender);
    const auto both = [&]() __attribute__((flatten, noinline)) {
      const bool sent = !sender.done() && sender.step();
      return (!receiver.done() && receiver.step()) || sent;
    };
    play_in_step(agent, frame, receiver, sender, both);
  }

  // While a token's row is in the backlog, the thread unpacks as many messages as a token can make.
  static void exchange(Agent& agent, const core::DispatchCall& call, const core::Frame& frame, auto& receiver,
                       auto& sender) {
    const i32 messages = std::min<i32>(call.header.shape.picks, call.lane.ranks);
    const auto both = [&]() __attribute__((flatten, noinline)) {
      i32 unpacked = 0;
      while (unpacked < messages && !receiver.done() && receiver.step()) ++unpacked;
      return (!sender.done() && sender.step()) || unpacked > 0;
    };
    play_in_step(agent, frame, receiver, sender, both);
  }

  static void play_in_step(Agent& agent, const core::Frame& frame, auto& receiver, auto& sender,
                           const auto& both) {
    const auto rest = [&] { return receiver.done() && both(); };
    // If both stall, the first one's wait is reported.
    play(agent, frame, InStep{receiver, both}, InStep{sender, rest});
  }

  template <class... Roles>
  static void play(Agent& agent, const core::Frame& frame, Roles&&... roles) {
    core::play(agent, frame, roles...);
    agent.mover().flush();  // for all agents, as they are one thread
  }

  [[nodiscard]] core::Post post() const { return {block_, blocks_}; }
  Agent agent_for(const core::Call& call) { return {call, blocks_, backlog_}; }

  i32 block_;
  i32 blocks_;
  Scratch<> tables_;
  Backlog backlog_;
  std::array<core::Agreement, 2> told_{};
};

}  // namespace ferry::cpu
