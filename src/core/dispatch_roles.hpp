// The two roles that move a dispatch's rows.
#pragma once

#include "core/columns.hpp"
#include "core/relay.hpp"

namespace ferry::core {

// Whether it is the receiver that adds the lower ranks' picks to a pick's place. A sender that goes ahead has
// not seen their counts, and in a group that masks it may have seen other ranks' than the receiver.
FERRY_HD bool receiver_counts(const Frame& frame, bool ahead) { return ahead || frame.lane.masks(); }

template <class Mover>
FERRY_HD void fetch_piece(Mover& mover, const DispatchCall& call, Item item) {
  const Format::Span source = call.format.source_of(item.piece);
  mover.recycle();
  mover.fetch(call.rows.address(item.token) + source.first, source.size, Source::lasts);
}

// Quantizes the piece that has been taken in, and leaves its scales in the note.
template <class Mover>
FERRY_HD void quantize_piece(Mover& mover, const DispatchCall& call, Item item) {
  const Shape& shape = call.header.shape;
  // With a scale a row, it goes once round the row's pieces and comes back to its own.
  const i32 pieces = call.format.pieces();
  float largest = 0;
  for (i32 left = shape.quantization.group == 0 ? pieces : 0, piece = item.piece; left > 0; --left) {
    largest = std::max(largest, mover.largest(call.format.columns_of(piece), shape.type));
    if (pieces == 1) break;
    piece = piece + 1 < pieces ? piece + 1 : 0;
    fetch_piece(mover, call, {piece, item.token});
    mover.await();
  }
  mover.cast({call.format.columns_of(item.piece), shape.type, shape.quantization,
              Note<byte>{mover.note(), shape.picks}.scales<byte>(), largest,
              call.global_scale ? call.global_scale.at<float>(0) : 1});
}

// Token side: reads each token once, and writes it once to every rank that it picks.
template <class Agent>
class Scatter {
 public:
  FERRY_HD Scatter(Agent& agent, const DispatchCall& call, const Frame& frame, Post post)
      : agent_(agent),
        call_(call),
        frame_(frame),
        walk_(post, call.header.tokens, call.format.pieces()),
        legs_(agent, frame) {}

  [[nodiscard]] FERRY_HD bool done() const { return walk_.done(); }
  [[nodiscard]] FERRY_HD Stall stall() const {
    if (has_plan_) return legs_.stall(FERRY_WAIT_FOR(credit));
    return {FERRY_WAIT_FOR(own_plan), frame_.lane.rank, 1,
            load_relaxed<Scope::rank>(frame_.lane.state->planned)};
  }

  FERRY_HD bool step() {
    const bool sent = send(walk_.item());
    legs_.settle(call_.format, !sent || done());
    return sent;
  }

 private:
  FERRY_HD bool send(Item item) {
    auto& mover = agent_.mover();
    if (!std::exchange(loaded_, true)) load(item);
    if (!sees_plan()) return false;
    if (!std::exchange(listed_, true)) list_legs(item);
    if (!legs_.open()) return false;

    mover.await();
    const i32 bytes = call_.format.bytes_of(item.piece).size;
    const i32 scale_bytes = call_.format.scales_of(item.piece).size * call_.header.shape.scale_size;
    walk_.advance(agent_);
    if (!done()) prefetch(walk_.item());
    mover.store(legs_.data(), legs_.size(), bytes, call_.format.note_bytes());
    legs_.defer(call_.format, bytes, scale_bytes);
    loaded_ = listed_ = false;
    return true;
  }

  // The loads of a token wait for each other, so each is worth having in the cache.
  FERRY_HD void prefetch(Item item) {
    const Shape& shape = call_.header.shape;
    const Format::Span source = call_.format.source_of(item.piece);
    agent_.mover().prefetch(call_.rows.address(item.token) + source.first, source.size);
    const Format::Span scales = call_.format.scales_of(item.piece);
    for (const i32 i : by_lane(agent_, call_.scales ? scales.size : 0)) {
      agent_.prefetch_word(call_.scales.address(item.token, scales.first + i));
    }
    for (const i32 k : by_pick(agent_, shape.picks)) {
      agent_.prefetch_word(call_.picks_of(item.token) + k);
      if (shape.weights) agent_.prefetch_word(call_.weights.address(item.token, k));
    }
  }

