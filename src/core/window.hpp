// The memory through which ranks reach each other. Each entry has one writer.
#pragma once

#include <algorithm>
#include <utility>

#include "core/header.hpp"
#include "core/route.hpp"

namespace ferry::core {

inline constexpr i32 kMaxRanks = 4096;
inline constexpr i32 kMaxLanes = 16;

// Flags that hold the sequence number of the last call in which a rank got so far.
enum class Milestone : u8 {
  headed,  // This one holds a `Heading`.
  offered,
  finished,
  stalled,    // it has waited for half of its deadline, so it is alive and held up by another rank
  abandoned,  // it has given up on that call
  delivered,  // Written by this rank's own proxy: all that it sent in that call has landed there.
  refused,    // it has turned that call down. Only a group that masks needs to be told.
  halted,     // This one holds a `Verdict`, once it has given up in any lane.
  count
};

// What a rank of a group that masks tells another, for all lanes.
enum class Word : u8 {
  pulse,       // changes while it waits in a call
  wish,        // 1 while it waits to be let back in
  invitation,  // the last era into which it has asked that rank
  count
};

// The call whose header a rank has published, and its operation, which a peer may then read at any time.
struct Heading {
  static constexpr u64 kOperations = 8;

  u64 word;

  FERRY_HD static Heading of(u64 sequence, Operation operation = {}) {
    return {sequence * kOperations + static_cast<u64>(operation)};
  }
  [[nodiscard]] u64 sequence() const { return word / kOperations; }
  [[nodiscard]] Operation operation() const { return static_cast<Operation>(word % kOperations); }
};

// What a rank tells another as it starts a call. A dispatch's counts follow.
struct Letter {
  Offer offer;
  Header header;

  // With the counts of so many experts, or without any.
  FERRY_HD static constexpr i32 bytes(i32 ranks, i32 experts) {
    const i32 counts = experts == 0 ? 0 : Counts::size(ranks, experts);
    return i32{sizeof(Letter)} + round_up(counts * i32{sizeof(i32)}, i32{alignof(Letter)});
  }
  [[nodiscard]] FERRY_HD Counts counts(i32 ranks) { return {reinterpret_cast<i32*>(this + 1), ranks}; }
};

// A *box* holds all that one rank writes for another in one lane. The writer calls it its outbox, and the
// reader its inbox. Inside a node they are the same memory: a rank's window is a bell, and then for each rank
// of its node a box for each lane. Between nodes, the proxies copy one to the other.
class WindowLayout {
 public:
  static constexpr i64 kLine = 128;
  static constexpr i64 kMinSlotBytes = 256;
  // Holds the largest token of a combine in which every row travels: kMaxPicks slots with a note each.
  static constexpr i64 kMinRingBytes = 32 << 10;

  // In this order, so that whatever a rank announces is one run of bytes.
  struct Notice {
    Reason reason;
    Offer late_offer;  // see `Header::host_waits`
    Letter letter;
  };

  // What else a box holds.
  enum class Extra : u8 { none, roll, itineraries };

  WindowLayout() = default;

  // A lane's rings and their flags take `staging` bytes, or what the smallest rings need. A call that streams
  // inside a node uses only the first `streaming` bytes of each ring, so that its rows stay in cache.
  WindowLayout(i32 ranks, i64 staging, i64 streaming, Extra extra = Extra::none, bool for_light_calls = false)
      : ranks_(ranks) {
    const i64 slots = staging / ranks / (kMinSlotBytes + 2 * i64{sizeof(u64)});
    ring_bytes_ = slots * kMinSlotBytes < kMinRingBytes ? kMinRingBytes : slots * kMinSlotBytes;
    streaming_bytes_ = streaming < ring_bytes_ ? streaming : ring_bytes_;
    const auto section = [&](i64 size) { return std::exchange(bytes_, bytes_ + round_up(size, kLine)); };
    const i64 notice_bytes = i64{sizeof(Notice)} + Counts::size(ranks, kMaxExperts) * i64{sizeof(i32)};
    odd_notice_ = section(notice_bytes);
    if (for_light_calls && 8 * notice_bytes <= ring_bytes_) odd_notice_ = section(notice_bytes);
    roll_ = section(extra == Extra::roll ? (ranks + static_cast<i64>(Word::count)) * i64{sizeof(u64)} : 0);
    max_itineraries_ = extra == Extra::itineraries ? std::max<i64>(ring_bytes_ / 2048, 64) : 0;
    itinerary_flags_ = section(2 * max_itineraries_ * i64{sizeof(u64)});
    itineraries_ = section(max_itineraries_ * kUsualItineraryBytes);
    filled_ = section(max_slots() * i64{sizeof(u64)});
    freed_ = section(max_slots() * i64{sizeof(u64)});
    ring_ = section(ring_bytes_);
  }

  // The `staging` that gives each ring `ring_bytes`.
  static constexpr i64 staging_for(i32 ranks, i64 ring_bytes) {
    return ranks * ceil_div(ring_bytes, kMinSlotBytes) * (kMinSlotBytes + 2 * i64{sizeof(u64)});
  }

