// The calls that the kernels of lean.cu and thrifty.cu take. `FERRY_IS_LEAN` and `once_if_lean` count on all
// of this.
//
// The launcher also keeps from them rows that bulk copies cannot move.
#pragma once

#include <algorithm>

#include "cuda/geometry.hpp"

namespace ferry::gpu {

// `expert_side` is the role that serves queues. Each of its agents will get one stream, and each queue needs
// one.
template <class Call>
bool has_lean_shape(const Call& call, const Geometry& geometry, i32 blocks, Teams Shift::* expert_side) {
  const i32 ranks = call.lane.ranks;
  const core::Shape& shape = call.header.shape;
  const auto has_enough_agents = [&](const Shift& shift) {
    const i32 agents = (shift.*expert_side).count * blocks;
    return agents == 0 || agents >= ranks;
  };
  const i32 counted_experts = shape.operation == core::Operation::combine ? 0 : shape.experts;
  return !call.lane.spans_nodes() && !call.lane.masks() && ranks <= kCombineClerks && shape.picks <= kWarp &&
         call.format.pieces() == 1 && core::Tables::bytes_of_copy(ranks, counted_experts) != 0 &&
         std::ranges::all_of(geometry.shifts, has_enough_agents);
}

inline bool is_lean(const core::DispatchCall& call, const Geometry& geometry, i32 blocks) {
  const core::Shape& shape = call.header.shape;
  return has_lean_shape(call, geometry, blocks, &Shift::receivers) && call.reader.seating.is_even() &&
         !call.reader.is_mask() && (shape.scales == 0 || shape.scale_size == sizeof(u32));
}

inline bool is_lean(const core::CombineCall& call, const Geometry& geometry, i32 blocks) {
  return has_lean_shape(call, geometry, blocks, &Shift::senders) && call.header.shape.type == Type::bfloat16;
}

inline bool is_lean(const core::BareCall& /*call*/, const Geometry& /*geometry*/, i32 /*blocks*/) {
  return false;
}

}  // namespace ferry::gpu
