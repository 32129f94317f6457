// The layout of one lane's part of a window. Each entry has one writer: the rank that indexes it.
#pragma once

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
  refused,    // it has turned that call down. Only a group that masks needs to be told.
  halted,  // not a sequence number: it has given up in some lane, and this is the rank that it blames, plus 1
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

class WindowLayout {
 public:
  static constexpr i64 kLine = 128;
  static constexpr i64 kMinSlotBytes = 256;
  // Holds the largest token of a combine in which every row travels: kMaxPicks slots with a note each.
  static constexpr i64 kMinRingBytes = 32 << 10;

  WindowLayout() = default;

  // Rings and their flags take `staging` bytes, or what the smallest rings need. A call that streams uses
  // only the first `streaming` bytes of each ring, so that its rows stay in cache.
  WindowLayout(i32 ranks, i64 staging, i64 streaming, bool masks = false) : ranks_(ranks) {
    const i64 slots = staging / ranks / (kMinSlotBytes + 2 * i64{sizeof(u64)});
    ring_bytes_ = slots * kMinSlotBytes < kMinRingBytes ? kMinRingBytes : slots * kMinSlotBytes;
    streaming_bytes_ = streaming < ring_bytes_ ? streaming : ring_bytes_;
    count_bytes_ = round_up<i64>(Counts::size(ranks, kMaxExperts) * i64{sizeof(i32)}, kLine);
    const auto section = [&](i64 bytes_a_rank) {
      const i64 start = bytes_;
      bytes_ += round_up(bytes_a_rank * ranks, kLine);
      return start;
    };
    milestones_ = section(static_cast<i64>(Milestone::count) * i64{sizeof(u64)});
    headers_ = section(sizeof(Header));
    offers_ = section(sizeof(Offer));
    reasons_ = section(sizeof(Reason));
    roll_ = section(masks ? (ranks + static_cast<i64>(Word::count)) * i64{sizeof(u64)} : 0);
    counts_ = section(count_bytes_);
    filled_ = section(max_slots() * i64{sizeof(u64)});
    freed_ = section(max_slots() * i64{sizeof(u64)});
    rings_ = section(ring_bytes_);
  }

  // The `staging` that gives each ring `ring_bytes`.
  static constexpr i64 staging_for(i32 ranks, i64 ring_bytes) {
    return ranks * ceil_div(ring_bytes, kMinSlotBytes) * (kMinSlotBytes + 2 * i64{sizeof(u64)});
  }

  [[nodiscard]] FERRY_HD i64 bytes() const { return bytes_; }
  [[nodiscard]] FERRY_HD i64 ring_bytes() const { return ring_bytes_; }
  [[nodiscard]] FERRY_HD i64 streaming_bytes() const { return streaming_bytes_; }
  [[nodiscard]] FERRY_HD i64 max_slots() const { return ring_bytes_ / kMinSlotBytes; }

  // A word on which the window's owner sleeps, if it is a CPU.
  [[nodiscard]] FERRY_HD static u32& bell(byte* window) { return *at<u32>(window, 0); }

  [[nodiscard]] FERRY_HD u64& milestone(byte* window, Milestone which, i32 rank) const {
    return at<u64>(window, milestones_)[static_cast<i32>(which) * ranks_ + rank];
  }
  [[nodiscard]] FERRY_HD Header& header(byte* window, i32 rank) const {
    return at<Header>(window, headers_)[rank];
  }
  [[nodiscard]] FERRY_HD Offer& offer(byte* window, i32 rank) const {
    return at<Offer>(window, offers_)[rank];
  }
  [[nodiscard]] FERRY_HD Reason& reason(byte* window, i32 rank) const {
    return at<Reason>(window, reasons_)[rank];
  }
  [[nodiscard]] FERRY_HD Counts counts(byte* window, i32 rank) const {
    return {at<i32>(window, counts_ + rank * count_bytes_), ranks_};
  }
  // These two serve all lanes, and are used in the first lane's part.
  [[nodiscard]] FERRY_HD u64& word(byte* window, Word which, i32 rank) const {
    return at<u64>(window, roll_)[static_cast<i32>(which) * ranks_ + rank];
  }
  // The `Mark` with which `witness` has masked `rank`.
  [[nodiscard]] FERRY_HD u64& mask(byte* window, i32 witness, i32 rank) const {
    return (&word(window, Word::count, 0))[witness * ranks_ + rank];
  }
  // In the receiver's window: `sender` has filled the slot.
  [[nodiscard]] FERRY_HD u64* filled(byte* window, i32 sender, u32 slot) const {
    return at<u64>(window, filled_) + sender * max_slots() + slot;
  }
  // In the sender's window: `receiver` is done with the slot.
  [[nodiscard]] FERRY_HD u64* freed(byte* window, i32 receiver, u32 slot) const {
    return at<u64>(window, freed_) + receiver * max_slots() + slot;
  }
  [[nodiscard]] FERRY_HD byte* ring(byte* window, i32 sender) const {
    return window + rings_ + sender * ring_bytes_;
  }

 private:
  template <class T>
  FERRY_HD static T* at(byte* window, i64 offset) {
    return reinterpret_cast<T*>(window + offset);
  }

  i32 ranks_ = 0;
  i64 ring_bytes_ = 0, streaming_bytes_ = 0, count_bytes_ = 0;
  i64 milestones_ = 0, headers_ = 0, offers_ = 0, reasons_ = 0, roll_ = 0, counts_ = 0, filled_ = 0,
      freed_ = 0, rings_ = 0;
  i64 bytes_ = kLine;  // the bell has the first line to itself
};

}  // namespace ferry::core