  [[nodiscard]] FERRY_HD i64 box_bytes() const { return bytes_; }
  [[nodiscard]] FERRY_HD i64 ring_bytes() const { return ring_bytes_; }
  [[nodiscard]] FERRY_HD i64 streaming_bytes() const { return streaming_bytes_; }
  [[nodiscard]] FERRY_HD i64 max_slots() const { return ring_bytes_ / kMinSlotBytes; }

  // A *light* call stages its whole batch in one half of each ring, and odd and even calls have a notice
  // each. So one that follows another need not wait for the peers to finish that, which between nodes saves a
  // trip.
  [[nodiscard]] bool takes_light_calls() const { return odd_notice_ != kLine; }
  [[nodiscard]] FERRY_HD i64 half_ring_bytes() const { return max_slots() / 2 * kMinSlotBytes; }

  // A word on which the window's owner sleeps, if it is a CPU. It has the first line to itself.
  [[nodiscard]] FERRY_HD static u32& bell(byte* window) { return *at<u32>(window, 0); }
  // Where the boxes of the node's rank number `place` start.
  [[nodiscard]] i64 boxes_of(i32 place, i32 lanes) const { return kLine + i64{place} * lanes * bytes_; }

  // Where calls are relayed, chutes follow the boxes. A chute is the last part of a box, with a shorter ring,
  // and this returns where that box would start.
  [[nodiscard]] FERRY_HD i64 chute(i32 index, i32 neighbors, i32 lanes, i32 lane) const {
    const i64 bytes = ring_ - filled_ + chute_ring_bytes();
    return kLine + i64{neighbors} * lanes * bytes_ + (i64{index} * lanes + lane) * bytes - filled_;
  }
  // The first chutes end here, one for each rank of another node. Those that start here follow: for each rank
  // whose gateway this one is, one for each `member` of the node. Both go by `Whereabouts::place`.
  [[nodiscard]] FERRY_HD i32 chute_from_gateway(i32 source, i32 member, i32 neighbors) const {
    return ranks_ - neighbors + source - source % neighbors + member;
  }
  [[nodiscard]] FERRY_HD i64 chute_ring_bytes() const {
    constexpr i64 kLeast = 2 * kMinRingBytes;  // two of the largest slots
    constexpr i64 kMost = 512 << 10;
    return std::min(ring_bytes_, std::clamp(ring_bytes_ / 8 / kLine * kLine, kLeast, kMost));
  }
  [[nodiscard]] i64 window_bytes(i32 neighbors, i32 lanes) const {
    if (max_itineraries_ == 0 || neighbors == 1) return boxes_of(neighbors, lanes);
    const i32 last = chute_from_gateway(ranks_ - neighbors - 1, neighbors - 1, neighbors);
    return chute(last + 1, neighbors, lanes, 0) + filled_;
  }

  [[nodiscard]] FERRY_HD static u64& milestone(byte* box, Milestone which) {
    return at<u64>(box, 0)[static_cast<i32>(which)];
  }
  [[nodiscard]] FERRY_HD Notice& notice(byte* box, u64 sequence) const {
    return *at<Notice>(box, FERRY_IS_LEAN || sequence % 2 == 0 ? kLine : odd_notice_);
  }
  // These two serve all lanes, and are used in the first lane's box.
  [[nodiscard]] FERRY_HD u64& word(byte* box, Word which) const {
    return at<u64>(box, roll_)[static_cast<i32>(which)];
  }
  // The `Mark` with which the writer has masked `rank`.
  [[nodiscard]] FERRY_HD u64& mask(byte* box, i32 rank) const { return (&word(box, Word::count))[rank]; }
  // The writer has filled this slot of its ring.
  [[nodiscard]] FERRY_HD u64* filled(byte* box, u32 slot) const { return at<u64>(box, filled_) + slot; }
  // The writer is done with this slot of the ring that goes the other way.
  [[nodiscard]] FERRY_HD u64* freed(byte* box, u32 slot) const { return at<u64>(box, freed_) + slot; }
  [[nodiscard]] FERRY_HD byte* ring(byte* box) const { return box + ring_; }

  // A second ring, for itineraries of `bytes` each.
  [[nodiscard]] FERRY_HD u32 itineraries(i32 bytes) const {
    return static_cast<u32>(max_itineraries_ / ceil_div<i64>(bytes, kUsualItineraryBytes));
  }
  [[nodiscard]] FERRY_HD byte* itinerary(byte* box, u32 slot, i32 bytes) const {
    return box + itineraries_ + i64{slot} * bytes;
  }
  [[nodiscard]] FERRY_HD u64* itinerary_flag(byte* box, u32 slot, bool filled) const {
    return at<u64>(box, itinerary_flags_) + (filled ? 0 : max_itineraries_) + slot;
  }

 private:
  static constexpr i64 kUsualItineraryBytes = 64;

  template <class T>
  FERRY_HD static T* at(byte* box, i64 offset) {
    return reinterpret_cast<T*>(box + offset);
  }

  i32 ranks_ = 0;
  i64 ring_bytes_ = 0, streaming_bytes_ = 0;
  i64 max_itineraries_ = 0;
  i64 odd_notice_ = kLine;
  i64 roll_ = 0, itinerary_flags_ = 0, itineraries_ = 0, filled_ = 0, freed_ = 0, ring_ = 0;
  i64 bytes_ = kLine;  // the milestones have the first line
};

}  // namespace ferry::core
