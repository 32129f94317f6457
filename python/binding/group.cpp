#include "group.hpp"

#include <nanobind/stl/vector.h>

#include "outputs.hpp"
#include "waiting.hpp"

namespace ferry::python {
namespace {

constexpr std::initializer_list<Type> kAnyType{};

std::int64_t received_row_bytes(const Tokens& tokens) {
  return tokens.received_columns() * (tokens.quantizer == Quantizer::none ? size_of(tokens.rows.type) : 1);
}

Sent start(Group& group, bool split, const Tokens& tokens, const Routing& routing, const Launch& launch,
           const Outputs& outputs) {
  return split ? group.send_dispatch(tokens, routing, launch, outputs)
               : Sent{group.dispatch(tokens, routing, launch, outputs)};
}

Sent start(Group& group, bool split, const Tokens& tokens, const Route& route, const Launch& launch,
           const Outputs& outputs) {
  return split ? group.send_redispatch(tokens, route, launch, outputs)
               : Sent{group.redispatch(tokens, route, launch, outputs)};
}

}  // namespace

Hook::Hook(Pending pending, nb::object tensors)
    : tensors_(std::move(tensors)), pending_(shared_and_waiting(std::move(pending))) {}

void Hook::receive(std::uintptr_t stream) {
  const nb::object tensors = std::exchange(tensors_, nb::none());
  if (const std::shared_ptr<Pending> pending = std::move(pending_))
    without_gil([&] { pending->receive(stream_at(stream)); });
}

TensorGroup::TensorGroup(Membership membership, GroupOptions options, Torch torch)
    : torch_(std::move(torch)), masks_(options.on_loss == OnLoss::mask) {
  options.interrupted = check_signals;
  without_gil([&] { group_ = shared_and_waiting(Group(std::move(membership), std::move(options))); });
}

std::shared_ptr<Group> TensorGroup::open() const {
  if (!group_) throw InvalidArgument("ferry: the group is closed");
  return group_;
}

void TensorGroup::close() { group_.reset(); }

Launch TensorGroup::read(const LaunchArguments& launch) const {
  return {.stream = stream_at(launch.stream),
          .sms = torch_.small_integer(launch.sms, "sms"),
          .after = launch.after ? std::optional(stream_at(*launch.after)) : std::nullopt,
          .waits = torch_.optional_view(launch.waits, {"waits", 1, {Type::int64}}),
          .send_may_wait = true};
}

Route TensorGroup::read(const TensorRoute& route) const {
  Route whole = route.shape;
  whole.table = {torch_.view(route.table, {"the route's table", 1, {Type::int32}}), nullptr};
  if (route.origins.is_none()) {
    whole.table.rows = whole.table_words();
    whole.origins.data = static_cast<std::int32_t*>(whole.table.data) + whole.table.rows;
  } else {
    whole.origins = {torch_.view(route.origins, {"the route's origins", 2, {Type::int32}}), nullptr};
  }
  return whole;
}

nb::object TensorGroup::refuse(const std::string& reason, const LaunchArguments& launch) const {
  const std::shared_ptr<Group> group = open();
  Launch where{.stream = stream_at(launch.stream)};
  if (launch.after) where.after = stream_at(*launch.after);
  Pending pending;
  without_gil([&] {
    if (!launch.split) group->refuse(reason, where);
    pending = group->refuse_send(reason, where);
  });
  return nb::cast(Hook(std::move(pending), nb::none()));
}

// Until `call` sets `entered`, the engine knows nothing of it, and whatever goes wrong has to be refused
// here.
template <class Call>
auto TensorGroup::in_turn(const LaunchArguments& launch, Call call) {
  bool entered = false;
  using Result = decltype(call(entered));
  try {
    return call(entered);
  } catch (const Complaint& complaint) {
    return Result{.hook = refuse(complaint.what(), launch)};
  } catch (const nb::python_error& error) {
    if (entered || !error.matches(PyExc_Exception)) throw;
    return Result{.hook =
                      refuse(fmt::format("could not go on: {}", nb::repr(error.value()).c_str()), launch)};
  }
}

Forecast* TensorGroup::forecast_for(const Routing& routing) {
  const bool waits = routing.max_tokens == 0 || routing.sync;
  return waits && routing.layout != Layout::slabs && !masks_ ? &forecasts_[routing.layout] : nullptr;
}

// `way()` reads the routing or the route.
template <class Way>
Dispatched TensorGroup::send(const TokenArguments& arguments, const Way& way, nb::handle way_tensors,
                             const LaunchArguments& launch, const OutputArguments& wishes) {
  constexpr bool kFresh = std::is_same_v<decltype(way()), Routing>;
  const std::shared_ptr<Group> group = open();
  return in_turn(launch, [&](bool& entered) {
    const Tokens tokens{
        torch_.view(arguments.x, {"x", 2, arguments.quantizer == Quantizer::none ? kAnyType : kSummable}),
        torch_.optional_view(arguments.scales, {"scales"}),
        torch_.optional_view(arguments.weights, {"weights", 2, {Type::float32}}),
        arguments.quantizer,
        torch_.small_integer(arguments.scale_group, "scale_group"),
        torch_.optional_view(arguments.global_scale, {"global_scale", 1, {Type::float32}})};
    const auto how = way();
    Forecast* const forecast = forecast_for(how);
    const std::int64_t expected_rows = forecast != nullptr ? forecast->rows(received_row_bytes(tokens)) : 0;
    OutputMaker made(torch_, arguments, tokens, wishes, expected_rows > 0);
    const Outputs outputs{
        .zero_padding = wishes.zero_padding,
        .scale_order = wishes.scale_order,
        .experts = wishes.experts,
        .expert_load = torch_.optional_view(wishes.expert_load, {"expert_load", 1, {Type::int32}}),
        .all_rank_ends = torch_.optional_view(wishes.all_rank_ends, {"all_rank_ends", 2, {Type::int32}}),
        .allocator = made.allocator(),
        .expected_rows = expected_rows};
    const Launch where = read(launch);

    Sent sent;
    entered = true;
    without_gil([&] {
      sent = start(*group, launch.split, tokens, how, where, outputs);
      if (!launch.split || !raised_in_callback()) return;
      // A send that found no memory raises from its hook, like any other that is refused. Ctrl-C does not.
      if (with_gil(callback_was_interrupted)) {
        sent = {};  // which may wait
      } else {
        raised_in_callback() = nullptr;
      }
    });

    made.trim(sent.received.route);
    if (forecast != nullptr) forecast->note(sent.received.route.rows);
    Dispatched result;
    if (sent.received.route.ranks > 0) {
      result = {made[Part::rows], made[Part::scales], made[Part::experts], made[Part::weights]};
      if (kFresh)
        result.route = nb::cast(TensorRoute{sent.received.route, made[Part::table], made[Part::origins]});
      if (kFresh) result.host_counts = nb::cast(sent.received.host_expert_counts);
    }
    if (!launch.split) return result;
    result.hook =
        nb::cast(Hook(std::move(sent.pending),
                      nb::make_tuple(result.rows, result.scales, result.experts, result.weights, result.route,
                                     way_tensors, wishes.expert_load, wishes.all_rank_ends, launch.waits)));
    return result;
  });
}

Dispatched TensorGroup::dispatch(const TokenArguments& tokens, const RoutingArguments& routing,
                                 const LaunchArguments& launch, const OutputArguments& outputs) {
  const auto way = [&] {
    return Routing{.picks = torch_.view(routing.picks, {"picks", 2, {Type::int64, Type::int32, Type::byte}}),
                   .experts = torch_.small_integer(routing.experts, "experts"),
                   .placement = routing.placement ? routing.placement->table : nullptr,
                   .layout = routing.layout,
                   .alignment = torch_.small_integer(routing.alignment, "alignment"),
                   .max_tokens = torch_.integer(routing.max_tokens, "max_tokens"),
                   .max_rows = torch_.integer(routing.max_rows, "max_rows"),
                   .sync = routing.sync};
  };
  return send(tokens, way, nb::none(), launch, outputs);
}

Dispatched TensorGroup::redispatch(const TokenArguments& tokens, const TensorRoute& route,
                                   const LaunchArguments& launch, const OutputArguments& outputs) {
  return send(tokens, [&] { return read(route); }, route.table, launch, outputs);
}

Combined TensorGroup::combine(nb::handle rows, nb::handle weights, nb::handle values,
                              const TensorRoute& route, const SumArguments& arguments,
                              const LaunchArguments& launch) {
  const std::shared_ptr<Group> group = open();
  return in_turn(launch, [&](bool& entered) {
    const Route along = read(route);
    const auto slab_rows = along.layout == Layout::slabs ? std::optional(along.slab_rows) : std::nullopt;
    const ExpertRows sent{
        torch_.view(rows, {"rows", 2, kSummable, slab_rows}),
        torch_.optional_view(weights, {"weights", 1, {Type::float32}, slab_rows}),
        torch_.optional_view(
            values, {"values", along.layout == Layout::compact ? 2 : 1, {Type::float32}, slab_rows})};

    const Type type = sent.rows.type;
    Sum sum{.weights = torch_.optional_view(arguments.weights, {"token_weights", 2, {Type::float32}}),
            .round_once = arguments.round_once,
            .add_pick_values = arguments.add_values};
    if (!nb::isinstance<nb::tuple>(arguments.biases)) {
      sum.biases[0] = torch_.optional_view(arguments.biases, {"bias", 2, {type}});
    } else if (nb::len(arguments.biases) == sum.biases.size()) {
      sum.biases = {torch_.optional_view(arguments.biases[0], {"bias[0]", 2, {type}}),
                    torch_.optional_view(arguments.biases[1], {"bias[1]", 2, {type}})};
    } else {
      throw Complaint("passed a tuple of {} for bias; expected a tensor or two", nb::len(arguments.biases));
    }

    Combined result{arguments.out};
    const auto make = [&](nb::object& tensor, Type made, std::int64_t columns) {
      tensor = torch_.empty(Form::dense(along.tokens, columns), torch_.dtype_of(made));
      return View{torch_.data_of(tensor), made, along.tokens, columns};
    };
    sum.out = result.out.is_none() ? make(result.out, type, sent.rows.columns)
                                   : torch_.view(result.out, {"out", 2, {type}});
    if (sent.pick_values) sum.pick_values = make(result.values, Type::float32, along.picks);
    const Launch where = read(launch);

    Pending pending;
    entered = true;
    without_gil([&] {
      if (!launch.split) return group->combine(sent, along, sum, where);
      pending = group->send_combine(sent, along, sum, where);
    });
    if (!launch.split) return result;
    result.hook =
        nb::cast(Hook(std::move(pending), nb::make_tuple(result.out, result.values, route.table,
                                                         arguments.weights, arguments.biases, launch.waits)));
    return result;
  });
}

// A call that involves no peer.
template <class Call>
auto TensorGroup::out_of_turn(const char* action, Call call) {
  const std::shared_ptr<Group> group = open();
  try {
    return call(group);
  } catch (const Complaint& complaint) {
    throw InvalidArgument(
        fmt::format("ferry: rank {0}: {1}: rank {0} {2}", group->rank(), action, complaint.what()),
        group->rank());
  }
}

nb::tuple TensorGroup::count(nb::handle picks, nb::handle experts, std::uintptr_t stream) {
  return out_of_turn("count", [&](const std::shared_ptr<Group>& group) {
    const Routing routing{.picks = torch_.view(picks, {"picks", 2, kIntegers}),
                          .experts = torch_.small_integer(experts, "experts")};
    const nb::object of_ranks = torch_.empty(Form::dense(group->ranks()), torch_.dtype_of(Type::int32));
    const nb::object of_experts =
        torch_.empty(Form::dense(std::clamp(routing.experts, 0, kMaxExperts)), torch_.dtype_of(Type::int32));
    const nb::object mask =
        torch_.empty(Form::dense(routing.picks.rows, group->ranks()), torch_.dtype_of(Type::byte));
    const PickCounts counts{View{torch_.data_of(of_ranks), Type::int32, group->ranks()},
                            View{torch_.data_of(of_experts), Type::int32, routing.experts},
                            View{torch_.data_of(mask), Type::byte, routing.picks.rows, group->ranks()}};
    without_gil([&] { group->count(routing, counts, stream_at(stream)); });
    return nb::make_tuple(of_ranks, of_experts, mask);
  });
}

void TensorGroup::list_masked(nb::handle flags, std::uintptr_t stream) {
  out_of_turn("list_masked", [&](const std::shared_ptr<Group>& group) {
    const View view = torch_.view(flags, {"flags", 1, {Type::int32}});
    without_gil([&] { group->list_masked(view, stream_at(stream)); });
  });
}

nb::object TensorGroup::lost_tokens(const TensorRoute& route, std::uintptr_t stream) {
  return out_of_turn("lost_tokens", [&](const std::shared_ptr<Group>& group) {
    const Route along = read(route);
    nb::object flags = torch_.empty(Form::dense(along.tokens), torch_.dtype_of(Type::byte));
    const View view{torch_.data_of(flags), Type::byte, along.tokens};
    without_gil([&] { group->flag_lost_tokens(along, view, stream_at(stream)); });
    return flags;
  });
}

void TensorGroup::barrier(const LaunchArguments& launch) {
  const std::shared_ptr<Group> group = open();
  const Launch where = read(launch);
  without_gil([&] { group->barrier(where); });
}

}  // namespace ferry::python
