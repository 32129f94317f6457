#include "cuda/geometry.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "core/queues.hpp"
#include "ferry/error.hpp"

namespace ferry::gpu {
namespace {

using core::Duty;

// What some teams may take of a block.
struct Room {
  i32 bytes;
  i32 warps;

  [[nodiscard]] Room share(i32 parts) const { return {bytes / parts, warps / parts}; }
  [[nodiscard]] Room without(const Teams& teams) const {
    return {bytes - teams.count * teams.bytes, warps - teams.count * teams.warps};
  }
};

// What a role asks of that.
struct Wish {
  i32 max_teams;
  i32 buffer_bytes;  // of each team, where there is room
  i32 min_buffer_bytes;
  i32 batch = 1;
  i32 more_legs = 0;  // for the batch's other pieces
};

Teams form_teams(const core::Call& call, i32 blocks, Room room, const Wish& wish) {
  const auto lay_out = [&](i32 count) {
    Teams teams{.count = count, .warps = room.warps / count, .batch = wish.batch};
    teams.streams = core::streams_an_agent(call.lane.ranks, count * blocks);
    teams.note_offset = kTeamControlBytes + core::Desk::bytes(call.legs(), teams.streams, wish.more_legs);
    teams.buffer_offset = round_up(teams.note_offset + call.format.note_bytes(), kBufferAlignment);
    teams.bytes = room.bytes / count / kBufferAlignment * kBufferAlignment;
    return teams;
  };
  const auto buffer_of = [](const Teams& teams) { return teams.bytes - teams.buffer_offset; };
  const i32 buffer = std::max(wish.buffer_bytes, wish.min_buffer_bytes);
  i32 count = std::clamp(room.bytes / buffer, 1, std::min(wish.max_teams, room.warps));
  while (count > 1 && buffer_of(lay_out(count)) < buffer) --count;
  const Teams teams = lay_out(count);
  if (buffer_of(teams) < wish.min_buffer_bytes) {
    throw SystemError(
        fmt::format("a block's shared memory is too small for {} ranks and {} experts on this GPU",
                    call.lane.ranks, call.header.shape.experts));
  }
  return teams;
}

// Leaves about `most` teams in the grid, and enough that none gets more streams than its desk holds.
void thin_out(Teams& teams, const core::Call& call, i32 blocks, i32 most) {
  teams.count = std::min(teams.count, ceil_div(std::max(most, 2 * call.lane.ranks), blocks));
}

// How many times too few the blocks are to fill the link, up to 4. Their teams' latencies then set the pace,
// and otherwise how soon a ring's slots come free.
i32 shortage(Resources resources) { return std::clamp(resources.filling_blocks / resources.blocks, 1, 4); }

// Of the pieces of so many tokens, or `most`.
i32 share_of_block(const core::Call& call, i32 tokens, i32 blocks, i32 most) {
  const i64 items = i64{std::max(tokens, 1)} * call.format.pieces();
  return static_cast<i32>(std::min<i64>(ceil_div<i64>(items, blocks), most));
}

template <class Call>
Geometry base_of(const Call& call, Resources resources) {
  return {.table_bytes = core::table_bytes(call), .shared_bytes = resources.shared_bytes, .shifts = {}};
}

Shift& shift_of(Geometry& geometry, Duty duty) { return geometry.shifts[static_cast<int>(duty)]; }

// Puts each shift's teams one after another.
Geometry lined_up(Geometry geometry) {
  for (Shift& shift : geometry.shifts) {
    i32 warp = 0;
    i32 bytes = 0;
    i32 barrier = 1;  // after that of the block
    for (Teams* const teams : {&shift.senders, &shift.receivers, &shift.relays}) {
      teams->first_warp = std::exchange(warp, warp + teams->count * teams->warps);
      teams->first_byte = std::exchange(bytes, bytes + teams->count * teams->bytes);
      teams->first_barrier = std::exchange(barrier, barrier + teams->barriers());
    }
  }
  return geometry;
}

void size_planning(Geometry& geometry, const core::DispatchCall& call, Resources resources) {
  // A block numbers a pick a thread in each round, and so many rounds take less time than the grid's
  // barriers.
  constexpr i32 kRoundsAlone = 3;
  const core::Shape& shape = call.header.shape;
  const i32 picks = call.header.tokens * shape.picks;
  const i32 keys = call.keys();
  const i32 room = (geometry.shared_bytes - geometry.table_bytes) / i32{sizeof(i32)} - resources.warps;
  if (room < keys)
    throw SystemError(
        fmt::format("a block's shared memory is too small for {} experts on this GPU", shape.experts));
  const i32 warps = std::min(resources.warps, room / keys);
  const i32 rounds = ceil_div(std::max(picks, 1), warps * kWarp);
  const i32 blocks = rounds <= kRoundsAlone
                         ? 1
                         : std::min({rounds, resources.blocks, core::LaneState::kScratchWords / (keys + 1)});
  geometry.picks = core::Divisor(shape.picks);
  geometry.plan_stretch = ceil_div(rounds, blocks) * kWarp;
  // Each block and warp that takes part lengthens a prefix sum.
  const i32 stretches = ceil_div(std::max(picks, 1), geometry.plan_stretch);
  geometry.plan_blocks = ceil_div(stretches, warps);
  geometry.plan_warps = ceil_div(stretches, geometry.plan_blocks);
}

// The teams of a dispatch that fill the link, the pieces that share a fence, and whether rows are prefetched.
struct Pace {
  i32 senders;
  i32 receivers;
  i32 batch;
  bool prefetches;
};

// A piece takes its sender about as long however few bytes it becomes, so light pieces need more senders.
// A prefetch takes an SM as long for each line as to write 32 bytes, so the smallest grids do without it
// for long rows.
Pace pace_of(const core::DispatchCall& call, Resources resources) {
  const core::Shape& shape = call.header.shape;
  const i32 copies = shape.layout == Layout::compact ? std::min(shape.picks, call.lane.ranks) : shape.picks;
  const i32 bytes = copies * call.format.piece_bytes();
  return {.senders = (bytes <= 16 << 10 ? 12 : 8) * resources.filling_blocks,
          .receivers = 16 * resources.filling_blocks,
          .batch = std::max(shortage(resources) / 2, bytes <= 8 << 10 ? 2 : 1),
          .prefetches = shortage(resources) < 4 || call.format.piece_bytes() <= 4 << 10};
}

// A call that sends ahead and receives in one launch.
bool may_overlap(const core::Call& call) {
  return call.header.ahead && call.steps.open && call.steps.exchange;
}

// For senders that keep their buffers. A launch that tells the counts may have to leave the rows to another.
bool holds_own_rows(const core::DispatchCall& call, const Teams& senders, i32 blocks) {
  const i32 tokens = call.header.tokens;
  const bool one_each = call.format.pieces() == 1 && tokens <= senders.count * (blocks - senders.first_block);
  // With fewer bytes a block, the longer kernel costs more than the stores that it saves.
  const bool gains = i64{tokens} * call.format.piece_bytes() >= i64{24 << 10} * blocks;
  return one_each && gains && !call.steps.tally;
}

// A dispatch's teams are single warps, each with a buffer for one piece.
class DispatchTeams {
 public:
  DispatchTeams(const core::DispatchCall& call, Resources resources, i32 plan_blocks)
      : call_(call),
        blocks_(resources.blocks),
        pace_(pace_of(call, resources)),
        // A block that plans alone sends nothing, where the others can load their first pieces meanwhile.
        first_block_(call.fresh() && call.header.ahead && plan_blocks == 1 &&
                             blocks_ >= core::kCrewsOfASmallCall
                         ? 1
                         : 0) {}

