// The host's side of a dispatch: check the arguments, size and make the outputs, launch.
#include <algorithm>

#include "runtime/calls.hpp"
#include "runtime/routes.hpp"
#include "runtime/scales.hpp"

namespace ferry::runtime {
namespace {

using core::Operation;

// The route's shape, from the caller's routing.
Route outline(const Engine& engine, const Routing& routing, i64 tokens) {
  const i32 ranks = engine.ranks();
  const bool mask = routing.picks.type == Type::byte;
  if (mask && (routing.experts != 0 || routing.placement || routing.layout != Layout::compact)) {
    throw Objection(
        "passed a mask for picks, which goes with the compact layout, and no experts or placement");
  }
  if (mask && ranks > kMaxPicks) {
    throw Objection("passed a mask of {} ranks, and a mask holds at most {}; pass expert ids", ranks,
                    kMaxPicks);
  }
  const i32 experts = mask ? ranks : routing.experts;
  check_range("experts", experts, 1, kMaxExperts);
  check_columns("picks", routing.picks, kMaxPicks);
  check_range("layout", static_cast<i64>(routing.layout), 0, static_cast<i64>(Layout::slabs));
  check_range("alignment", routing.alignment, 1, kMaxAlignment);
  const i64 token_limit = kMaxGroupPicks / ranks / routing.picks.columns;
  check_range("the number of tokens", tokens, 0, token_limit);
  check_range("max_tokens", routing.max_tokens, 0, token_limit);
  check_range("max_rows", routing.max_rows, 0, INT32_MAX);
  if (routing.max_tokens > 0 && tokens > routing.max_tokens) {
    throw Objection("passed {} tokens, capacity is {}; raise max_tokens or split the batch", tokens,
                    routing.max_tokens);
  }
  const Placement& placement = routing.placement;
  check_placement(engine, placement, experts);

  Route route;
  route.rank = engine.rank();
  route.ranks = ranks;
  route.experts = experts;
  route.local_experts = local_experts(placement, experts, route.rank, ranks);
  route.picks = static_cast<i32>(routing.picks.columns);
  route.id_type = routing.picks.type == Type::int64 ? Type::int64 : Type::int32;
  route.placement = placement;
  route.layout = routing.layout;
  route.alignment = routing.alignment;
  route.tokens = tokens;
  route.max_tokens = routing.max_tokens;
  return route;
}

// The rows of an output, or of each of its slabs, that the host cannot size exactly.
i64 bounded_rows(const Route& route, i64 max_rows) {
  if (max_rows > 0) return max_rows;
  const i64 tokens = route.ranks * route.max_tokens;
  const i64 alignment = route.alignment;
  if (route.layout == Layout::compact) return tokens;
  if (route.layout == Layout::slabs) return round_up(tokens, alignment);
  return route.local_experts == 0
             ? 0
             : (tokens * route.picks + route.local_experts * (alignment - 1)) / alignment * alignment;
}

i64 exact_rows(const Route& route, i64 tokens, std::span<const i32> counts) {
  if (route.layout == Layout::compact) return tokens;
  i64 rows = 0;
  for (const i32 count : counts) {
    const i64 padded = round_up(count, route.alignment);
    rows = route.layout == Layout::slabs ? std::max(rows, padded) : rows + padded;
  }
  return rows;
}

class Dispatcher {
 public:
  Dispatcher(Engine& engine, Operation operation, const Tokens& tokens, const Launch& launch,
             const Outputs& outputs, Mode mode)
      : engine_(engine),
        backend_(engine.backend()),
        tokens_(tokens),
        launch_(launch),
        outputs_(outputs),
        mode_(mode),
        turn_(engine, operation, launch, mode) {
    call_.lane = turn_.lane();
    call_.header.shape.operation = operation;
  }

  Sent along(const Route& route) {
    return complete([&] {
      check_route(engine_, route);
      route_ = route;
      turn_.choose_sms(route.sms);
      take_inputs();
      call_.header.max_rows = static_cast<i32>(route.layout == Layout::slabs ? route.slab_rows : route.rows);
      make_outputs();
    });
  }

