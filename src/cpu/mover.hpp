// How a CPU thread moves pieces of rows. See core/frame.hpp.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/ring.hpp"
#include "cpu/backlog.hpp"
#include "cpu/cast.hpp"
#include "cpu/scratch.hpp"
#include "cpu/sum.hpp"
#include "cpu/tuning.hpp"

namespace ferry::cpu {

// What a thread does while it copies the row in its backlog.
enum class Overlap : u8 {
  none,   // it keeps no backlog
  notes,  // it works out where the next rows go
  sums,   // it sums a token too
};

// `threads` are the rank's. Where several share a combine's short rings, a backlog costs more than it saves.
// Between nodes it would hold back rows that the wire could be carrying.
inline Overlap overlap_of(const core::Call& call, i32 threads) {
  if (call.header.shape.operation != core::Operation::combine) return Overlap::notes;
  return threads == 1 && !call.lane.spans_nodes() ? Overlap::sums : Overlap::none;
}

// A CPU needs no buffer between two places in memory: it notes the source, and moves the bytes at the store.
// A source that lasts is left to the thread's backlog, if it keeps one.
class Mover {
 public:
  // Only a piece that is cast needs the `buffer`, and the sums of nodes. `threads` are the rank's.
  Mover(const core::Call& call, i32 threads, Backlog& backlog, byte* note, byte* buffer)
      : backlog_(backlog),
        note_(note),
        buffer_(buffer),
        rank_(call.lane.rank),
        overlap_(overlap_of(call, threads)),
        next_note_(threads == 1 ? call.format.ring(core::Way::direct).slot_bytes : 0),
        outputs_(cache_for(call, tuning().bypasses_outputs)),
        rings_(cache_for(call, tuning().bypasses_rings && !call.lane.spans_nodes())) {}

  static void recycle() {}
  static void await() {}
  void flush() const {
    backlog_.finish();
    if (outputs_ == Cache::bypass || rings_ == Cache::bypass) drain();
  }

  static void prefetch(const byte* /*row*/, i32 /*bytes*/) {}
  void fetch(const byte* row, i32 bytes, core::Source source = core::Source::passes) {
    row_ = row;
    put_off_ = source == core::Source::lasts && overlap_ != Overlap::none;
    if (!put_off_ || rows_follow()) return;
    for (i32 line = 0; line < std::min(bytes, kPrefetchBytes); line += kCacheLine) prefetch_line(row + line);
  }
  void fetch_note(const core::Leg& leg, i32 bytes) const {
    std::memcpy(note_, leg.note, bytes);
    if (next_note_ == 0 || leg.row != nullptr) return;
    for (i32 line = 0; line < bytes; line += kCacheLine) __builtin_prefetch(leg.note + next_note_ + line);
  }
  void sum(const core::Term* terms, i32 count, i32 bytes, Type type, core::Rounding rounding) {
    row_ = nullptr;
    terms_ = {terms, static_cast<std::size_t>(count)};
    type_ = type;
    if (rounding == core::Rounding::by_node) sum_each_node(bytes);
  }

  const byte* sum_aside(const core::Term* terms, i32 count, i32 bytes, Type type) {
    aside_.resize(bytes);
    cpu::sum({terms, static_cast<std::size_t>(count)}, {aside_.data()}, bytes, type);
    return aside_.data();
  }

  [[nodiscard]] float largest(i32 elements, Type type) const { return largest_in(row_, elements, type); }
  void cast(const core::Cast& cast) {
    cast_piece(cast, row_, buffer_);
    fetch(buffer_, 0, core::Source::passes);
  }

  [[nodiscard]] byte* note() const { return note_; }

  void store(byte* row, i32 bytes) const { write({{Place{row, outputs_}}}, bytes); }

  void store(const core::Leg* legs, i32 count, i32 bytes, i32 note_bytes) {
    std::size_t places = 0;
    for (const core::Leg& leg : std::span(legs, count)) {
      if (leg.note != nullptr && note_bytes > 0) write_note(leg, note_bytes);
      if (leg.row != nullptr) places_[places++] = {leg.row, cache_of(leg)};
    }
    write({places_.data(), places}, bytes);
  }

 private:
  static Cache cache_for(const core::Call& call, bool bypass_gains) {
    constexpr i64 kFitsCache = 4 << 20;
    const bool large = i64{call.header.tokens} * call.header.shape.row_bytes > kFitsCache;
    return large && bypass_gains ? Cache::bypass : Cache::keep;
  }

  // A compact combine's rows mostly lie one after another, so the copy of one prefetches the next one's head.
  [[nodiscard]] bool rows_follow() const { return overlap_ == Overlap::sums; }

  [[nodiscard]] Cache cache_of(const core::Leg& leg) const {
    if (leg.reuse == core::Reuse::none) return outputs_;
    return leg.rank == rank_ ? Cache::keep : rings_;
  }

  void write_note(const core::Leg& leg, i32 bytes) const {
    std::memcpy(leg.note, note_, bytes);
    if (next_note_ == 0 || leg.reuse != core::Reuse::none) return;  // only a row in a slot is reused
    for (i32 line = 0; line < bytes; line += kCacheLine) claim_line(leg.note + next_note_ + line);
  }

  void write(std::span<const Place> places, i32 bytes) const {
    if (row_ == nullptr) {
      Backlog* const meanwhile = overlap_ == Overlap::sums ? &backlog_ : nullptr;
      for (const Place& place : places) cpu::sum(terms_, place, bytes, type_, 1, meanwhile);
    } else if (put_off_) {
      backlog_.add(row_, places, bytes, rows_follow() ? kNoHorizon : bytes);
    } else {
      copy(row_, places, bytes);
    }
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

  Backlog& backlog_;
  byte* note_;
  byte* buffer_;
  i32 rank_;
  Overlap overlap_;
  // Where rows go in place, the wait for a note's lines to change cores rivals the row's copy. So a
  // thread asks for the note this far on, in the next slot. It is 0 if that may be another thread's.
  u32 next_note_;
  Cache outputs_;
  Cache rings_;  // of other ranks
  std::array<Place, kMaxPicks> places_{};
  std::vector<core::Term> node_sums_;
  Scratch<kCacheLine> aside_;  // vectors that straddle lines take twice as long
  const byte* row_ = nullptr;
  bool put_off_ = false;
  std::span<const core::Term> terms_;
  Type type_ = Type::float32;
};

}  // namespace ferry::cpu
