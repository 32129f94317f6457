// The two roles that move a dispatch's rows.
#pragma once

#include "core/dispatch_outputs.hpp"
#include "core/queues.hpp"

namespace ferry::core {

// Token side: reads each token once, and writes it once to every rank that it picks.
template <class Agent>
class Scatter {
 public:
  FERRY_HD Scatter(Agent& agent, const DispatchCall& call, const Frame& frame, Post post)
      : agent_(agent),
        call_(call),
        frame_(frame),
        walk_(post, call.header.tokens, call.format.pieces()),
        legs_(agent, frame, agent.desk().legs) {}

  [[nodiscard]] FERRY_HD bool done() const { return walk_.done(); }
  [[nodiscard]] FERRY_HD Stall stall() const { return legs_.stall(); }

  FERRY_HD bool step() {
    const Item item = walk_.item();
    const Format::Span bytes = call_.format.bytes_of(item.piece);
    auto& mover = agent_.mover();
    if (!loaded_) {
      mover.recycle();
      load(item, bytes);
      loaded_ = true;
    }
    if (!legs_.open()) return false;

    const i32 scale_bytes = call_.format.scales_of(item.piece).size * call_.header.shape.scale_size;
    mover.store(legs_.data(), legs_.size(), bytes.size, call_.format.note_bytes());
    legs_.deliver(bytes.size, scale_bytes, call_.format.note_bytes());
    loaded_ = false;
    walk_.advance();
    return true;
  }

 private:
  FERRY_HD void load(Item item, Format::Span bytes) {
    const Shape& shape = call_.header.shape;
    auto& mover = agent_.mover();
    const bool casts = shape.quantizer != Quantizer::none;
    const i32 size = casts ? size_of(shape.type) : 1;
    const byte* const row = call_.rows.address(item.token) + i64{bytes.first} * size;
    mover.fetch(row, bytes.size * size, Reuse::none);
    write_note_and_legs(item, bytes.first);
    mover.await();
    if (casts)
      mover.cast(
          {bytes.size, shape.type, shape.quantizer, Note<byte>{mover.note(), shape.picks}.scales<byte>()});
  }

  // Every destination gets the same note, and picks out what concerns it.
  FERRY_HD void write_note_and_legs(Item item, i32 first_byte) {
    const Shape& shape = call_.header.shape;
    const Note<byte> note{agent_.mover().note(), shape.picks};
    if (agent_.lane() == 0) note.head() = {item.token};

    const Format::Span scales = call_.format.scales_of(item.piece);
    with_word(shape.scale_size, [&]<class Word>(Word) {
      for (const i32 i : by_lane(agent_, call_.scales ? scales.size : 0)) {
        note.scales<Word>()[i] = call_.scales.at<Word>(item.token, scales.first + i);
      }
    });

    const Pick* const plan = call_.plan + i64{item.token} * shape.picks;
    for (const i32 k : by_lane(agent_, shape.picks)) {
      Pick pick = plan[k];
      pick.weight = shape.weights ? call_.weights.at<float>(item.token, k) : 0;
      note.picks()[k] = pick;
    }
    legs_.set(pack(
        agent_, shape.picks, 0, [&](i32 k) { return plan[k]; },
        [](const Pick& pick) { return pick.last != 0; },
        [&](i32, const Pick& pick, i32 place) {
          legs_.data()[place] = leg_of(pick, item.piece, first_byte);
        }));
  }

  [[nodiscard]] FERRY_HD Leg leg_of(const Pick& pick, i32 piece, i32 first_byte) const {
    const Peer& peer = frame_.peers[pick.rank];
    Leg leg = outgoing(frame_, call_.format, pick.rank, piece, pick.token_in_rank);
    if (peer.way_out == Way::direct) {
      const i32 row = call_.header.shape.layout == Layout::compact
                          ? peer.ledger.first_there + pick.token_in_rank
                          : row_of(call_, frame_, frame_.lane.rank, pick);
      leg.row = peer.rows + row * peer.row_stride + first_byte;
    }
    return leg;
  }

  Agent& agent_;
  const DispatchCall& call_;
  const Frame& frame_;
  TokenWalk walk_;
  Legs<Agent, Awaited::credit> legs_;
  bool loaded_ = false;
};

// Expert side: unpacks each note as it lands, and copies the row to wherever it is not yet.
template <class Agent>
class Unpack {
 public:
  FERRY_HD Unpack(Agent& agent, const DispatchCall& call, const Frame& frame, Post post)
      : agent_(agent), call_(call), frame_(frame), walk_(agent, frame, post, call.format.pieces()) {}

