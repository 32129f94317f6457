// The host's side of a combine: check the arguments, choose how the rows leave, launch.
#include <algorithm>
#include <cmath>

#include "runtime/calls.hpp"
#include "runtime/routes.hpp"

namespace ferry::runtime {
namespace {

void take_arrays(core::CombineCall& call, const backend::Backend& backend, const ExpertRows& rows,
                 const Route& route, const Sum& sum) {
  const bool compact = route.layout == Layout::compact;
  if (compact && sum.weights) {
    throw Objection(
        "passed weights by token with the compact layout, whose rows each stand for several picks");
  }
  if (rows.pick_values.has_value() != sum.pick_values.has_value()) {
    throw Objection("passed only one of ExpertRows::pick_values and Sum::pick_values");
  }

  const Type type = rows.rows.type;
  const i64 columns = rows.rows.columns;
  // The caller may have moved the rows of an expanded layout, and rewritten the origins to match.
  const i64 least = route.layout == Layout::expanded ? std::min<i64>(route.rows, 1) : route.rows;
  call.rows = input(backend, rows.rows, {"rows", kFloats, least, kAny, true, true});
  const i64 count = route.layout == Layout::expanded ? rows.rows.rows : route.rows;
  call.row_count = static_cast<i32>(std::min<i64>(count, INT32_MAX));
  call.most_received = static_cast<i32>(std::min<i64>(route.origins.rows, INT32_MAX));
  call.row_weights = input(backend, rows.weights, {"ExpertRows::weights", {Type::float32}, count, 1, true});
  call.values = input(backend, rows.pick_values,
                      {"ExpertRows::pick_values", {Type::float32}, count, compact ? route.picks : 1, true});

  call.out = output(backend, sum.out, {"out", {type}, route.tokens, columns, false, true});
  call.pick_weights =
      input(backend, sum.weights, {"Sum::weights", {Type::float32}, route.tokens, route.picks});
  call.biases[0] = input(backend, sum.biases[0], {"biases[0]", {type}, route.tokens, columns, false, true});
  call.biases[1] = input(backend, sum.biases[1], {"biases[1]", {type}, route.tokens, columns, false, true});
  call.out_values =
      output(backend, sum.pick_values, {"Sum::pick_values", {Type::float32}, route.tokens, route.picks});
  call.add_values = sum.add_pick_values && compact;

  core::Shape& shape = call.header.shape;
  shape.operation = core::Operation::combine;
  shape.type = type;
  shape.row_bytes = row_bytes("rows", rows.rows);
  shape.columns = static_cast<i32>(columns);
  shape.weights = sum.pick_values.has_value();
  shape.each_row = !compact && (sum.round_once || sum.weights);
  if (rows.weights && shape.each_row) {
    throw Objection(
        "passed weights by row where every row travels, which would round twice; pass them by token");
  }
  call.pullable = compact && !rows.weights;
}

// The tokens that the rank would receive if all ranks had as many and picked at random, and a margin.
i64 fair_share(const Route& route) {
  constexpr double kMargin = 1.4;
  const double misses = std::pow(1 - 1.0 / route.ranks, route.picks);
  return static_cast<i64>(kMargin * (1 - misses) * static_cast<double>(route.ranks * route.tokens));
}

void choose_slices(core::CombineCall& call, i32 sms) {
  constexpr i32 kLeastBytes = 1024;
  const core::Format& format = call.format;
  const core::Shape& shape = call.header.shape;
  const i32 tokens = call.header.tokens;
  // A slot is handed back by one gatherer, so none may be used twice.
  const bool one_lap =
      i64{tokens} * (shape.each_row ? shape.picks : 1) <=
      std::min(format.ring(core::Way::streamed).slots.value(), format.ring(core::Way::direct).slots.value());
  const i32 wanted =
      one_lap && format.pieces() == 1 ? std::min(sms, core::kCrewsOfASmallCall) / std::max(tokens, 1) : 1;
  const i32 share = ceil_div(format.piece_bytes(), std::max(wanted, 1));
  call.slice_bytes = round_up<i32>(std::max(share, kLeastBytes), core::WindowLayout::kLine);
  call.slices = core::Divisor(ceil_div(format.piece_bytes(), call.slice_bytes));
}

void choose_delivery(core::CombineCall& call, Turn& turn, const Route& route, Delivery delivery) {
  const core::Shape& shape = call.header.shape;
  if (delivery == Delivery::direct && !call.pullable) {
    throw Objection("asked for direct delivery of rows that it must sum or weight first");
  }
  if (call.pullable) call.offer = turn.offer(call.rows, route.rows, shape.row_bytes);
  // No rank gets back more tokens than it sent, or than this one received.
  const i64 messages = std::min(route.max_tokens, route.origins.rows) * (shape.each_row ? route.picks : 1);
  turn.choose_way(call, messages, route.max_tokens, call.offer.in_pool());
  if (call.header.ahead) call.offer = {};
  if (!call.header.ahead) call.fair_share = fair_share(route);
}

}  // namespace

Pending combine(Engine& engine, const ExpertRows& rows, const Route& route, const Sum& sum,
                const Launch& launch, Mode mode) {
  Turn turn(engine, core::Operation::combine, launch, mode);
  core::CombineCall call;
  call.lane = turn.lane();
  return turn.take([&] {
    check_route(engine, route);
    turn.choose_sms(route.sms);
    follow(call, route);
    call.waits = turn.waits();
    take_arrays(call, engine.backend(), rows, route, sum);
    call.format = core::Format(call.header.shape, engine.layout());
    choose_delivery(call, turn, route, launch.delivery);
    choose_slices(call, turn.spare_sms(call, route.max_tokens, call.most_received));
    return turn.complete(call, mode == Mode::split ? std::make_shared<Route>(route) : nullptr);
  });
}

}  // namespace ferry::runtime