  // This much needs no plan.
  FERRY_HD void load(Item item) {
    const Shape& shape = call_.header.shape;
    auto& mover = agent_.mover();
    fetch_piece(mover, call_, item);
    walk_.claim(agent_, frame_.lane.state->claimed);
    if (agent_.lane() == 0) note().head() = {item.token};
    if (agent_.lane() < shape.picks) {
      if (has_plan_) agent_.fetch_word(call_.picks_of(item.token) + agent_.lane());
      if (shape.weights) agent_.fetch_word(call_.weights.address(item.token, agent_.lane()));
    }
    if (call_.scales) note_scales(item.token, call_.format.scales_of(item.piece));
    if (!shape.quantization) return;
    mover.await();
    quantize_piece(mover, call_, item);
  }

  FERRY_HD bool sees_plan() {
    if (has_plan_) return true;
    has_plan_ = agent_.vote(load_acquire<Scope::rank>(frame_.lane.state->planned) == 0) == 0;
    return has_plan_;
  }

  [[nodiscard]] FERRY_HD Note<byte> note() const { return {agent_.mover().note(), call_.header.shape.picks}; }

  // Every destination gets the same note, and picks out what concerns it.
  FERRY_HD void list_legs(Item item) {
    legs_.set(pack(
        agent_, call_.header.shape.picks, 0, [&](i32 k) { return note_pick(item.token, k); },
        [](const Pick& pick) { return pick.last != 0; },
        [&](i32 k, const Pick& pick, i32 place) { legs_.data()[place] = leg_of(k, pick, item.piece); }));
  }

  FERRY_HD void note_scales(i32 token, Format::Span scales) {
    const i32 size = call_.header.shape.scale_size;
    copy_words<Reuse::soon>(agent_,
                            {call_.scales.address(token, scales.first), 0, call_.scales.column_stride},
                            {note().template scales<byte>(), 0, size}, scales.size, size);
  }

  FERRY_HD Pick note_pick(i32 token, i32 k) {
    const Shape& shape = call_.header.shape;
    Pick pick = call_.picks_of(token)[k];
    const float weight = shape.weights ? call_.weights.at<float>(token, k) : 0;
    Pick noted = pick;
    if (pick.valid() && !call_.header.ahead) pick.in_expert += frame_.lower[pick.seat];
    if (!receiver_counts(frame_, call_.header.ahead)) noted.in_expert = pick.in_expert;
    noted.weight = weight;
    note().picks()[k] = noted;
    return as_it_crosses(call_, frame_, pick, i64{token} * shape.picks + k);
  }

  [[nodiscard]] FERRY_HD Leg leg_of(i32 k, const Pick& pick, i32 piece) const {
    const Peer& peer = frame_.peers[pick.rank];
    u32 message = pick.token_in_rank;
    if (piece > 0)
      message += piece * (call_.header.ahead ? call_.ledger.sent().tokens_to(pick.rank) : peer.messages_out);
    Leg leg = outgoing(frame_, call_.format, frame_.track(pick.rank, peer.way_out), message);
    if (frame_.holds_rows_of(pick.rank)) leg.row = nullptr;
    if (peer.way_out != Way::direct) return leg;
    const bool compact = call_.header.shape.layout == Layout::compact;
    const i32 row = compact ? peer.ledger.first_there + pick.token_in_rank : row_of(call_, frame_, pick);
    leg.row = peer.rows + row * peer.row_stride + call_.format.bytes_of(piece).first;
    // The receiver will read the row back if the token has another pick there.
    for (const i32 earlier : below(compact ? 0 : k)) {
      const Pick other = note().picks()[earlier];
      if (other.valid() && other.rank == pick.rank) leg.reuse = Agent::kReadBack;
    }
    return leg;
  }