  [[nodiscard]] Teams senders(Room room) const {
    room.warps = share_of_block(call_, call_.header.tokens, blocks_ - first_block_, room.warps);
    const i32 source_bytes = call_.format.piece_bytes() * call_.header.shape.source_bytes_a_byte();
    Teams teams = copiers(room, source_bytes, pace_.batch);
    teams.first_block = first_block_;
    teams.prefetches = pace_.prefetches;
    return teams;
  }

  [[nodiscard]] Teams receivers(Room room) const { return copiers(room, call_.format.piece_bytes(), 1); }

  // What the senders leave of their half goes to the receivers.
  [[nodiscard]] Shift both(Room room) const {
    Shift shift{.senders = senders(room.share(2))};
    // More teams than fill the link only queue up, and push each other's rows out of the cache.
    const bool fills = call_.header.tokens > shift.senders.count * blocks_ && call_.offer.in_pool();
    if (fills) thin_out(shift.senders, call_, blocks_, pace_.senders);
    shift.receivers = receivers(room.without(shift.senders));
    if (fills) thin_out(shift.receivers, call_, blocks_, pace_.receivers);
    return shift;
  }

 private:
  [[nodiscard]] Teams copiers(Room room, i32 piece, i32 batch) const {
    Teams teams = form_teams(call_, blocks_, room,
                             {.max_teams = room.warps,
                              .buffer_bytes = piece,
                              .min_buffer_bytes = piece,
                              .batch = batch,
                              .more_legs = (batch - 1) * call_.header.shape.picks});
    teams.warps = 1;
    teams.bytes = teams.buffer_offset + piece;
    return teams;
  }

