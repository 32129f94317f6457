// One CPU thread as a crew of the protocol, and as that crew's only agent. See core/frame.hpp.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/dispatch.hpp"
#include "core/relay_roles.hpp"
#include "cpu/cast.hpp"
#include "cpu/copy.hpp"
#include "cpu/idler.hpp"
#include "cpu/meter.hpp"
#include "cpu/plan.hpp"
#include "cpu/porter.hpp"
#include "cpu/sum.hpp"

namespace ferry::cpu {

// A CPU needs no buffer between two places in memory: it notes the source, and moves the bytes at the store.
class Mover {
 public:
  // Only a piece that is cast needs the `buffer`, and the sums of nodes.
  Mover(byte* note, byte* buffer, Cache outputs) : note_(note), buffer_(buffer), outputs_(outputs) {}

  static void recycle() {}
  static void await() {}
  void flush() const {
    if (outputs_ == Cache::bypass) drain();
  }

  static void prefetch(const byte* /*row*/, i32 /*bytes*/) {}
  void fetch(const byte* row, i32 /*bytes*/) { row_ = row; }
  void fetch_note(const byte* note, i32 bytes) const { std::memcpy(note_, note, bytes); }
  void sum(const core::Term* terms, i32 count, i32 bytes, Type type, core::Rounding rounding) {
    row_ = nullptr;
    terms_ = {terms, static_cast<std::size_t>(count)};
    type_ = type;
    if (rounding == core::Rounding::by_node) sum_each_node(bytes);
  }

  [[nodiscard]] float largest(i32 elements, Type type) const { return largest_in(row_, elements, type); }
  void cast(const core::Cast& cast) {
    cast_piece(cast, row_, buffer_);
    row_ = buffer_;
  }

  [[nodiscard]] byte* note() const { return note_; }

  void store(byte* row, i32 bytes) const { write({{Place{row, outputs_}}}, bytes); }

  void store(const core::Leg* legs, i32 count, i32 bytes, i32 note_bytes) {
    std::size_t places = 0;
    for (const core::Leg& leg : std::span(legs, count)) {
      if (leg.note != nullptr && note_bytes > 0) std::memcpy(leg.note, note_, note_bytes);
      if (leg.row != nullptr)
        places_[places++] = {leg.row, leg.reuse == core::Reuse::soon ? Cache::keep : outputs_};
    }
    write({places_.data(), places}, bytes);
  }

 private:
  void write(std::span<const Place> places, i32 bytes) const {
    if (row_ != nullptr) return copy(row_, places, bytes);
    for (const Place& place : places) cpu::sum(terms_, place, bytes, type_);
  }

  // Leaves one term a node.
  void sum_each_node(i32 bytes) {
    node_sums_.clear();
    byte* room = buffer_;
    for (auto first = terms_.begin(); first != terms_.end();) {
      const std::span node(first, std::ranges::find_if(first, terms_.end(), &core::Term::closes) + 1);
      first += std::ssize(node);
      if (node.size() > 1) cpu::sum(node, {room}, bytes, type_);
      node_sums_.push_back(node.size() > 1 ? core::Term{std::exchange(room, room + bytes), 1} : node[0]);
    }
    terms_ = node_sums_;
  }

  byte* note_;
  byte* buffer_;
  Cache outputs_;
  std::array<Place, kMaxPicks> places_{};
  std::vector<core::Term> node_sums_;
  const byte* row_ = nullptr;
  std::span<const core::Term> terms_;
  Type type_ = Type::float32;
};

// Memory aligned for the protocol's structs.
class Scratch {
 public:
  explicit Scratch(i32 bytes) : blocks_(ceil_div<std::size_t>(bytes, sizeof(Block))) {}
  byte* data() { return reinterpret_cast<byte*>(blocks_.data()); }

 private:
  struct alignas(16) Block {
    byte bytes[16];
  };
  std::vector<Block> blocks_;
};

class Agent : public OneLane {
 public:
  using Idler = cpu::Idler;
  // Lines of flags then change cores once for all that they hold, and a role's rows stream without a break.
  static constexpr i32 kStepsATurn = 32;
  // To keep a line of the output, a core would first read it from memory, which costs more than it saves.
  static constexpr core::Reuse kReadBack = core::Reuse::none;

  Agent(const core::Call& call, i32 streams)
      : batch_(call.header.shape.operation == core::Operation::combine ? kCombineBatch : kDispatchBatch),
        desk_memory_(core::Desk::bytes(call.legs(), streams, (batch_ - 1) * call.legs())),
        note_memory_(call.format.note_bytes()),
        buffer_(pieces_to_buffer(call) * call.format.piece_bytes()),
        desk_(desk_memory_.data(), call.legs(), streams),
        mover_(note_memory_.data(), buffer_.data(),
               cache_for(i64{call.header.tokens} * call.header.shape.row_bytes)) {}

  [[nodiscard]] i32 batch() const { return batch_; }
  [[nodiscard]] const core::Desk& desk() const { return desk_; }
  Mover& mover() { return mover_; }
  void meter(u64& counter, u64 more) { meter_.add(counter, more); }

 private:
  // Each fence waits for the rows to reach memory. But a combine's ring has few slots for all threads.
  static constexpr i32 kDispatchBatch = 16;
  static constexpr i32 kCombineBatch = 4;

  static i32 pieces_to_buffer(const core::Call& call) {
    const core::Shape& shape = call.header.shape;
    if (shape.operation == core::Operation::combine) return call.lane.sums_by_node() ? shape.picks / 2 : 0;
    return shape.quantization ? 1 : 0;
  }

  i32 batch_;
  Scratch desk_memory_;
  Scratch note_memory_;
  Scratch buffer_;
  core::Desk desk_;
  Mover mover_;
  Meter meter_;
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
  void send_ahead(const Call& call, const core::Frame& frame) const {
    Agent sending(call, streams(frame));
    play(sending, frame, Sender<Agent>(sending, call, frame, post()));
  }

  template <template <class> class Sender, template <class> class Receiver, class Call, class Go>
  void work(const Call& call, const core::Frame& frame, core::Duty duty, Go go) const {
    if (!go()) return;
    Agent receiving(call, streams(frame));
    Receiver<Agent> receiver(receiving, call, frame, post());
    if (duty == core::Duty::receive) return play(receiving, frame, receiver);
    Agent sending(call, streams(frame));
    Sender<Agent> sender(sending, call, frame, post());
    if (duty == core::Duty::both) return play(sending, frame, receiver, sender);
    Agent relaying(call, streams(frame));
    play(sending, frame, core::Guide(relaying, call, frame, post()),
         core::Gateway(relaying, call, frame, post()), receiver, sender);
  }

 private:
  template <class... Roles>
  static void play(Agent& agent, const core::Frame& frame, Roles&&... roles) {
    core::play(agent, frame, roles...);
    agent.mover().flush();  // for all agents, as they are one thread
  }

  [[nodiscard]] core::Post post() const { return {block_, blocks_}; }
  [[nodiscard]] i32 streams(const core::Frame& frame) const {
    return core::streams_an_agent(frame.lane.ranks, blocks_);
  }

  i32 block_;
  i32 blocks_;
  Scratch tables_;
  std::array<core::Agreement, 2> told_{};
};

}  // namespace ferry::cpu