  [[nodiscard]] FERRY_HD bool done() const { return walk_.done(); }
  [[nodiscard]] FERRY_HD Stall stall() const { return {Awaited::rows, walk_.rank()}; }

  FERRY_HD bool step() {
    return walk_.step([&] {
      const Item item = walk_.item();
      const Leg message = incoming(frame_, call_.format, walk_.rank(), item.piece, item.token);
      if (!Message::is_open(agent_, frame_, message)) return false;
      unpack(message, item);
      return true;
    });
  }

 private:
  using Message = Legs<Agent, Awaited::rows>;

  FERRY_HD void unpack(const Leg& message, Item item) {
    const Format::Span bytes = call_.format.bytes_of(item.piece);
    const bool staged = message.row != nullptr;
    auto& mover = agent_.mover();
    mover.recycle();
    mover.fetch_note(message.note, call_.format.note_bytes());
    if (staged) mover.fetch(message.row, bytes.size, Reuse::soon);
    mover.await();

    const Note<const byte> note{mover.fetched_note(), call_.header.shape.picks};
    Leg* const places = agent_.desk().legs;
    const i32 count = find_places(note, message.rank, item, places);
    // A direct sender has written the last place already.
    const i32 copies = staged ? count : count - 1;
    if (!staged && copies > 0) mover.fetch(places[copies].row, bytes.size, Reuse::none);
    write_scales(note, item.piece, places, count);
    if (copies > 0) {
      mover.await();
      mover.store(places, copies, bytes.size, 0);
    }
    agent_.sync();
    if (agent_.lane() == 0) Message::credit(agent_, frame_, message);
  }

  // Lists the token's rows here in pick order, and labels them.
  FERRY_HD i32 find_places(Note<const byte> note, i32 source, Item item, Leg* places) {
    const Shape& shape = call_.header.shape;
    const i32 me = frame_.lane.rank;
    const i32 first_seat = call_.reader.seating.first_seat(me);
    const i32 token = frame_.peers[source].ledger.first_here + item.token;
    const i32 first_byte = call_.format.bytes_of(item.piece).first;
    const bool compact = shape.layout == Layout::compact;
    const bool labels = item.piece == 0;
    const bool origins = labels && call_.fresh();
    const auto is_here = [&](const Pick& pick) { return pick.valid() && pick.rank == me; };

    for (const i32 k : by_lane(agent_, labels ? shape.picks : 0)) {
      if (is_here(note.picks()[k])) continue;
      if (compact) label(call_, token, k, -1, 0);
      if (origins) call_.origins.at<i32>(token, kFirstRow + k) = -1;
    }
    const i32 count = pack(
        agent_, shape.picks, 0, [&](i32 k) { return note.picks()[k]; }, is_here,
        [&](i32 k, const Pick& pick, i32 place) {
          const i32 row = compact ? token : row_of(call_, frame_, source, pick);
          places[place] = {.row = call_.out_rows.address(row) + first_byte, .number = row};
          if (labels) label(call_, row, compact ? k : 0, pick.seat - first_seat, pick.weight);
          if (!origins) return;
          call_.origins.at<i32>(token, kFirstRow + k) = row;
          if (place > 0) return;
          call_.origins.at<i32>(token, kSourceToken) = source * call_.max_tokens + note.head().token;
          call_.origins.at<i32>(token, kFirstInRank) = pick.in_rank;
        });
    agent_.sync();
    return compact ? 1 : count;
  }

  FERRY_HD void write_scales(Note<const byte> note, i32 piece, const Leg* places, i32 count) {
    const Format::Span scales = call_.format.scales_of(piece);
    if (scales.size == 0) return;
    with_word(call_.header.shape.scale_size, [&]<class Word>(Word) {
      for (const i32 place : below(count)) {
        const Output row = call_.out_scales.of_row(places[place].number);
        for (const i32 i : by_lane(agent_, scales.size)) {
          row.at<Word>(0, scales.first + i) = note.scales<Word>()[i];
        }
      }
    });
  }

  Agent& agent_;
  const DispatchCall& call_;
  const Frame& frame_;
  QueueWalk<Agent> walk_;
};

}  // namespace ferry::core
