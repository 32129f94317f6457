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
};

Teams form_teams(const core::Call& call, i32 blocks, const Wish& wish) {
  const auto lay_out = [&](i32 count) {
    Teams teams{.count = count, .warps = wish.warps / count};
    teams.streams = core::streams_an_agent(call.lane.ranks, count * blocks);
    teams.note_offset = kTeamControlBytes + core::Desk::bytes(call.legs(), teams.streams);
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

template <class Call>
Geometry base_of(const Call& call, Resources resources) {
  return {.table_bytes = core::table_bytes(call), .shared_bytes = resources.shared_bytes, .shifts = {}};
}

Shift& shift_of(Geometry& geometry, Duty duty) { return geometry.shifts[static_cast<int>(duty)]; }

void size_planning(Geometry& geometry, const core::DispatchCall& call, i32 blocks) {
  constexpr i32 kWarps = kDispatchThreads / 32;
  // One block numbers this many picks in less time than a barrier of the grid takes.
  constexpr i32 kPicksABlock = 2048;
  const core::Shape& shape = call.header.shape;
  const i32 picks = call.header.tokens * shape.picks;
  const i32 keys = call.keys();
  const i32 room = (geometry.shared_bytes - geometry.table_bytes) / i32{sizeof(i32)} - 1;
  if (room < keys)
    throw SystemError(
        fmt::format("a block's shared memory is too small for {} experts on this GPU", shape.experts));
  geometry.plan_blocks =
      std::clamp(picks / kPicksABlock, 1, std::min(blocks, core::LaneState::kScratchWords / (keys + 1)));
  geometry.plan_warps = std::clamp(ceil_div(picks, 32), 1, std::min(kWarps, room / keys));
}

}  // namespace

Geometry geometry_of(const core::DispatchCall& call, Resources resources) {
  constexpr i32 kWarps = kDispatchThreads / 32;
  Geometry geometry = base_of(call, resources);
  size_planning(geometry, call, resources.blocks);

  const i32 room = geometry.shared_bytes - geometry.table_bytes;
  const core::Shape& shape = call.header.shape;
  const i32 received = call.format.piece_bytes();
  const i32 sent = received * shape.source_bytes_a_byte();
  const auto copiers = [&](i32 bytes, i32 warps, i32 piece) {
    Teams teams = form_teams(call, resources.blocks, {bytes, warps, warps, piece, piece});
    teams.warps = 1;
    return teams;
  };
  shift_of(geometry, Duty::send).senders = copiers(room, kWarps, sent);
  shift_of(geometry, Duty::receive).receivers = copiers(room, kWarps, received);
  Shift& both = shift_of(geometry, Duty::both);
  both.senders = copiers(room / 2, kWarps / 2, sent);
  both.receivers =
      copiers(room - both.senders.count * both.senders.bytes, kWarps - both.senders.count, received);
  if (call.header.relays) {
    shift_of(geometry, Duty::all) = {copiers(room / 3, kWarps / 3, sent),
                                     copiers(room / 3, kWarps / 3, received),
                                     copiers(room / 3, kWarps / 3, received)};
  }

  // More teams than fill the link only queue up, and push each other's rows out of the cache.
  if (call.header.tokens > both.senders.count * resources.blocks &&
      call.offer.pool_offset != core::Offer::kStaged) {
    thin_out(both.senders, call, resources.blocks, 8 * resources.filling_blocks);
    thin_out(both.receivers, call, resources.blocks, 12 * resources.filling_blocks);
  }
  return geometry;
}

Geometry geometry_of(const core::CombineCall& call, Resources resources) {
  constexpr i32 kWarps = kCombineThreads / 32;
  Geometry geometry = base_of(call, resources);
  const core::Shape& shape = call.header.shape;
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
                             {bytes, warps, presums ? most : warps, piece, presums ? least : piece});
    if (!presums) teams.warps = 1;
    return teams;
  };
  const auto gatherers = [&](i32 bytes, i32 warps, i32 rows_at_once, i32 most) {
    return form_teams(call, resources.blocks, {bytes, warps, most, piece * rows_at_once, least});
  };
  shift_of(geometry, Duty::send).senders = repliers(room, kWarps, kMaxSummers);
  shift_of(geometry, Duty::receive).receivers = gatherers(room, kWarps, 3, kMaxGatherers);
  // Beside senders, a gatherer takes a token in one round where it can, and so frees its slots soonest.
  const Teams senders = repliers(room * (presums ? 70 : 50) / 100, kWarps * 2 / 3, kMaxSummers);
  shift_of(geometry, Duty::both) = {
      senders,
      gatherers(room - senders.count * senders.bytes, kWarps - senders.count * senders.warps,
                std::min(shape.picks, 6), kMaxGatherers),
      {}};
  if (call.header.relays) {
    const Teams summers = gatherers(room / 3, kWarps / 3, 1, kMaxOfThree);
    shift_of(geometry, Duty::all) = {repliers(room / 3, kWarps / 3, kMaxOfThree), summers, summers};
  }
  return geometry;
}

Geometry geometry_of(const core::BareCall& call, Resources resources) {
  Geometry geometry = base_of(call, resources);
  geometry.shared_bytes = geometry.table_bytes;
  return geometry;
}

}  // namespace ferry::gpu
