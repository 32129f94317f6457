// The extension `ferry._core`. It is private: ferry/_core.pyi describes it.
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/chrono.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "group.hpp"
#include "members.hpp"
#include "permute.hpp"
#include "reporting.hpp"
#include "segments.hpp"
#include "waiting.hpp"

namespace ferry::python {
namespace {

using namespace nb::literals;

// An argument that the call itself will check.
auto any(const char* name) { return nb::arg(name).none(); }

void bind_arguments(nb::module_& m) {
  using nb::object;
  nb::enum_<Layout>(m, "Layout")
      .value("compact", Layout::compact)
      .value("expanded", Layout::expanded)
      .value("slabs", Layout::slabs);
  nb::enum_<Quantizer>(m, "Quantizer")
      .value("none", Quantizer::none)
      .value("fp8", Quantizer::fp8)
      .value("fp8_power_of_two", Quantizer::fp8_power_of_two)
      .value("fp8_ue8m0", Quantizer::fp8_ue8m0)
      .value("nvfp4", Quantizer::nvfp4);
  nb::enum_<ScaleOrder>(m, "ScaleOrder")
      .value("row_major", ScaleOrder::row_major)
      .value("column_major", ScaleOrder::column_major)
      .value("tiled", ScaleOrder::tiled);
  nb::class_<PlacementHandle>(m, "Placement").doc() = "An expert-to-rank table on a group's device.";
  nb::class_<LaunchArguments>(m, "Launch")
      .def(nb::init<std::uintptr_t, std::optional<std::uintptr_t>, object, bool, object>(), "stream"_a,
           "after"_a = nb::none(), any("sms") = 0, "split"_a = false, "waits"_a = nb::none());
  nb::class_<TokenArguments>(m, "Tokens")
      .def(nb::init<object, object, object, Quantizer, object, object>(), any("x"), "scales"_a = nb::none(),
           "weights"_a = nb::none(), "quantizer"_a = Quantizer::none, any("scale_group") = 0,
           "global_scale"_a = nb::none());
  nb::class_<RoutingArguments>(m, "Routing")
      .def(nb::init<object, object, Layout, object, object, object, bool, std::optional<PlacementHandle>>(),
           any("picks"), any("experts"), "layout"_a = Layout::compact, any("alignment") = 1,
           any("max_tokens") = 0, any("max_rows") = 0, "sync"_a = false, "placement"_a = nb::none());
  nb::class_<OutputArguments>(m, "Outputs")
      .def(nb::init<object, bool, bool, ScaleOrder, bool, object, object, bool>(), "make_rows"_a = nb::none(),
           "zeroed"_a = false, "zero_padding"_a = false, "scale_order"_a = ScaleOrder::row_major,
           "experts"_a = true, "expert_load"_a = nb::none(), "all_rank_ends"_a = nb::none(),
           "joined_route"_a = false);
  nb::class_<SumArguments>(m, "Sum").def(nb::init<object, object, object, bool, bool>(), "out"_a = nb::none(),
                                         "weights"_a = nb::none(), "biases"_a = nb::none(),
                                         "round_once"_a = false, "add_values"_a = false);
}

void bind_route(nb::module_& m) {
  nb::class_<TensorRoute> route(m, "Route");
  route.def(
      "__init__",
      [](TensorRoute* self, nb::object table, nb::object origins, const std::array<int, 8>& small,
         const std::array<std::int64_t, 4>& sizes, Layout layout,
         const std::optional<PlacementHandle>& placement) {
        const auto [rank, ranks, experts, local_experts, picks, id_bytes, alignment, sms] = small;
        const auto [tokens, max_tokens, rows, slab_rows] = sizes;
        new (self)
            TensorRoute{{rank, ranks, experts, local_experts, picks,
                         id_bytes == 8 ? Type::int64 : Type::int32, placement ? placement->table : nullptr,
                         layout, alignment, sms, tokens, max_tokens, rows, slab_rows},
                        std::move(table),
                        std::move(origins)};
      },
      "table"_a, "origins"_a, "shape"_a, "sizes"_a, "layout"_a, any("placement"));
  route.def_ro("table", &TensorRoute::table).def_ro("own_origins", &TensorRoute::origins);
  route.def_prop_ro("table_words", [](const TensorRoute& self) { return self.shape.table_words(); });
  route.def_prop_ro("origins", [](TensorRoute& self) {
    if (self.origins.is_none()) {
      const Form form = Form::dense(self.shape.origins.rows, self.shape.origins.columns);
      self.origins = self.table.attr("as_strided")(form.sizes, form.strides, self.shape.table_words());
      self.table = self.table.attr("narrow")(0, 0, self.shape.table_words());
    }
    return self.origins;
  });
  const auto field = [&](const char* name, auto member) {
    route.def_prop_ro(name, [member](const TensorRoute& self) { return self.shape.*member; });
  };
  field("ranks", &Route::ranks);
  field("experts", &Route::experts);
  field("local_experts", &Route::local_experts);
  field("picks", &Route::picks);
  field("tokens", &Route::tokens);
  field("max_tokens", &Route::max_tokens);
  field("rows", &Route::rows);
  field("slab_rows", &Route::slab_rows);
  m.def("table_words", [](int ranks, int experts, int local_experts) {
    return Route{.ranks = ranks, .experts = experts, .local_experts = local_experts}.table_words();
  });
}

void bind_results(nb::module_& m) {
  nb::class_<Hook>(m, "Hook").def("receive", &Hook::receive);
  nb::class_<Dispatched>(m, "Dispatched")
      .def_ro("rows", &Dispatched::rows)
      .def_ro("scales", &Dispatched::scales)
      .def_ro("experts", &Dispatched::experts)
      .def_ro("weights", &Dispatched::weights)
      .def_ro("route", &Dispatched::route)
      .def_ro("host_counts", &Dispatched::host_counts)
      .def_ro("hook", &Dispatched::hook);
  nb::class_<Combined>(m, "Combined")
      .def_ro("out", &Combined::out)
      .def_ro("values", &Combined::values)
      .def_ro("hook", &Combined::hook);
  nb::class_<MemoryUse>(m, "MemoryUse")
      .def_ro("staging", &MemoryUse::staging)
      .def_ro("pool_mapped", &MemoryUse::pool_mapped)
      .def_ro("pool_cap", &MemoryUse::pool_cap);
  nb::class_<Traffic>(m, "Traffic").def_ro("sent", &Traffic::sent).def_ro("pulled", &Traffic::pulled);
  nb::enum_<Link>(m, "Link")
      .value("shared_memory", Link::shared_memory)
      .value("gpu_peer", Link::gpu_peer)
      .value("pinned_host", Link::pinned_host);
}

nb::object allocate_on_host(const TensorGroup& self, std::int64_t bytes) {
  const std::shared_ptr<Group> group = self.open();
  auto array = std::make_unique<Array>();
  without_gil([&] { *array = group->allocate(Type::byte, 1, bytes); });
  void* const data = array->data;
  const nb::capsule owner(array.release(), [](void* held) noexcept { delete static_cast<Array*>(held); });
  return nb::cast(nb::ndarray<nb::pytorch, std::uint8_t>(data, {static_cast<std::size_t>(bytes)}, owner));
}

void bind_group(nb::module_& m) {
  nb::class_<TensorGroup> bound(m, "Group");
  bind_masking(m, bound);
  bound
      .def(
          "__init__",
          [](TensorGroup* self, int rank, int ranks, const nb::object& gather, nb::object device,
             std::uintptr_t stream, int lanes, std::size_t staging_bytes, std::size_t pool_bytes, int sms,
             std::chrono::milliseconds timeout, bool allow_slower_link, bool once_a_node, Torch::Names names,
             const OnTimeout& on_timeout, bool masks, const nb::object& store) {
            GroupOptions options = options_on(device);
            options.stream = stream_at(stream);
            options.lanes = lanes;
            options.staging_bytes = staging_bytes;
            options.pool_bytes = pool_bytes;
            options.sms = sms;
            options.timeout = timeout;
            on_timeout.apply_to(options);
            options.allow_slower_link = allow_slower_link;
            options.once_a_node = once_a_node;
            options.on_loss = masks ? OnLoss::mask : OnLoss::fail;
            new (self) TensorGroup(membership_of(rank, ranks, gather, store), std::move(options),
                                   Torch(std::move(device), std::move(names)));
          },
          "rank"_a, "ranks"_a, any("all_gather"), "device"_a, "stream"_a, "lanes"_a, "staging_bytes"_a,
          "pool_bytes"_a, "sms"_a, "timeout"_a, "allow_slower_link"_a, "once_a_node"_a, "names"_a,
          "on_timeout"_a, "masks"_a, any("store"))
      .def("dispatch", &TensorGroup::dispatch)
      .def("redispatch", &TensorGroup::redispatch)
      .def("combine", &TensorGroup::combine, any("rows"), any("weights"), any("values"), "route"_a, "sum"_a,
           "launch"_a)
      .def("count", &TensorGroup::count, any("picks"), any("experts"), "stream"_a)
      .def("refuse", &TensorGroup::refuse)
      .def("barrier", &TensorGroup::barrier)
      .def("close", &TensorGroup::close)
      .def("check", &unlocked<&Group::check>)
      .def("reset", &unlocked<&Group::reset>)
      .def("set_timeout", [](const TensorGroup& self,
                             std::chrono::milliseconds timeout) { self.open()->set_timeout(timeout); })
      .def("dump",
           [](const TensorGroup& self, const std::string& directory) {
             const std::shared_ptr<Group> group = self.open();
             std::string path;
             without_gil([&] { path = group->dump(directory); });
             return path;
           })
      .def("traffic", &unlocked<&Group::traffic>)
      .def("memory", [](const TensorGroup& self) { return self.open()->memory(); })
      .def("nodes", [](const TensorGroup& self) { return self.open()->nodes(); })
      .def("link", [](const TensorGroup& self) { return self.open()->link(); })
      .def("default_sms", [](const TensorGroup& self) { return self.open()->default_sms(); })
      .def("max_sms", [](const TensorGroup& self) { return self.open()->max_sms(); })
      .def("place",
           [](const TensorGroup& self, const std::vector<int>& owners) {
             const std::shared_ptr<Group> group = self.open();
             PlacementHandle placement;
             without_gil([&] { placement.table = group->place(owners); });
             return placement;
           })
      .def("allocate_on_host", &allocate_on_host)
      .def("lend_segments", [](const TensorGroup& self) {
        const std::shared_ptr<Group> group = self.open();
        Segments::take_from(group);
        const MemoryUse use = group->memory();
        return use.pool_cap - use.pool_used;
      });
}

}  // namespace
}  // namespace ferry::python

NB_MODULE(_core, m) {
  using namespace ferry::python;
  nb::set_leak_warnings(false);  // servers keep their buffers until the process ends
  bind_reporting(m);
  bind_arguments(m);
  bind_route(m);
  bind_results(m);
  bind_group(m);
  bind_permuter(m);
  m.def("network_cards", [] {
    nanobind::list cards;
    for (const ferry::NetworkCard& card : ferry::network_cards())
      cards.append(nanobind::make_tuple(card.provider, card.interface, card.pci, card.gpu_direct));
    return cards;
  });
  m.def("cuda_devices", &ferry::cuda_devices);
  m.attr("VERSION") = FERRY_VERSION;
  m.attr("SEGMENT_FUNCTIONS") = nb::make_tuple(std::bit_cast<std::uintptr_t>(&Segments::allocate),
                                               std::bit_cast<std::uintptr_t>(&Segments::free));
}