  Sent by(const Routing& routing) {
    return complete([&] {
      const bool waits = routing.max_tokens == 0 || routing.sync;
      if (waits) check_that_host_may_wait();
      take_routing(routing);
      take_inputs();
      // A slab keeps the size that the bounds give it, so that its stride does not depend on the data.
      const bool bounded =
          !waits || routing.max_rows > 0 || (route_.layout == Layout::slabs && routing.max_tokens > 0);
      if (bounded) call_.header.max_rows = static_cast<i32>(bounded_rows(route_, routing.max_rows));
      if (routing.max_tokens > 0) call_.header.max_tokens = static_cast<i32>(routing.max_tokens);
      if (!waits) return size_outputs(route_.ranks * route_.max_tokens, call_.header.max_rows);
      make_expected_outputs();
      if (route_.table.data == nullptr) make_table();
      size_outputs_by(wait_for_counts());
    });
  }

 private:
  // `prepare` fills in the call and its outputs.
  template <class Prepare>
  Sent complete(Prepare prepare) {
    Sent sent;
    sent.pending = turn_.take([&] {
      prepare();
      Pending pending;
      if (!as_expected_)
        pending =
            turn_.complete(call_, mode_ == Mode::split ? std::make_shared<Received>(received_) : nullptr);
      sent.received = std::move(received_);
      return pending;
    });
    return sent;
  }

  void check_that_host_may_wait() {
    if (mode_ == Mode::split)
      throw Objection("split a dispatch that waits for its counts; set max_tokens, and not sync");
    if (turn_.capturing()) {
      throw Objection("captured a dispatch that waits for its counts; set max_tokens, and not sync");
    }
    call_.header.host_waits = true;
  }

  void take_routing(const Routing& routing) {
    const bool mask = routing.picks.type == Type::byte;
    const i64 tokens = tokens_.rows.rows;
    call_.reader.ids =
        input(backend_, routing.picks,
              {"picks", {Type::int32, Type::int64, Type::byte}, tokens, mask ? engine_.ranks() : kAny});
    call_.reader.type = routing.picks.type;
    route_ = outline(engine_, routing, tokens);
    route_.sms = turn_.choose_sms(0);
  }

  void take_inputs() {
    core::Shape& shape = call_.header.shape;
    const i64 tokens = route_.tokens;
    follow(call_, route_);
    call_.reader.picks = route_.picks;
    call_.reader.experts = route_.experts;
    call_.reader.seating = seating_of(route_.placement, route_.experts, route_.ranks);
    call_.alignment = core::Divisor(route_.alignment);
    call_.local_experts = route_.local_experts;
    call_.max_tokens = static_cast<i32>(route_.max_tokens);
    call_.zero_padding = outputs_.zero_padding;
    check_range("expected_rows", outputs_.expected_rows, 0, INT32_MAX);

    call_.rows = input(backend_, tokens_.rows, {.name = "rows", .rows = tokens, .dense_rows = true});
    shape.type = tokens_.rows.type;
    shape.row_bytes = row_bytes("rows", tokens_.rows);
    shape.columns = static_cast<i32>(tokens_.rows.columns);
    if (tokens_.scales) {
      call_.scales = input(backend_, *tokens_.scales, {.name = "scales", .rows = tokens});
      shape.scale_size = static_cast<u8>(size_of(tokens_.scales->type));
      shape.scales = row_bytes("scales", *tokens_.scales) / shape.scale_size;
    }
    shape.quantization = quantization_of(tokens_);
    if (shape.quantization) take_quantizer();
    call_.weights = input(backend_, tokens_.weights, {"weights", {Type::float32}, tokens, route_.picks});
    shape.weights = tokens_.weights.has_value();
    if (outputs_.expert_load) {
      const core::Output load =
          output(backend_, *outputs_.expert_load, {"expert_load", {Type::int32}, route_.local_experts, 1});
      if (route_.local_experts > 1 && load.row_stride != sizeof(i32))
        throw Objection("passed expert_load with gaps");
      call_.expert_load = reinterpret_cast<i32*>(load.data);
    }

    call_.all_rank_ends = output(backend_, outputs_.all_rank_ends,
                                 {"all_rank_ends", {Type::int32}, route_.ranks, route_.ranks});
    call_.waits = turn_.waits();

    call_.format = core::Format(shape, engine_.layout());
    const bool in_place = launch_.delivery != Delivery::staged && engine_.link() != Link::pinned_host &&
                          !engine_.masks() && !call_.lane.spans_nodes();
    turn_.choose_way(call_, tokens, route_.max_tokens, in_place);
    // Padding to clear may be far more than the rows.
    if (route_.max_tokens > 0)
      turn_.spare_sms(call_, route_.max_tokens,
                      call_.zero_padding ? INT32_MAX : route_.ranks * route_.max_tokens);
    // Memory belongs to the stream that the call follows: the call comes after all that was done there.
    if (!outputs_.allocator) timeline_ = backend_.timeline(launch_.after.value_or(launch_.stream));
  }

