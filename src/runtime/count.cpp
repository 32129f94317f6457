// The host's side of `Group::count`. It takes no turn, so its errors are this rank's alone.
#include "runtime/calls.hpp"
#include "runtime/messages.hpp"
#include "runtime/routes.hpp"

namespace ferry::runtime {

void count(Engine& engine, const Routing& routing, const PickCounts& counts, Stream stream) try {
  backend::Backend& backend = engine.backend();
  const i32 ranks = engine.ranks();
  const ConstView& picks = routing.picks;
  const core::Input ids = input(backend, picks, {"picks", {Type::int32, Type::int64}});
  check_range("experts", routing.experts, 1, kMaxExperts);
  const i32 columns = picks_a_token("picks", picks);
  check_placement(engine, routing.placement, routing.experts);

  const core::CountCall call{
      .reader = {ids, picks.type, columns, routing.experts,
                 seating_of(routing.placement, routing.experts, ranks)},
      .tokens = static_cast<i32>(picks.rows),
      .ranks = ranks,
      .tokens_of_ranks =
          output(backend, counts.tokens_of_ranks, {"tokens_of_ranks", {Type::int32}, ranks, 1}),
      .picks_of_experts =
          output(backend, counts.picks_of_experts, {"picks_of_experts", {Type::int32}, routing.experts, 1}),
      .mask = output(backend, counts.mask, {"mask", {Type::byte}, picks.rows, ranks, false, true})};
  if (counts.mask && picks.rows > 1 && call.mask.row_stride != ranks)
    throw Objection("passed a mask with gaps");
  backend.launch_local(&call, stream);
} catch (const Objection& objection) {
  throw_invalid(engine.rank(), "count", objection.what());
}

}  // namespace ferry::runtime
