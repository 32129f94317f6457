#include "cuda/geometry.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/queues.hpp"
#include "ferry/error.hpp"

namespace ferry::gpu {
namespace {

using core::Duty;

// What a role asks of a block.
struct Wish {
  i32 shared_bytes;
  i32 warps;
  i32 max_teams;
  i32 buffer_bytes;  // of each team, where there is room
  i32 min_buffer_bytes;
  i32 batch = 1;
  i32 legs_a_piece = 0;
};

Teams form_teams(const core::Call& call, i32 blocks, const Wish& wish) {
  const auto lay_out = [&](i32 count) {
    Teams teams{.count = count, .warps = wish.warps / count, .batch = wish.batch};
    teams.streams = core::streams_an_agent(call.lane.ranks, count * blocks);
    teams.note_offset = kTeamControlBytes +
                        core::Desk::bytes(call.legs(), teams.streams, (wish.batch - 1) * wish.legs_a_piece);
    teams.buffer_offset = round_up(teams.note_offset + call.format.note_bytes(), kBufferAlignment);
    teams.bytes = wish.shared_bytes / count / kBufferAlignment * kBufferAlignment;
    return teams;
  };
  const auto buffer_of = [](const Teams& teams) { return teams.bytes - teams.buffer_offset; };
  const i32 buffer = std::max(wish.buffer_bytes, wish.min_buffer_bytes);
  i32 count = std::clamp(wish.shared_bytes / buffer, 1, std::min(wish.max_teams, wish.warps));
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
  geometry.plan_stretch = ceil_div(rounds, blocks) * kWarp;
  // Each block and warp that takes part lengthens a prefix sum.
  const i32 stretches = ceil_div(std::max(picks, 1), geometry.plan_stretch);
  geometry.plan_blocks = ceil_div(stretches, warps);
  geometry.plan_warps = ceil_div(stretches, geometry.plan_blocks);
}

// The teams of a dispatch that fill the link, and the pieces that share a fence.
struct Pace {
  i32 senders;
  i32 receivers;
  i32 batch;
};

// A piece takes its sender about as long however few bytes it becomes, so light pieces need more senders.
Pace pace_of(const core::DispatchCall& call, Resources resources) {
  const core::Shape& shape = call.header.shape;
  const i32 copies = shape.layout == Layout::compact ? std::min(shape.picks, call.lane.ranks) : shape.picks;
  const i32 bytes = copies * call.format.piece_bytes();
  return {.senders = (bytes <= 16 << 10 ? 12 : 8) * resources.filling_blocks,
          .receivers = 16 * resources.filling_blocks,
          .batch = std::max(shortage(resources) / 2, bytes <= 8 << 10 ? 2 : 1)};
}

}  // namespace

Geometry geometry_of(const core::DispatchCall& call, Resources resources) {
  Geometry geometry = base_of(call, resources);
  size_planning(geometry, call, resources);

  const i32 all_warps = resources.warps;
  const i32 room = geometry.shared_bytes - geometry.table_bytes;
  const core::Shape& shape = call.header.shape;
  const i32 received = call.format.piece_bytes();
  const i32 sent = received * shape.source_bytes_a_byte();
  const auto copiers = [&](i32 bytes, i32 warps, i32 piece, i32 batch = 1) {
    Teams teams = form_teams(call, resources.blocks, {bytes, warps, warps, piece, piece, batch, shape.picks});
    teams.warps = 1;
    teams.bytes = teams.buffer_offset + piece;
    return teams;
  };
  // A block that plans alone sends nothing, where the others can load their first pieces meanwhile.
  const bool planner_rests =
      call.fresh() && call.header.ahead && geometry.plan_blocks == 1 && resources.blocks >= 8;
  const i32 first_block = planner_rests ? 1 : 0;
  const Pace pace = pace_of(call, resources);
  const auto scatterers = [&](i32 bytes, i32 warps) {
    warps = share_of_block(call, call.header.tokens, resources.blocks - first_block, warps);
    Teams teams = copiers(bytes, warps, sent, pace.batch);
    teams.first_block = first_block;
    return teams;
  };
  shift_of(geometry, Duty::send).senders = scatterers(room, all_warps);
  shift_of(geometry, Duty::receive).receivers = copiers(room, all_warps, received);
  Shift& both = shift_of(geometry, Duty::both);
  both.senders = scatterers(room / 2, all_warps / 2);
  // More teams than fill the link only queue up, and push each other's rows out of the cache.
  const bool fills = call.header.tokens > both.senders.count * resources.blocks && call.offer.in_pool();
  if (fills) thin_out(both.senders, call, resources.blocks, pace.senders);
  // What the senders leave of their half goes to the receivers.
  both.receivers =
      copiers(room - both.senders.count * both.senders.bytes, all_warps - both.senders.count, received);
  if (fills) thin_out(both.receivers, call, resources.blocks, pace.receivers);
  // A few senders that go ahead keep their warps and memory, so that the receivers need not wait for them.
  const bool few = both.senders.count == shift_of(geometry, Duty::send).senders.count &&
                   both.senders.count <= all_warps / 4;
  if (call.header.ahead && call.steps.open && call.steps.exchange && few)
    shift_of(geometry, Duty::send) = shift_of(geometry, Duty::receive) = both;
  if (call.header.relays) {
    const Teams third = copiers(room / 3, all_warps / 3, received);
    shift_of(geometry, Duty::all) = {scatterers(room / 3, all_warps / 3), third, third};
  }
  return lined_up(geometry);
}

Geometry geometry_of(const core::CombineCall& call, Resources resources) {
  Geometry geometry = base_of(call, resources);
  const core::Shape& shape = call.header.shape;
  const i32 all_warps = resources.warps;
  const i32 room = geometry.shared_bytes - geometry.table_bytes;
  const i32 piece = call.format.piece_bytes();
  // A sum takes its rows in as many rounds as the buffer needs, and has to keep the result beside them.
  const i32 least = piece + (shape.picks + 2) * kBufferAlignment;
  const bool presums = !call.pullable && !shape.each_row;

  // These keep a shift within `Teams::barriers`.
  constexpr i32 kMaxSummers = 8;
  constexpr i32 kMaxGatherers = 6;
  constexpr i32 kMaxOfThree = 4;
  const auto repliers = [&](i32 bytes, i32 warps, i32 most) {
    Teams teams = form_teams(call, resources.blocks,
                             {bytes, warps, presums ? most : warps, piece, presums ? least : piece,
                              shortage(resources), shape.each_row ? shape.picks : 1});
    if (!presums) teams.warps = 1;
    return teams;
  };
  const auto gatherers = [&](i32 bytes, i32 warps, i32 rows_at_once, i32 most) {
    return form_teams(call, resources.blocks, {bytes, warps, most, piece * rows_at_once, least});
  };
  // A small batch has few teams, each of which takes in a token's rows at once and sums them on many warps.
  shift_of(geometry, Duty::send).senders =
      repliers(room, all_warps, share_of_block(call, call.most_received, resources.blocks, kMaxSummers));
  shift_of(geometry, Duty::receive).receivers = gatherers(
      room, all_warps, 3, share_of_block(call, call.header.tokens, resources.blocks, kMaxGatherers));
  // Where few tokens have two rows on one rank, there is little to sum, and each warp may as well send.
  const bool seldom_sums = !call.row_weights && 2 * shape.picks <= call.lane.ranks;
  const i32 sending_warps = all_warps * 2 / 3;
  const Teams senders =
      repliers(presums ? room * 7 / 10 : room / 2, sending_warps, seldom_sums ? sending_warps : kMaxSummers);
  // Beside senders, a gatherer takes a token in one round where it can, and so frees its slots soonest. Where
  // blocks are short, more gatherers take up to three.
  constexpr i32 kRowsInOneRound = 6;
  const i32 rows = std::min({shape.picks, shape.each_row ? shape.picks : call.lane.ranks, kRowsInOneRound});
  shift_of(geometry, Duty::both) = {
      senders,
      gatherers(room - senders.count * senders.bytes, all_warps - senders.count * senders.warps,
                ceil_div(rows, std::min(shortage(resources), 3)), kMaxGatherers),
      {}};
  if (call.header.relays) {
    const Teams summers = gatherers(room / 3, all_warps / 3, 1, kMaxOfThree);
    shift_of(geometry, Duty::all) = {repliers(room / 3, all_warps / 3, kMaxOfThree), summers, summers};
  }
  return lined_up(geometry);
}

Geometry geometry_of(const core::BareCall& call, Resources resources) {
  Geometry geometry = base_of(call, resources);
  geometry.shared_bytes = geometry.table_bytes;
  return geometry;
}

}  // namespace ferry::gpu