  const core::DispatchCall& call_;
  i32 blocks_;
  Pace pace_;
  i32 first_block_;
};

// A combine's teams sum, on as many warps as they can get.
class CombineTeams {
 public:
  CombineTeams(const core::CombineCall& call, Resources resources) : call_(call), resources_(resources) {}

  // A small batch has few teams, each of which takes in a token's rows at once and sums them on many warps.
  [[nodiscard]] Teams senders_alone(Room room) const {
    const i32 needed = share_of_block(call_, call_.most_received, resources_.blocks, room.warps);
    return senders({room.bytes, presums_ ? room.warps : needed}, std::min(needed, +kMaxSummers));
  }
  [[nodiscard]] Teams gatherers_alone(Room room) const {
    return gatherers(room, 3, share_of_block(call_, call_.header.tokens, resources_.blocks, kMaxGatherers));
  }

  // The same teams side by side, if each can still take a token in one round.
  [[nodiscard]] std::optional<Shift> side_by_side(Room room, Teams senders, Teams gatherers) const {
    const i32 sending_warps = room.warps / 3;
    if (senders.count > sending_warps) return std::nullopt;
    senders.warps = presums_ ? sending_warps / senders.count : 1;
    senders.bytes = senders.buffer_offset + (presums_ ? buffer_for(shape_.picks) : piece_);
    room = room.without(senders);
    gatherers.warps = room.warps / gatherers.count;
    gatherers.bytes = room.bytes / gatherers.count / kBufferAlignment * kBufferAlignment;
    if (gatherers.bytes < gatherers.buffer_offset + buffer_for(rows_a_token())) return std::nullopt;
    return Shift{.senders = senders, .receivers = gatherers};
  }

  [[nodiscard]] Shift both(Room room) const {
    // Where few tokens have two rows on one rank, there is little to sum, and each warp may as well send.
    const bool seldom_sums = !call_.row_weights && 2 * shape_.picks <= call_.lane.ranks;
    const Room for_senders{presums_ ? room.bytes * 7 / 10 : room.bytes / 2, room.warps * 2 / 3};
    const Teams sending = senders(for_senders, seldom_sums ? for_senders.warps : kMaxSummers);
    // Beside senders, a gatherer takes a token in one round where it can, and so frees its slots soonest.
    // Where blocks are short, more gatherers take up to three.
    const i32 rows = ceil_div(std::min(rows_a_token(), +kRowsInOneRound), std::min(shortage(resources_), 3));
    return {.senders = sending, .receivers = gatherers(room.without(sending), rows, kMaxGatherers)};
  }

  [[nodiscard]] Shift with_relays(Room room) const {
    const Teams summers = gatherers(room.share(3), 1, kMaxOfThree);
    return {senders(room.share(3), kMaxOfThree), summers, summers};
  }

 private:
  // These keep a shift's barriers below `kClerksBarrier`.
  static constexpr i32 kMaxSummers = 8;
  static constexpr i32 kMaxGatherers = 6;
  static constexpr i32 kMaxOfThree = 4;

