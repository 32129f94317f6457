// Placements and routes on the host: making a table, and checking what a caller hands back.
#pragma once

#include "runtime/engine.hpp"

namespace ferry {

struct PlacementTable {
  i32 experts;
  u32 hash;                      // never 0
  std::vector<i32> first_seats;  // a rank each, and one more
  Device device;
  i32 ordinal;
  std::shared_ptr<void> storage;  // on the device: `first_seats`, and then a home an expert
};

namespace runtime {

// Row numbers are 32-bit. These keep the picks of all ranks, and their padding, below 2^31.
inline constexpr i64 kMaxGroupPicks = i64{1} << 30;
inline constexpr i64 kMaxAlignment = i64{1} << 16;

// Throws an `Objection` if the picks or the tokens are too many.
i32 picks_a_token(std::string_view name, const ConstView& view);

Placement make_placement(Engine& engine, std::span<const int> owners);

core::Seating seating_of(const Placement& placement, i32 experts, i32 ranks);
i32 local_experts(const Placement& placement, i32 experts, i32 rank, i32 ranks);

// Throws an `Objection` unless `placement` is null or fits the group.
void check_placement(const Engine& engine, const Placement& placement, i32 experts);

// Throws an `Objection` unless a dispatch on this rank could have made `route`.
void check_route(const Engine& engine, const Route& route);

// Gives `call` the arrays of `route`, and what it says of the shape.
void follow(core::Call& call, const Route& route);

}  // namespace runtime
}  // namespace ferry
