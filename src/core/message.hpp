// The unit that crosses a ring: a piece of a row, and a note about it.
//
// A row too long for a slot is cut into pieces, and the call makes one pass over its tokens for each.
#pragma once

#include <algorithm>

#include "core/window.hpp"

namespace ferry::core {

// How the rows of one rank reach another.
enum class Way : u8 {
  ahead,      // through the whole ring, which they fit: the sender waits neither for headers nor for credits
  light,      // the same, through the half of the ring that the call before has left alone
  streamed,   // through the start of the ring, again and again
  wide,       // the same, through more of it: the sender has far more than its share to send
  direct,     // in place, while only the notes cross the ring
  networked,  // to another node: through the whole ring, again and again
  relayed,    // through a chute: see relay.hpp
};

FERRY_HD bool is_ahead(Way way) { return way <= Way::light; }
// For a rank whose header says `ahead`.
FERRY_HD Way way_ahead(const Header& header) { return header.is_light() ? Way::light : Way::ahead; }

// A wide ring is so many times as long, and at least so many pieces share its sender's fence.
inline constexpr i32 kWidening = 3;

// A dispatch's note is this, then a `Pick` for each of the token's picks, then the piece's share of the
// scales. A combine's note is a float for each pick, if values travel back.
struct alignas(16) NoteHead {
  i32 token;
};

struct Ring {
  Divisor slots;
  u32 slot_bytes = 0;
  u32 note_offset = 0;
};

// The size of a call's messages. Ranks that agree on the shape agree on this.
class Format {
 public:
  static constexpr i32 kMaxPayload = 16 << 10;  // a dozen pieces fit in an SM's shared memory

  Format() = default;

  Format(const Shape& shape, const WindowLayout& window)
      : row_bytes_(shape.row_bytes),
        source_bytes_(shape.source_bytes()),
        columns_(shape.columns),
        scales_(shape.scales) {
    // A token's sum needs all of its rows from a rank in the ring at once.
    const i64 min_slots = std::max(2, shape.each_row ? shape.picks : 1);
    cut_rows(shape, window.ring_bytes() / min_slots);
    size_rings(window, min_slots);
  }

  [[nodiscard]] FERRY_HD i32 pieces() const { return FERRY_IS_LEAN ? 1 : pieces_; }
  [[nodiscard]] FERRY_HD i32 piece_bytes() const { return piece_bytes_; }
  [[nodiscard]] FERRY_HD i32 note_bytes() const { return note_bytes_; }
  [[nodiscard]] FERRY_HD const Ring& ring(Way way) const { return rings_[static_cast<int>(way)]; }

  struct Span {
    i32 first;
    i32 size;
  };
  [[nodiscard]] FERRY_HD Span bytes_of(i32 piece) const { return cut(piece, piece_bytes_, row_bytes_); }
  // As the caller holds it, before any cast.
  [[nodiscard]] FERRY_HD Span source_of(i32 piece) const {
    return cut(piece, piece_source_bytes_, source_bytes_);
  }
  [[nodiscard]] FERRY_HD i32 columns_of(i32 piece) const { return cut(piece, piece_columns_, columns_).size; }
  [[nodiscard]] FERRY_HD Span scales_of(i32 piece) const { return cut(piece, piece_scales_, scales_); }

  FERRY_HD static Span cut(i32 piece, i32 each, i32 total) {
    if (FERRY_IS_LEAN) return {0, total};
    const i32 first = piece * each < total ? piece * each : total;
    return {first, total - first < each ? total - first : each};
  }

 private:
  static constexpr i64 kLine = WindowLayout::kLine;

  [[nodiscard]] i64 slot_bytes() const {
    return std::max(piece_bytes_ + round_up<i64>(note_bytes_, kLine), WindowLayout::kMinSlotBytes);
  }

  // Into the fewest pieces whose slots have at most `slot_limit` bytes.
  void cut_rows(const Shape& shape, i64 slot_limit) {
    const i64 values = shape.weights ? shape.picks : 0;
    const i64 fixed_note = shape.operation == Operation::combine
                               ? values * i64{sizeof(float)}
                               : i64{sizeof(NoteHead)} + shape.picks * i64{sizeof(Pick)};
    const i64 payload = row_bytes_ + i64{scales_} * shape.scale_size;
    // A piece that is cast on its way out has to fit in the sender's buffer first, and brings its own scales.
    const Quantization& cast = shape.quantization;
    const i64 max_payload = kMaxPayload / shape.source_bytes_a_byte();
    const i32 word_covers = cast.group * cast.scales_a_word() / cast.elements_a_byte();
    const i64 unit = std::max<i64>(kLine, word_covers);
    for (pieces_ = static_cast<i32>(ceil_div(payload, std::min(max_payload, slot_limit)));; ++pieces_) {
      piece_bytes_ = static_cast<i32>(round_up<i64>(ceil_div<i64>(row_bytes_, pieces_), unit));
      piece_scales_ = word_covers > 0 ? piece_bytes_ / word_covers : ceil_div(scales_, pieces_);
      note_bytes_ = static_cast<i32>(round_up<i64>(fixed_note + i64{piece_scales_} * shape.scale_size, 16));
      if (slot_bytes() <= slot_limit) break;
    }
    piece_source_bytes_ = piece_bytes_ * shape.source_bytes_a_byte();
    piece_columns_ = piece_source_bytes_ / size_of(shape.type);
  }

  void size_rings(const WindowLayout& window, i64 min_slots) {
    const auto set = [&](Way way, i64 bytes, i64 least) {
      const i64 row_part = way == Way::direct ? 0 : piece_bytes_;
      const i64 slot = std::max(slot_bytes() - piece_bytes_ + row_part, WindowLayout::kMinSlotBytes);
      rings_[static_cast<int>(way)] = {Divisor(static_cast<u32>(std::max(bytes / slot, least))),
                                       static_cast<u32>(slot), static_cast<u32>(row_part)};
    };
    set(Way::ahead, window.ring_bytes(), min_slots);
    set(Way::light, window.half_ring_bytes(), 1);
    set(Way::streamed, window.streaming_bytes(), min_slots);
    set(Way::wide, std::min(kWidening * window.streaming_bytes(), window.ring_bytes()), min_slots);
    // A short ring of notes stays in the cache and keeps the senders in step. The whole one costs 9% on an
    // H100.
    set(Way::direct, std::max(window.streaming_bytes() / 8, WindowLayout::kMinRingBytes), min_slots);
    set(Way::networked, window.ring_bytes(), min_slots);
    set(Way::relayed, window.chute_ring_bytes(), min_slots);
  }

  i32 row_bytes_ = 0, source_bytes_ = 0, columns_ = 0, scales_ = 0;
  i32 pieces_ = 1, piece_bytes_ = 0, piece_source_bytes_ = 0, piece_columns_ = 0, piece_scales_ = 0,
      note_bytes_ = 0;
  Ring rings_[static_cast<int>(Way::relayed) + 1];
};

// The parts of a dispatch's note.
template <class Byte>
struct Note {
  template <class T>
  using Part = std::conditional_t<std::is_const_v<Byte>, const T, T>;

  Byte* data;
  i32 pick_count;

  [[nodiscard]] FERRY_HD auto& head() const { return *reinterpret_cast<Part<NoteHead>*>(data); }
  [[nodiscard]] FERRY_HD auto* picks() const {
    return reinterpret_cast<Part<Pick>*>(data + sizeof(NoteHead));
  }
  template <class Word>
  [[nodiscard]] FERRY_HD auto* scales() const {
    return reinterpret_cast<Part<Word>*>(picks() + pick_count);
  }
};

}  // namespace ferry::core
