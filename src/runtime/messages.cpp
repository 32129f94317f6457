#include "runtime/messages.hpp"

#include <fmt/format.h>

#include <array>
#include <cstring>

#include "core/window.hpp"

namespace ferry::runtime {
namespace {

using core::Problem;
using core::Report;
using core::Shape;

template <class Enum, class... Names>
std::string_view pick_name(Enum value, Names... names) {
  const std::array<std::string_view, sizeof...(names)> all{names...};
  const auto index = static_cast<std::size_t>(value);
  return index < all.size() ? all.at(index) : "unknown";
}

// Each thing on which ranks must agree, as what a rank does.
std::vector<std::string> traits_of(const Shape& shape) {
  const bool combine = shape.operation == core::Operation::combine;
  return {
      fmt::format("is in {}", name_of(shape.operation)),
      fmt::format("passed rows of {} x {}", shape.columns, name_of(shape.type)),
      fmt::format("asked for {}",
                  pick_name(shape.quantization.kind, "no quantizer", "FP8", "FP8 with power-of-two scales",
                            "FP8 with UE8M0 scales", "NVFP4")),
      shape.quantization.group == 0
          ? "asked for a scale a token"
          : fmt::format("asked for a scale for each {} elements", shape.quantization.group),
      fmt::format("passed {} scales of {} bytes a row", shape.scales, shape.scale_size),
      fmt::format("passed {}{}", shape.weights ? "" : "no ", combine ? "pick_values" : "weights"),
      shape.each_row ? "sends every row back (round_once, or weights at the source)"
                     : "sends partial sums back",
      fmt::format("passed {} picks a token", shape.picks),
      fmt::format("passed {} experts", shape.experts),
      fmt::format("asked for the {} layout", name_of(shape.layout)),
      fmt::format("asked for alignment {}", shape.alignment),
      shape.placement == 0 ? "passed no placement" : fmt::format("passed placement {:08x}", shape.placement),
      fmt::format("passed the route of dispatch {} in lane {}", (shape.route - 1) / core::kMaxLanes,
                  (shape.route - 1) % core::kMaxLanes)};
}

std::string mismatch(const Report& report) {
  const std::vector<std::string> theirs = traits_of(report.culprit_shape);
  const std::vector<std::string> ours = traits_of(report.witness_shape);
  std::size_t i = 0;
  while (i + 1 < theirs.size() && theirs[i] == ours[i]) ++i;
  const std::string others = report.agreeing > 1 ? fmt::format(" (like {} more)", report.agreeing - 1) : "";
  return fmt::format("{}, while rank {}{} {}; every rank must make the same call", theirs[i], report.witness,
                     others, ours[i]);
}

std::string overflow(const Report& report) {
  const std::string where = report.place < 0 ? "" : fmt::format(" for its expert {}", report.place);
  return fmt::format("would receive {} rows{}, capacity is {}; raise max_rows", report.value, where,
                     report.limit);
}

// What the culprit did, in words that follow its name.
std::string deed(const Report& report) {
  switch (report.problem) {
    case Problem::bad_argument:
      return {report.reason.text, ::strnlen(report.reason.text, core::Reason::kBytes)};
    case Problem::bad_id:
      return fmt::format("passed picks[{}][{}] = {}; an id must be -1, or from 0 to {}",
                         report.place / report.culprit_shape.picks, report.place % report.culprit_shape.picks,
                         report.value, report.culprit_shape.experts - 1);
    case Problem::failed_route:
      return "passed the route of a dispatch that failed, or has not been received";
    case Problem::stale_route:
      return "passed a route from before ranks rejoined, or between a group that masks and another; dispatch "
             "again";
    case Problem::called_off:
      return "turned the call down over a rank that has been masked since";
    case Problem::nonsense:
      return "sent counts that do not add up; check its memory and its network";
    case Problem::mismatch:
      return mismatch(report);
    case Problem::too_many_tokens:
      return fmt::format("passed {} tokens, capacity on rank {} is {}; raise max_tokens or split the batch",
                         report.value, report.witness, report.limit);
    case Problem::overflow:
      return overflow(report);
  }
  return "failed";
}

}  // namespace

std::string_view name_of(Type type) {
  return pick_name(type, "byte", "int32", "int64", "float16", "bfloat16", "float32");
}
std::string_view name_of(Layout layout) { return pick_name(layout, "compact", "expanded", "slabs"); }
std::string_view name_of(Link link) {
  return pick_name(link, "shared memory", "GPU peer access", "pinned host memory");
}
std::string_view name_of(core::Operation operation) {
  return pick_name(operation, "dispatch", "redispatch", "combine", "barrier", "call");
}

// In one write, so that the lines of ranks that share a stream do not mix.
void log_to_standard_error(std::string_view line) { fmt::print(stderr, "{}\n", line); }

void throw_invalid(i32 rank, std::string_view what) {
  throw InvalidArgument(fmt::format("ferry: rank {}: {}", rank, what), rank);
}

void throw_invalid(i32 rank, std::string_view action, std::string_view deed) {
  throw_invalid(rank, fmt::format("{}: rank {} {}", action, rank, deed));
}

std::string name_of_call(core::Operation operation, u64 sequence, i32 rank, i32 lane) {
  return fmt::format("ferry: rank {}: {} {}{}", rank, name_of(operation), core::number_of(sequence),
                     lane == 0 ? "" : fmt::format(" in lane {}", lane));
}

std::string describe(const Report& report, i32 rank, i32 lane) {
  return fmt::format("{} refused: rank {} {}", name_of_call(report.operation, report.sequence, rank, lane),
                     report.culprit, deed(report));
}

}  // namespace ferry::runtime