  void take_quantizer() {
    core::Shape& shape = call_.header.shape;
    input(backend_, tokens_.rows, {"rows to quantize", kFloats});
    call_.global_scale = input(backend_, tokens_.global_scale, {"global_scale", {Type::float32}, 1, 1});
    shape.row_bytes = static_cast<i32>(tokens_.received_columns());
    shape.scale_size = sizeof(u32);
    shape.scales = static_cast<i32>(tokens_.received_scale_columns());
  }

  // Its size does not depend on what the peers send.
  void make_table() {
    make(route_.table, Part::table, Type::int32, route_.table_words(), 1);
    call_.rank_ends = static_cast<i32*>(route_.rank_ends().data);
    call_.expert_counts = static_cast<i32*>(route_.expert_counts().data);
    call_.expert_ends = static_cast<i32*>(route_.expert_ends().data);
    follow(call_, route_);
  }

  // A slab's size is part of each row's number, and the ranks of a group that masks may see different counts.
  void make_expected_outputs() {
    const i64 rows = outputs_.expected_rows;
    if (rows == 0 || route_.layout == Layout::slabs || engine_.masks()) return;
    try {
      size_outputs(rows, rows);
      call_.offer.expected_rows = static_cast<i32>(rows);
    } catch (const std::exception&) {  // The call may need less. If not, it will fail again.
      drop_outputs();
    }
  }

  void drop_outputs() {
    received_.rows = received_.scales = received_.experts = received_.weights = route_.origins = {};
    call_.offer = {};
    call_.out_row_count = 0;
  }

  const core::Tally& wait_for_counts() {
    core::Tally& tally = call_.lane.mailbox->tally;
    core::store_relaxed(tally.agreed, 0U);
    turn_.run(call_, {.open = true, .exchange = true, .tally = true});
    backend_.wait(launch_.stream, tally.agreed);
    if (core::load_acquire(tally.agreed) != 0 && !engine_.watchdog().halted()) return tally;
    turn_.end();
    engine_.watchdog().throw_next();
    throw Refused(
        fmt::format("ferry: rank {}: dispatch refused; another call has thrown the reason", route_.rank));
  }

  void size_outputs_by(const core::Tally& tally) {
    const std::span counts(tally.expert_counts, route_.local_experts);
    const bool fixed = route_.layout == Layout::slabs && call_.header.max_rows != core::kUnbounded;
    const i64 rows = fixed ? call_.header.max_rows : exact_rows(route_, tally.tokens, counts);
    as_expected_ = call_.offer.suits(rows);
    if (as_expected_) {
      turn_.end();
    } else if (call_.offer.expected_rows > 0) {
      turn_.join_streams();
      drop_outputs();
    }
    route_.max_tokens = call_.max_tokens = tally.max_tokens;
    received_.host_expert_counts.assign(counts.begin(), counts.end());
    size_outputs(tally.tokens, rows);
  }

  // `rows` counts those of one slab in that layout.
  void size_outputs(i64 tokens, i64 rows) {
    const bool slabs = route_.layout == Layout::slabs;
    route_.slab_rows = slabs ? rows : 0;
    route_.rows = slabs ? rows * route_.local_experts : rows;
    check_range("the rows of the output", route_.rows, 0,
                INT32_MAX / (route_.layout == Layout::compact ? route_.picks : 1));
    make(route_.origins, Part::origins, Type::int32, std::min(tokens, route_.rows),
         core::kFirstRow + route_.picks);
    if (route_.table.data == nullptr) make_table();
    follow(call_, route_);
    make_outputs();
  }