  Agent& agent_;
  const DispatchCall& call_;
  const Frame& frame_;
  ClaimingWalk walk_;
  Deliveries<Agent> legs_;
  bool loaded_ = false;
  bool listed_ = false;
  // Rows that go ahead do not wait for the header, so their senders hear of the plan from crew 0.
  bool has_plan_ = !call_.header.ahead || !call_.fresh();
};

// Expert side: unpacks each note as it lands, and copies the row to wherever it is not yet.
template <class Agent>
class Unpack {
 public:
  // This much needs only `News::queues`, and writes no output.
  FERRY_HD Unpack(Agent& agent, const DispatchCall& call, const Frame& frame, Post post)
      : agent_(agent), call_(call), frame_(frame), walk_(agent, frame, post, call.format.pieces()) {
    taken_ = !frame.lane.masks() && !done() && take_message();
  }

  [[nodiscard]] FERRY_HD bool done() const { return walk_.done(); }
  [[nodiscard]] FERRY_HD Stall stall() const {
    return Message::stall(FERRY_WAIT_FOR(rows), frame_, next_message());
  }

  FERRY_HD bool step() {
    return walk_.step([&] {
      if (frame_.lane.masks() && agent_.vote(is_masked(frame_.lane, walk_.rank())) != 0) return true;
      if (!std::exchange(taken_, false) && !take_message()) return false;
      unpack(walk_.item());
      return true;
    });
  }

 private:
  using Message = Legs<Agent, Awaited::rows>;

  [[nodiscard]] FERRY_HD Leg next_message() const {
    const Track track = track_of_source(frame_, walk_.rank(), frame_.peers[walk_.rank()].way_in);
    return incoming(frame_, call_.format, track, walk_.position(), walk_.end());
  }

  // Starts to fetch the next message, if it has come.
  FERRY_HD bool take_message() {
    message_ = next_message();
    if (!Message::is_open(agent_, frame_, message_)) return false;
    if (frame_.holds_rows_of(walk_.rank())) message_.row = nullptr;
    if (message_.row != nullptr)
      fetch(message_.row, call_.format.bytes_of(walk_.item().piece).size, Source::passes);
    agent_.mover().fetch_note(message_, call_.format.note_bytes());
    return true;
  }

  FERRY_HD void unpack(Item item) {
    const Format::Span bytes = call_.format.bytes_of(item.piece);
    const bool staged = message_.row != nullptr;
    auto& mover = agent_.mover();
    agent_.sync();

    const Note<const byte> note{mover.note(), call_.header.shape.picks};
    Leg* const places = agent_.desk().legs;
    const i32 count = find_places(note, walk_.rank(), item, places);
    // A direct sender has written the last place already, and one that holds its row writes all.
    const i32 written = frame_.holds_rows_of(walk_.rank()) ? count : 1;
    const i32 copies = staged ? count : count - written;
    if (!staged && copies > 0) fetch(original(note, places[copies], bytes), bytes.size, Source::lasts);
    if (!FERRY_CAN_LIST || agent_.common(frame_.listed_rows()) == 0) {
      write_scales(note, item.piece, places, count);
    } else {
      Agent::Idler::wake(frame_.lane.window);  // the clerks, who write them
    }
    mover.await();
    if (copies > 0) mover.store(places, copies, bytes.size, 0);
    agent_.sync();
    if (agent_.lane() == 0) Message::credit(frame_, message_);
    agent_.converge();
  }

  // Of a piece that its sender wrote in place. If that has left the cache, this rank's input has not. The
  // input is still there: a rank that writes in place sends and receives in one launch.
  [[nodiscard]] FERRY_HD const byte* original(Note<const byte> note, const Leg& written,
                                              Format::Span bytes) const {
    const bool in_input = Agent::kReadBack == Reuse::none && walk_.rank() == frame_.lane.rank &&
                          !call_.header.shape.quantization;
    return in_input ? call_.rows.address(note.head().token) + bytes.first : written.row;
  }

  FERRY_HD void fetch(const byte* row, i32 bytes, Source source) {
    agent_.mover().recycle();
    agent_.mover().fetch(row, bytes, source);
  }