  static constexpr i32 kRowsInOneRound = 6;

  [[nodiscard]] i32 rows_a_token() const {
    return shape_.each_row ? shape_.picks : std::min(shape_.picks, call_.lane.ranks);
  }
  [[nodiscard]] i32 buffer_for(i32 rows) const {
    return std::max(least_buffer_, std::min(rows, +kRowsInOneRound) * piece_);
  }

  // Those that have nothing to sum are a warp each.
  [[nodiscard]] Teams senders(Room room, i32 most_that_sum) const {
    Teams teams = form_teams(call_, resources_.blocks, room,
                             {.max_teams = presums_ ? most_that_sum : room.warps,
                              .buffer_bytes = piece_,
                              .min_buffer_bytes = presums_ ? least_buffer_ : piece_,
                              .batch = shortage(resources_),
                              .more_legs = (core::batch_for(shortage(resources_), !call_.header.ahead) - 1) *
                                           (shape_.each_row ? shape_.picks : 1)});
    if (!presums_) teams.warps = 1;
    return teams;
  }

  [[nodiscard]] Teams gatherers(Room room, i32 rows_at_once, i32 most) const {
    return form_teams(
        call_, resources_.blocks, room,
        {.max_teams = most, .buffer_bytes = piece_ * rows_at_once, .min_buffer_bytes = least_buffer_});
  }

  const core::CombineCall& call_;
  Resources resources_;
  const core::Shape& shape_ = call_.header.shape;
  bool presums_ = !call_.pullable && !shape_.each_row;
  i32 piece_ = call_.format.piece_bytes();
  // A sum takes its rows in as many rounds as the buffer needs, and has to keep the result beside them.
  i32 least_buffer_ = piece_ + (shape_.picks + 2) * kBufferAlignment;
};

}  // namespace

Geometry geometry_of(const core::DispatchCall& call, Resources resources) {
  Geometry geometry = base_of(call, resources);
  size_planning(geometry, call, resources);
  const Room room{geometry.shared_bytes - geometry.table_bytes, resources.warps};
  const DispatchTeams teams(call, resources, geometry.plan_blocks);
  const Teams senders = shift_of(geometry, Duty::send).senders = teams.senders(room);
  const Shift both = shift_of(geometry, Duty::both) = teams.both(room);
  // A few senders that go ahead keep their warps and memory, so that the receivers need not wait for them.
  const bool few = senders.count == both.senders.count && senders.count <= room.warps / 4;
  shift_of(geometry, Duty::receive) =
      may_overlap(call) && few ? both : Shift{.receivers = teams.receivers(room)};
  geometry.holds_own_rows = may_overlap(call) && few && holds_own_rows(call, senders, resources.blocks);
  if (call.header.relays) {
    const Teams third = teams.receivers(room.share(3));
    shift_of(geometry, Duty::all) = {teams.senders(room.share(3)), third, third};
  }
  return lined_up(geometry);
}

Geometry geometry_of(const core::CombineCall& call, Resources resources) {
  Geometry geometry = base_of(call, resources);
  const Room room{geometry.shared_bytes - geometry.table_bytes, resources.warps};
  const CombineTeams teams(call, resources);
  Teams& senders = shift_of(geometry, Duty::send).senders = teams.senders_alone(room);
  Shift& receive = shift_of(geometry, Duty::receive) = {.receivers = teams.gatherers_alone(room)};
  if (const auto shift =
          may_overlap(call) ? teams.side_by_side(room, senders, receive.receivers) : std::nullopt) {
    senders = shift->senders;
    receive = *shift;
  }
  shift_of(geometry, Duty::both) = teams.both(room);
  if (call.header.relays) shift_of(geometry, Duty::all) = teams.with_relays(room);
  return lined_up(geometry);
}

Geometry geometry_of(const core::BareCall& call, Resources resources) {
  Geometry geometry = base_of(call, resources);
  geometry.shared_bytes = geometry.table_bytes;
  return geometry;
}

}  // namespace ferry::gpu
