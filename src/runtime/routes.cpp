#include "runtime/routes.hpp"

#include <numeric>

#include "runtime/arguments.hpp"
#include "runtime/messages.hpp"

namespace ferry {
namespace {

core::TableLayout layout_of(const Route& route) {
  return {route.ranks, route.experts, route.local_experts, route.tokens * route.picks};
}

View part_of(const Route& route, i64 first, i64 words) {
  if (route.table.data == nullptr) return {nullptr, Type::int32};
  return {static_cast<i32*>(route.table.data) + first, Type::int32, words};
}

}  // namespace

View Route::rank_ends() const { return part_of(*this, 0, ranks); }
View Route::expert_counts() const { return part_of(*this, layout_of(*this).expert_counts, local_experts); }
View Route::expert_ends() const { return part_of(*this, layout_of(*this).expert_ends, local_experts); }
i64 Route::table_words() const { return layout_of(*this).words; }

}  // namespace ferry

namespace ferry::runtime {

i32 picks_a_token(std::string_view name, const ConstView& view) {
  check_columns(name, view, kMaxPicks);
  check_range("the number of tokens", view.rows, 0, kMaxGroupPicks / view.columns);
  return static_cast<i32>(view.columns);
}

Placement make_placement(Engine& engine, std::span<const int> owners) {
  const i32 ranks = engine.ranks();
  const auto fail = [&](const std::string& what) { throw_invalid(engine.rank(), "place: " + what); };
  if (owners.empty() || owners.size() > kMaxExperts) {
    fail(fmt::format("owners has {} entries; expected 1 to {}", owners.size(), kMaxExperts));
  }

  PlacementTable table{static_cast<i32>(owners.size()),     2166136261U,
                       std::vector<i32>(ranks + 1),         engine.options().device,
                       engine.backend().hardware().ordinal, nullptr};
  for (i32 expert = 0; expert < table.experts; ++expert) {
    const i32 owner = owners[expert];
    if (owner < 0 || owner >= ranks)
      fail(fmt::format("owners[{}] is {}; expected 0 to {}", expert, owner, ranks - 1));
    ++table.first_seats[owner + 1];
    table.hash = (table.hash ^ static_cast<u32>(owner)) * 16777619U;  // FNV-1a
  }
  table.hash |= 1U << 31U;
  std::partial_sum(table.first_seats.begin(), table.first_seats.end(), table.first_seats.begin());

  std::vector<i32> next = table.first_seats;
  std::vector<core::Home> homes;
  homes.reserve(owners.size());
  for (const i32 owner : owners) homes.push_back({static_cast<i16>(next[owner]++), static_cast<i16>(owner)});

  // Kernels on any stream read a table, so its memory serves only a later table, and only once they have
  // ended.
  const auto seats = std::as_bytes(std::span(table.first_seats));
  const auto places = std::as_bytes(std::span(homes));
  table.storage = engine.pool().allocate(seats.size() + places.size(), engine.table_timeline());
  engine.backend().wait_for_calls();
  engine.backend().copy(table.storage.get(), seats.data(), seats.size());
  engine.backend().copy(static_cast<byte*>(table.storage.get()) + seats.size(), places.data(), places.size());
  return std::make_shared<const PlacementTable>(std::move(table));
}

core::Seating seating_of(const Placement& placement, i32 experts, i32 ranks) {
  if (!placement) return {experts, ranks};
  const auto* const first_seats = static_cast<const i32*>(placement->storage.get());
  return {experts, ranks, reinterpret_cast<const core::Home*>(first_seats + ranks + 1), first_seats};
}

i32 local_experts(const Placement& placement, i32 experts, i32 rank, i32 ranks) {
  const core::Seating on_host(experts, ranks, nullptr, placement ? placement->first_seats.data() : nullptr);
  return on_host.first_seat(rank + 1) - on_host.first_seat(rank);
}

void check_placement(const Engine& engine, const Placement& placement, i32 experts) {
  if (!placement) return;
  if (placement->experts != experts || std::ssize(placement->first_seats) != engine.ranks() + 1) {
    throw Objection("passed a placement of {} experts on {} ranks; expected {} on {}", placement->experts,
                    placement->first_seats.size() - 1, experts, engine.ranks());
  }
  if (placement->device != engine.options().device ||
      placement->ordinal != engine.backend().hardware().ordinal) {
    throw Objection("passed a placement that was made for another device; make it with this group");
  }
}

void check_route(const Engine& engine, const Route& route) {
  if (route.table.data == nullptr) throw Objection("passed a route that no dispatch has made");
  if (route.rank != engine.rank() || route.ranks != engine.ranks()) {
    throw Objection("passed the route of rank {} of {}; expected its own, of {} ranks", route.rank,
                    route.ranks, engine.ranks());
  }
  check_placement(engine, route.placement, route.experts);
  const backend::Backend& backend = engine.backend();
  input(backend, ConstView(route.table), {"route.table", {Type::int32}, route.table_words(), 1});
  input(backend, ConstView(route.origins),
        {"route.origins", {Type::int32}, kAny, core::kFirstRow + route.picks});
}

void follow(core::Call& call, const Route& route) {
  core::Shape& shape = call.header.shape;
  shape.layout = route.layout;
  shape.picks = route.picks;
  shape.experts = route.experts;
  shape.alignment = route.alignment;
  shape.placement = route.placement ? route.placement->hash : 0;
  call.header.tokens = static_cast<i32>(route.tokens);
  if (route.table.data == nullptr) return;
  const core::TableLayout layout = layout_of(route);
  call.plan = static_cast<core::Pick*>(part_of(route, layout.plan, 0).data);
  call.crossings = static_cast<i32*>(part_of(route, layout.crossings, 0).data);
  call.ledger = {static_cast<i32*>(part_of(route, layout.ledger, 0).data), route.ranks};
  call.origins = strided(route.origins);
}

}  // namespace ferry::runtime
