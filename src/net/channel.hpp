// One rank's traffic with one on another node: it makes an outbox here appear as an inbox there.
//
// Parcels go in *batches*. A batch is a few large writes and a *manifest*, which counts them, lists the
// flags, and holds any small pieces itself. The receiver counts immediates, and sets the flags once the batch
// is whole and every earlier one has been. So flags keep their order and follow their data, in whatever order
// writes land.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "core/parcel.hpp"
#include "net/wire.hpp"

namespace ferry::net {

// The word that a write carries. 32 bits is all that some cards have.
struct Immediate {
  enum Kind : u8 { data, manifest, receipt, ping, farewell, greeting };
  static constexpr u32 kNumbers = 1U << 13U;
  static constexpr u32 kTenancies = 16;

  i32 source;
  Kind kind;
  u32 number;       // Of the batch. From `receipt` to `farewell`, the batches that the source has applied.
  u32 tenancy = 0;  // counts the processes that the receiver has known as the source

  [[nodiscard]] u32 word() const {
    return static_cast<u32>(source) << 20U | u32{kind} << 17U | tenancy % kTenancies << 13U |
           number % kNumbers;
  }
  static Immediate of(u32 word) {
    return {static_cast<i32>(word >> 20U), static_cast<Kind>(word >> 17U & 7U), word % kNumbers,
            (word >> 13U) % kTenancies};
  }
};

// A channel's part of the inbound memory and of the outbound: a box, and then the manifests.
struct Berth {
  static constexpr u32 kBatches = 8;  // in flight
  static constexpr u64 kManifestBytes = 16 << 10;

  byte* in;
  byte* out;
  u64 box_bytes;
  // If not 0, the rings lie this far from their places, in the GPU's memory. Only the card touches them.
  i64 ring_shift = 0;

  static constexpr u64 bytes(u64 box_bytes) { return box_bytes + kBatches * kManifestBytes + 4096; }
  [[nodiscard]] u64 manifest(u32 batch) const { return box_bytes + batch % kBatches * kManifestBytes; }
  // What a write moves that is sent only for its immediate.
  [[nodiscard]] u64 spare_word() const { return box_bytes + kBatches * kManifestBytes; }
  [[nodiscard]] byte* greeting() const { return out + spare_word() + 64; }
};

class Channel {
 public:
  // Offsets are those in the box.
  struct Item {
    u64 offset;
    u32 bytes;
    u64 flag;
    u64 value;
    core::Order order = core::Order::strict;
    bool in_ring = false;
    Clock::time_point due = {};  // It leaves by then, or with an item that is due sooner.
  };

  // Both get the inbox, and the offset and value of a flag.
  struct Hooks {
    // Before it is set here. It throws `SystemError` if the reader must not see it.
    std::function<void(byte*, u64, u64)> inspect;
    // Once one that is not loose has been set there.
    std::function<void(byte*, u64, u64)> confirmed;
  };

  Channel(i32 me, i32 peer, const Berth& berth, Hooks hooks)
      : me_(me), peer_(peer), berth_(berth), hooks_(std::move(hooks)) {}

  // Nothing is sent before this.
  void open(const Greeting& greeting) {
    there_ = greeting.berth;
    rings_there_ = greeting.rings;
    tenancy_ = greeting.tenancy;
  }
  [[nodiscard]] bool is_open() const { return there_.has_value(); }

  void add(const Item& item);
  // Posts what it can. Returns whether it has posted anything.
  bool send(Wire& wire);
  // Has `send` write this kind of immediate once.
  void say(Immediate::Kind kind) { word_due_ = std::max(word_due_.value_or(kind), kind); }

  // Returns whether the inbox may have changed. Throws `SystemError` for what no channel would have sent.
  bool take(Immediate immediate);

  [[nodiscard]] bool has_work() const {
    return is_open() && (word_due_ || !writes_.empty() || (!items_.empty() && has_room()));
  }
  // The peer has applied all that was added.
  [[nodiscard]] bool is_flushed() const { return items_.empty() && confirmed_ == sent_; }
  [[nodiscard]] bool owes_receipt() const { return reported_ != applied_; }
  [[nodiscard]] bool peer_has_left() const { return peer_has_left_; }

 private:
  struct Range {
    u64 offset;
    u64 bytes;
  };
  struct Run : Range {
    bool apart = false;  // in a ring that lies apart, here or there
  };
  struct Arrival {
    u32 writes = 0;
    bool manifest = false;
  };

  [[nodiscard]] bool has_room() const { return sent_ - confirmed_ < Berth::kBatches; }
  [[nodiscard]] bool is_due() const { return !items_.empty() && due_ <= Clock::now(); }
  void pack(u64 max_write_bytes);
  [[nodiscard]] Write write_of(Run run, Immediate::Kind kind, u32 number) const;
  void queue(Run run, Immediate::Kind kind);
  void confirm(u32 applied);
  [[nodiscard]] bool apply_next();
  void check(Range range) const;

  i32 me_;
  i32 peer_;
  Berth berth_;
  Hooks hooks_;
  std::optional<Entrance> there_;
  std::optional<Entrance> rings_there_;
  u32 tenancy_ = 0;

  std::deque<Item> items_;
  Clock::time_point due_;                                       // the earliest of theirs
  std::size_t settled_ = 0;                                     // of those, up to the last that is not loose
  std::array<std::vector<Item>, Berth::kBatches> unconfirmed_;  // each batch's items, the loose aside
  bool after_rows_ = false;                                     // the last item lay in a ring
  std::deque<Write> writes_;
  std::vector<Run> runs_;
  std::optional<Immediate::Kind> word_due_;
  u32 sent_ = 0;
  u32 confirmed_ = 0;

  std::array<Arrival, Berth::kBatches> arrivals_{};
  u32 applied_ = 0;
  u32 reported_ = 0;
  bool peer_has_left_ = false;
};

}  // namespace ferry::net
