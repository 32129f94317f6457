// The host's side of the permutes: check the arguments, launch, and report what a kernel found wrong.
#include "ferry/permute.hpp"

#include "os/ticker.hpp"
#include "runtime/arguments.hpp"
#include "runtime/messages.hpp"
#include "runtime/routes.hpp"

namespace ferry {
namespace runtime {
namespace {

using backend::Backend;
using core::Fault;

std::string describe(Fault fault) {
  const auto number = [](u64 value) {
    return fmt::format("{}{}", value, value == Fault::kMost ? " or more" : "");
  };
  const std::string value = number(fault.value());
  const std::string limit = number(fault.limit());
  switch (fault.kind()) {
    case Fault::bad_bounds:
      return fmt::format(
          "the size of expert {}'s group is negative, or it ends before its start at row {}; it was taken as "
          "empty",
          fault.expert(), limit);
    case Fault::small_group:
      return fmt::format("expert {} has {} picks, and its group {} rows; the rest were left out",
                         fault.expert(), value, limit);
    case Fault::small_array:
      return fmt::format("expert {}'s group ends at row {}, and an array has only {}; the rest were left out",
                         fault.expert(), value, limit);
    case Fault::small_slab:
      return fmt::format("expert {} has {} rows, and a slab holds {}; the rest were left out", fault.expert(),
                         value, limit);
    default:
      return fmt::format("a pick's row is {}, and there are {}; its token's sum is NaN", value, limit);
  }
}

constexpr std::initializer_list<Type> kIntegers{Type::int32, Type::int64};

core::Integers<const byte> integers(const Backend& backend, const std::optional<ConstView>& view,
                                    std::string_view name, i64 rows, i64 columns) {
  return {input(backend, view, {name, kIntegers, rows, columns}), view && view->type == Type::int64};
}

core::Integers<byte> integers_out(const Backend& backend, const std::optional<View>& view,
                                  std::string_view name, i64 rows, i64 columns) {
  return {output(backend, view, {name, kIntegers, rows, columns}), view && view->type == Type::int64};
}

i32 rows_of(std::string_view name, const ConstView& view) {
  if (view.rows < 0 || view.rows > core::kMaxPermuteRows) {
    throw Objection("passed {} of {} rows; expected 0 to {}", name_or(view, name), view.rows,
                    core::kMaxPermuteRows);
  }
  return static_cast<i32>(view.rows);
}

core::GroupBounds bounds_of(const Backend& backend, const Groups& groups, i32 rows) {
  const i64 experts = groups.bounds.rows;
  core::GroupBounds bounds{integers(backend, groups.bounds, "bounds", kAny, 1),
                           integers(backend, groups.used, "used", experts, 1)};
  check_range("the number of experts", experts, 0, kMaxExperts);
  check_range("alignment", groups.alignment, 1, kMaxAlignment);
  bounds.experts = static_cast<i32>(experts);
  bounds.alignment = groups.alignment;
  bounds.ends = groups.ends;
  bounds.rows = rows;
  return bounds;
}

void take_rows(core::RowCall& call, const Backend& backend, const ConstView& from, const View& to,
               Expect expect, i64 out_rows) {
  expect.dense_rows = true;
  call.rows = input(backend, from, expect);
  call.out = output(backend, to, {"the output", {from.type}, out_rows, from.columns, false, true});
  call.row_bytes = row_bytes("rows", from);
}

// The output has two strides, and the shape given.
core::ScaleCopy scales_of(const Backend& backend, const ScaledRows<ConstView>& from,
                          const std::optional<View>& to, i64 out_rows, i64 out_columns) {
  if (from.scales.has_value() != to.has_value()) throw Objection("passed scales on only one side");
  if (!from.scales) return {};
  const Type type = from.scales->type;
  return {input(backend, from.scales, {.name = "scales", .rows = from.rows.rows}),
          {output(backend, to, {"the output's scales", {type}, out_rows, out_columns})},
          row_bytes("scales", *from.scales) / size_of(type),
          size_of(type)};
}

core::LocalPicks picks_of(const Backend& backend, const ToGroups& move) {
  const ConstView& view = move.picks;
  core::LocalPicks picks{integers(backend, view, "picks", kAny, kAny), static_cast<i32>(view.rows),
                         picks_a_token("picks", view), move.first_expert,
                         static_cast<i32>(move.groups.bounds.rows)};
  check_range("the first expert", move.first_expert, 0, INT32_MAX);
  if ((view.rows > 1 && view.row_stride != view.columns) ||
      (view.rows > 0 && view.columns > 1 && view.column_stride != 1))
    throw Objection("passed picks with gaps");
  picks.ids.column_stride = size_of(view.type);
  return picks;
}

core::ScatterCall call_of(const Backend& backend, const ToGroups& move) {
  core::ScatterCall call;
  core::PlaceCall& place = call.place;
  place.picks = picks_of(backend, move);
  call.items = place.picks.tokens;
  take_rows(call, backend, move.from.rows, move.to.rows, {.name = "rows", .rows = call.items}, kAny);
  call.scales = scales_of(backend, move.from, move.to.scales, move.to.rows.rows,
                          move.from.scales ? move.from.scales->columns : 0);
  place.places = integers_out(backend, move.places, "places", call.items, place.picks.picks);
  if (call.items > 0 && place.places.data == place.picks.ids.data)
    throw Objection("passed one array for the picks and their places");
  place.labels = integers_out(backend, move.labels, "labels", kAny, 1);
  place.label_count = move.labels ? rows_of("labels", *move.labels) : 0;
  const i32 rows = rows_of("the output", move.to.rows);
  place.groups = bounds_of(backend, move.groups, move.labels ? std::min(rows, place.label_count) : rows);
  place.ends = integers_out(backend, move.ends, "ends", place.groups.experts, 1);
  if (const i64 words = Permuter::scratch_words(place.picks.count(), place.groups.experts);
      words > 0 && move.scratch) {
    place.tallies = reinterpret_cast<i32*>(
        output(backend, *move.scratch, {"scratch", {Type::int32}, words, 1, true}).data);
    if (move.scratch->row_stride != 1) throw Objection("passed scratch with gaps");
  }
  return call;
}

core::PlaceCall call_of(const Backend& backend, const Groups& groups, const View& labels) {
  core::PlaceCall call;
  call.labels = integers_out(backend, labels, "labels", kAny, 1);
  call.label_count = rows_of("labels", labels);
  call.groups = bounds_of(backend, groups, call.label_count);
  return call;
}

core::GatherCall call_of(const Backend& backend, const ToTokens& move) {
  core::GatherCall call;
  const i64 tokens = move.places.rows;
  call.places = integers(backend, move.places, "places", kAny, kAny);
  call.picks = picks_a_token("places", move.places);
  call.items = static_cast<i32>(tokens);
  take_rows(call, backend, move.rows, move.out, {"rows", kFloats}, tokens);
  call.row_count = rows_of("rows", move.rows);
  call.type = move.rows.type;
  call.ids = move.picks ? integers(backend, move.picks, "picks", tokens, call.picks) : call.places;
  call.weights = input(backend, move.weights, {"weights", {Type::float32}, tokens, call.picks});
  call.addends = input(backend, move.addends,
                       {"addends", {call.type}, tokens * call.picks, move.rows.columns, false, true});
  call.factor = move.factor;
  return call;
}

// `rows` counts those of the array that the groups lie in.
core::SlabCall between_slabs(const Backend& backend, const Groups& groups, i32 rows, i64 slab_rows) {
  if (!groups.ends || groups.used) throw Objection("passed groups that are not given by their ends alone");
  core::SlabCall call;
  call.groups = bounds_of(backend, groups, rows);
  const i32 experts = std::max(call.groups.experts, 1);
  check_range("the rows of a slab", slab_rows, 0, core::kMaxPermuteRows / experts);
  call.slab_rows = static_cast<i32>(slab_rows);
  // The counts are on the device, and most slabs are nearly empty.
  constexpr i32 kItemsToFill = 2048;
  call.sharers = std::max(std::min(kItemsToFill / experts, call.slab_rows), 1);
  call.items = call.groups.experts * call.sharers;
  return call;
}

core::SlabCall call_of(const Backend& backend, const ToSlabs& move) {
  core::SlabCall call = between_slabs(backend, move.groups, rows_of("rows", move.from.rows), move.slab_rows);
  call.to_slabs = true;
  const i64 experts = call.groups.experts;
  take_rows(call, backend, move.from.rows, move.to.rows, {"rows"}, experts * move.slab_rows);
  const i64 columns = move.from.scales ? move.from.scales->columns : 0;
  call.scales = scales_of(backend, move.from, move.to.scales, experts * columns, move.slab_rows);
  const core::Output stored = call.scales.to.scales;
  call.scales.to = {.scales = {stored.data, stored.column_stride, stored.row_stride},
                    .slab_rows = core::Divisor(call.slab_rows),
                    .slab_stride = columns * stored.row_stride};
  call.counts = integers_out(backend, move.counts, "counts", experts, 1);
  return call;
}

core::SlabCall call_of(const Backend& backend, const FromSlabs& move) {
  core::SlabCall call = between_slabs(backend, move.groups, rows_of("the output", move.out), move.slab_rows);
  const Expect slabs{"rows", move.weights ? kFloats : std::initializer_list<Type>{},
                     call.groups.experts * move.slab_rows};
  take_rows(call, backend, move.rows, move.out, slabs, kAny);
  call.weights = input(backend, move.weights, {"weights", {Type::float32}, move.out.rows, 1, true});
  call.type = move.rows.type;
  return call;
}

}  // namespace

class Permutes {
 public:
  explicit Permutes(GroupOptions options)
      : options_(std::move(options)),
        backend_(backend::make_backend(options_)),
        mail_(backend_->reserve_on_host(kMailBytes)) {
    if (!options_.log) options_.log = log_to_standard_error;
    mail_->back(0, kMailBytes);
    // A program that only replays graphs hears of a fault too.
    if (options_.device == Device::cuda)
      ticker_.emplace(std::chrono::milliseconds(50), [this] { collect(); });
  }

