// The grids of the launches that take no lane.
#include <fmt/format.h>

#include "cuda/geometry.hpp"
#include "ferry/error.hpp"

namespace ferry::gpu {
namespace {

constexpr i32 kCopyWarps = kCopyThreads / 32;

// A team for each warp, with no buffer yet.
template <class Call>
Geometry lay_out(const Call& call, i32 warps) {
  const core::AgentNeeds needs = core::needs_of(call);
  Geometry geometry{.table_bytes = core::table_bytes(call), .shifts = {}};
  Teams& teams = geometry.shifts[0].senders;
  teams = {.count = warps, .note_offset = kTeamControlBytes + (needs.terms + 2) * i32{sizeof(core::Term)}};
  teams.bytes = teams.buffer_offset = round_up(teams.note_offset + needs.note_bytes, kBufferAlignment);
  teams.aligned = aligned(call.row_bytes, call.rows, call.out);
  geometry.shared_bytes = geometry.table_bytes + warps * teams.bytes;
  return geometry;
}

// Cuts rows into equal pieces of at most `most` bytes.
i32 piece_of(i32 row_bytes, i32 most) {
  return round_up(ceil_div(row_bytes, ceil_div(row_bytes, most)), kBufferAlignment);
}

template <class Call>
Geometry with_buffers(const Call& call, Resources resources) {
  Geometry geometry = lay_out(call, kCopyWarps);
  const i32 room =
      (resources.shared_bytes - geometry.shared_bytes) / kCopyWarps / kBufferAlignment * kBufferAlignment;
  if (room <= 0) {
    throw SystemError(
        fmt::format("a block's shared memory is too small for {} experts on this GPU", call.groups.experts));
  }
  geometry.piece_bytes = piece_of(call.row_bytes, room);
  geometry.shifts[0].senders.bytes += geometry.piece_bytes;
  geometry.shared_bytes += kCopyWarps * geometry.piece_bytes;
  return geometry;
}

}  // namespace

Grid grid_of(const core::CountCall& call, Resources /*resources*/) {
  return {{.shared_bytes = core::table_bytes(call), .shifts = {}}, 1};
}

Grid grid_of(const core::ScatterCall& call, Resources resources) {
  const i32 wanted = std::max(call.tokens, ceil_div(call.label_count, kCopyThreads));
  return {with_buffers(call, resources), std::clamp(wanted, 1, resources.blocks)};
}

Grid grid_of(const core::SlabCall& call, Resources resources) {
  return {with_buffers(call, resources), std::clamp(call.groups.rows, 1, resources.blocks)};
}

// A warp for each piece, which its lanes load all at once.
Grid grid_of(const core::GatherCall& call, Resources /*resources*/) {
  constexpr i32 kWarps = kGatherThreads / 32;
  Geometry geometry = lay_out(call, kWarps);
  geometry.shifts[0].senders.aligned &= aligned(0, call.addends);
  geometry.piece_bytes = piece_of(call.row_bytes, kSumVectors * 16 * 32);
  const i64 pieces = i64{call.tokens} * ceil_div(call.row_bytes, geometry.piece_bytes);
  return {geometry, static_cast<i32>(std::clamp<i64>(ceil_div<i64>(pieces, kWarps), 1, 1 << 20))};
}

}  // namespace ferry::gpu