  void make_outputs() {
    const i64 rows = route_.rows;
    const bool compact = route_.layout == Layout::compact;
    const core::Shape& shape = call_.header.shape;
    const auto casts = static_cast<bool>(shape.quantization);
    make(received_.rows, Part::rows, casts ? Type::byte : shape.type, rows, tokens_.received_columns());
    if (outputs_.experts && route_.layout != Layout::slabs) {
      make(received_.experts, Part::experts, compact ? route_.id_type : Type::int32, rows,
           compact ? route_.picks : 1);
    }
    if (tokens_.weights)
      make(received_.weights, Part::weights, Type::float32, rows, compact ? route_.picks : 1);
    if (tokens_.scales) make_scales(tokens_.scales->type, shape.scales);
    if (casts)
      make_scales(shape.quantization.scales_a_word() > 1 ? Type::int32 : Type::float32, shape.scales);

    call_.out_row_count = static_cast<i32>(rows);
    call_.out_rows = strided(received_.rows);
    call_.out_experts = {strided(received_.experts), received_.experts.type == Type::int64};
    call_.out_weights = static_cast<float*>(received_.weights.data);
    call_.offer =
        turn_.offer({call_.out_rows.data, call_.out_rows.row_stride}, rows, call_.header.shape.row_bytes);
    call_.offer.slab_rows = static_cast<i32>(route_.slab_rows);
  }

  void make_scales(Type type, i64 columns) {
    const ScaleLayout layout(route_, outputs_.scale_order, type, columns);
    make(received_.scales, Part::scales, type, layout.array().rows, layout.array().row_stride);
    received_.scales.columns = layout.array().columns;
    call_.out_scales = layout.at(received_.scales.data);
    call_.may_list_rows = size_of(type) == sizeof(u32) && gains_from_listing() && can_list();
  }

  // A listed scale takes four trips to memory, which few rows do not hide. A rank gets about as many as it
  // sends.
  [[nodiscard]] bool gains_from_listing() const {
    constexpr i64 kLeastScalesAnSm = 1024;
    const core::Header& header = call_.header;
    return route_.layout == Layout::slabs && outputs_.scale_order == ScaleOrder::column_major &&
           i64{header.tokens} * header.shape.picks * header.shape.scales >= kLeastScalesAnSm * route_.sms;
  }

  // Clerks need each row's scales in one note that stays, from a sender that is neither masked nor remote.
  [[nodiscard]] bool can_list() const {
    return call_.header.ahead && call_.format.pieces() == 1 && !engine_.masks() && !call_.lane.spans_nodes();
  }

  // An output that is as expected keeps its memory.
  void make(Array& array, Part part, Type type, i64 rows, i64 columns) const {
    const auto bytes = static_cast<std::size_t>(rows * columns * size_of(type));
    std::shared_ptr<void> storage = as_expected_ ? array.storage : allocate(bytes, part);
    array = {{bytes > 0 ? storage.get() : nullptr, type, rows, columns}, std::move(storage)};
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes, Part part) const {
    if (!outputs_.allocator) return bytes > 0 ? engine_.pool().allocate(bytes, timeline_) : nullptr;
    std::shared_ptr<void> storage = outputs_.allocator(bytes, part, route_);
    if (bytes > 0) input(backend_, ConstView{storage.get(), Type::byte, 1}, {"the allocator's memory"});
    if (reinterpret_cast<std::uintptr_t>(storage.get()) % core::kRowAlignment != 0)
      throw Objection("passed an allocator that returned {}, which is not aligned to 16 bytes",
                      storage.get());
    return storage;
  }

  Engine& engine_;
  backend::Backend& backend_;
  const Tokens& tokens_;
  const Launch& launch_;
  const Outputs& outputs_;
  Mode mode_;
  Turn turn_;
  Heap::Timeline timeline_;
  core::DispatchCall call_;
  Received received_;
  Route& route_ = received_.route;
  bool as_expected_ = false;  // the launch that told the counts moves the rows too
};

}  // namespace

Sent dispatch(Engine& engine, const Tokens& tokens, const Routing& routing, const Launch& launch,
              const Outputs& outputs, Mode mode) {
  return Dispatcher(engine, Operation::dispatch, tokens, launch, outputs, mode).by(routing);
}

Sent redispatch(Engine& engine, const Tokens& tokens, const Route& route, const Launch& launch,
                const Outputs& outputs, Mode mode) {
  return Dispatcher(engine, Operation::redispatch, tokens, launch, outputs, mode).along(route);
}

}  // namespace ferry::runtime