  Permutes(const Permutes&) = delete;
  Permutes& operator=(const Permutes&) = delete;
  // A kernel that still runs may yet report.
  ~Permutes() { backend_->drain(); }

  template <class... Arguments>
  void run(std::string_view name, Stream stream, const Arguments&... arguments) {
    try {
      auto call = call_of(*backend_, arguments...);
      call.fault = &fault();
      if constexpr (requires { call.place; }) call.place.fault = &fault();
      backend_->launch_local(&call, stream);
    } catch (const Objection& objection) {
      throw InvalidArgument(fmt::format("ferry: {}: the caller {}", name, objection.what()));
    }
    check();
  }

  void check() {
    collect();
    const std::lock_guard lock(mutex_);
    if (!unthrown_.empty()) throw InvalidArgument(std::exchange(unthrown_, {}));
  }

 private:
  static constexpr std::size_t kMailBytes = 64 << 10;

  [[nodiscard]] u64& fault() const { return *reinterpret_cast<u64*>(mail_->base()); }

  void collect() {
    const std::lock_guard lock(mutex_);
    if (core::load_relaxed(fault()) == 0) return;
    const std::string line = "ferry: permute: " + describe({std::atomic_ref(fault()).exchange(0)});
    if (unthrown_.empty()) unthrown_ = line;
    try {
      options_.log(line);
    } catch (...) {  // NOLINT(bugprone-empty-catch): it is thrown in its turn
    }
  }

  GroupOptions options_;
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<backend::Region> mail_;
  std::mutex mutex_;
  std::string unthrown_;
  std::optional<os::Ticker> ticker_;
};

}  // namespace runtime

Permuter::Permuter(GroupOptions options)
    : permutes_(std::make_shared<runtime::Permutes>(std::move(options))) {}

void Permuter::scatter(const ToGroups& move, Stream stream) const { permutes_->run("scatter", stream, move); }
void Permuter::gather(const ToTokens& move, Stream stream) const { permutes_->run("gather", stream, move); }
void Permuter::to_slabs(const ToSlabs& move, Stream stream) const {
  permutes_->run("to_slabs", stream, move);
}
void Permuter::from_slabs(const FromSlabs& move, Stream stream) const {
  permutes_->run("from_slabs", stream, move);
}
void Permuter::label(const Groups& groups, const View& labels, Stream stream) const {
  permutes_->run("label", stream, groups, labels);
}
i64 Permuter::scratch_words(i64 picks, int experts) {
  constexpr i64 kQuickToCount = 16 << 10;
  return picks > kQuickToCount ? i64{core::kMaxStretches} * experts : 0;
}

void Permuter::check() const { permutes_->check(); }

}  // namespace ferry
