// A group whose calls take tensors. ferry/_core.pyi has the types of the arguments.
//
// Arguments arrive unchecked and are read during the call's turn, so that peers hear of any that is wrong.
#pragma once

#include <map>

#include "ferry/group.hpp"
#include "forecast.hpp"
#include "tensors.hpp"
#include "waiting.hpp"

namespace ferry::python {

struct PlacementHandle {
  Placement table;
};

// A route whose arrays are tensors.
struct TensorRoute {
  Route shape;  // without its arrays
  nb::object table;
  nb::object origins;  // None: they lie behind the table in its tensor, which saves making another
};

struct LaunchArguments {
  std::uintptr_t stream;
  std::optional<std::uintptr_t> after;
  nb::object sms;
  bool split;
  nb::object waits;
};

struct TokenArguments {
  nb::object x, scales, weights;
  Quantizer quantizer;
  nb::object scale_group, global_scale;
};

struct RoutingArguments {
  nb::object picks, experts;
  Layout layout;
  nb::object alignment, max_tokens, max_rows;
  bool sync;
  std::optional<PlacementHandle> placement;
};

struct OutputArguments {
  nb::object make_rows;  // None: ordinary memory
  bool zeroed;           // all of rows, scales and weights, beforehand
  bool zero_padding;
  ScaleOrder scale_order;
  bool experts;
  nb::object expert_load, all_rank_ends;
  bool joined_route;  // see `TensorRoute::origins`
};

struct SumArguments {
  nb::object out, weights, biases;
  bool round_once, add_values;
};

// The receive of a split call. It holds the tensors that the call touches.
class Hook {
 public:
  Hook(Pending pending, nb::object tensors);
  void receive(std::uintptr_t stream);

 private:
  nb::object tensors_;
  std::shared_ptr<Pending> pending_;
};

// A refused send leaves all but the hook None.
struct Dispatched {
  nb::object rows = nb::none(), scales = nb::none(), experts = nb::none(), weights = nb::none();
  nb::object route = nb::none(), host_counts = nb::none(), hook = nb::none();
};

struct Combined {
  nb::object out = nb::none(), values = nb::none(), hook = nb::none();
};

class TensorGroup {
 public:
  TensorGroup(Membership membership, GroupOptions options, Torch torch);

  Dispatched dispatch(const TokenArguments& tokens, const RoutingArguments& routing,
                      const LaunchArguments& launch, const OutputArguments& outputs);
  Dispatched redispatch(const TokenArguments& tokens, const TensorRoute& route, const LaunchArguments& launch,
                        const OutputArguments& outputs);
  Combined combine(nb::handle rows, nb::handle weights, nb::handle values, const TensorRoute& route,
                   const SumArguments& arguments, const LaunchArguments& launch);
  // Raises, or returns a hook that will.
  [[nodiscard]] nb::object refuse(const std::string& reason, const LaunchArguments& launch) const;
  nb::tuple count(nb::handle picks, nb::handle experts, std::uintptr_t stream);
  void list_masked(nb::handle flags, std::uintptr_t stream);
  nb::object lost_tokens(const TensorRoute& route, std::uintptr_t stream);
  void barrier(const LaunchArguments& launch);

  // A call holds its own reference, so another thread may close the group meanwhile.
  [[nodiscard]] std::shared_ptr<Group> open() const;
  void close();

 private:
  template <class Call>
  auto in_turn(const LaunchArguments& launch, Call call);
  template <class Call>
  auto out_of_turn(const char* action, Call call);
  template <class Way>
  Dispatched send(const TokenArguments& arguments, const Way& way, nb::handle way_tensors,
                  const LaunchArguments& launch, const OutputArguments& wishes);

  [[nodiscard]] Launch read(const LaunchArguments& launch) const;
  [[nodiscard]] Route read(const TensorRoute& route) const;

  // Null for a call that has no use for `Outputs::expected_rows`.
  Forecast* forecast_for(const Routing& routing);
  static Forecast* forecast_for(const Route& /*route*/) { return nullptr; }

  Torch torch_;
  bool masks_;
  std::shared_ptr<Group> group_;
  std::map<Layout, Forecast> forecasts_;
};

// A method of `Group` that takes no argument.
template <auto method>
auto unlocked(const TensorGroup& self) {
  const std::shared_ptr<Group> group = self.open();
  using Result = decltype((*group.*method)());
  if constexpr (std::is_void_v<Result>) {
    without_gil([&] { (*group.*method)(); });
  } else {
    Result result{};
    without_gil([&] { result = (*group.*method)(); });
    return result;
  }
}

}  // namespace ferry::python