  // Lists the token's rows here in pick order, and labels them.
  FERRY_HD i32 find_places(Note<const byte> note, i32 source, Item item, Leg* places) {
    const Shape& shape = call_.header.shape;
    const i32 token = frame_.peers[source].ledger.first_here + item.token;
    const i32 first_byte = call_.format.bytes_of(item.piece).first;
    const i32 first_scale = call_.format.scales_of(item.piece).first;
    const i32 count = pack(
        agent_, shape.picks, 0,
        [&](i32 k) {
          const i32 row = row_here(note.picks()[k], source, token);
          if (item.piece == 0) label_pick(note.picks()[k], token, k, row);
          return row;
        },
        [](i32 row) { return row >= 0; },
        [&](i32 k, i32 row, i32 place) {
          if (Agent::kLanes == 1 && place > 0 && shape.layout == Layout::compact) return;  // the same row
          places[place].row = call_.out_rows.address(row) + first_byte;
          places[place].reuse = Reuse::none;
          if (frame_.listed_rows() > 0) {
            list_row(call_, frame_, note.picks()[k].seat, row, Listing::of(frame_, source, item.token));
          } else {
            places[place].note = scales_of_row(call_, frame_, row).address(0, first_scale);
          }
          if (place > 0 || item.piece > 0 || !call_.fresh()) return;
          call_.origins.at<i32>(token, kSourceToken) =
              source * frame_.strides->source_rank + note.head().token;
          call_.origins.at<i32>(token, kFirstInRank) = note.picks()[k].in_rank;
        });
    agent_.sync();
    return shape.layout == Layout::compact ? std::min(count, 1) : count;
  }

  // -1 for a pick of another rank's expert.
  [[nodiscard]] FERRY_HD i32 row_here(const Pick& pick, i32 source, i32 token) const {
    if (!pick.valid() || pick.rank != frame_.lane.rank) return -1;
    // A note from the wire may hold anything.
    const bool checks = frame_.is_remote(source);
    const i32 expert = pick.seat - call_.first_seat();
    if (checks && (expert < 0 || expert >= call_.local_experts)) return -1;
    if (call_.header.shape.layout == Layout::compact) return token;
    if (checks && (pick.in_expert < 0 || pick.in_expert >= frame_.totals[expert])) return -1;
    const bool adds = receiver_counts(frame_, is_ahead(frame_.peers[source].way_in));
    const i32 row = row_of(call_, frame_, pick) + (adds ? picks_below(frame_, pick.seat, source) : 0);
    return checks && static_cast<u32>(row) >= static_cast<u32>(call_.out_row_count) ? -1 : row;
  }

  // All of a token's picks take the same stores, so a warp writes whole sectors.
  FERRY_HD void label_pick(const Pick& pick, i32 token, i32 k, i32 row) {
    const i32 expert = row < 0 ? -1 : pick.seat - call_.first_seat();
    const bool compact = call_.header.shape.layout == Layout::compact;
    if (compact || row >= 0)
      label(call_, compact ? token * call_.header.shape.picks + k : row, expert, row < 0 ? 0 : pick.weight);
    if (call_.fresh()) call_.origins.at<i32>(token, kFirstRow + k) = row;
  }

  FERRY_HD void write_scales(Note<const byte> note, i32 piece, const Leg* places, i32 count) {
    const Format::Span scales = call_.format.scales_of(piece);
    const i32 size = call_.header.shape.scale_size;
    for (const i32 place : below(scales.size > 0 ? count : 0)) {
      const Output there{places[place].note, 0, frame_.strides->scale_column};
      copy_words<Reuse::soon>(agent_, {note.scales<byte>(), 0, size}, there, scales.size, size);
      prefetch_following(there, scales.size, size);  // the expert's next row
    }
  }

  Agent& agent_;
  const DispatchCall& call_;
  const Frame& frame_;
  QueueWalk<Agent> walk_;
  Leg message_;
  bool taken_ = false;
};

}  // namespace ferry::core
