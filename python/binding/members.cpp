#include "members.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "waiting.hpp"

namespace ferry::python {
namespace {

// These keep a function in nanobind's wrapper, which takes the GIL to let go of it.

AllGather all_gather_by(const nb::object& gather) {
  return [gather = nb::cast<std::function<nb::bytes(nb::bytes)>>(gather)](std::span<const std::byte> mine,
                                                                          std::span<std::byte> all) {
    with_gil([&] {
      const nb::bytes gathered = gather(nb::bytes(mine.data(), mine.size()));
      if (gathered.size() != all.size())
        throw SystemError("ferry: the ranks are not at the same step of building or resetting a group");
      std::memcpy(all.data(), gathered.data(), all.size());
    });
  };
}

Store store_by(const nb::object& functions) {
  const auto set = nb::cast<std::function<void(std::string, nb::bytes)>>(functions[0]);
  const auto get = nb::cast<std::function<nb::object(std::string)>>(functions[1]);
  return {.set =
              [set](const std::string& key, const std::string& value) {
                with_gil([&] { set(key, nb::bytes(value.data(), value.size())); });
              },
          .get =
              [get](const std::string& key) {
                return with_gil([&]() -> std::optional<std::string> {
                  const nb::object value = get(key);
                  if (value.is_none()) return std::nullopt;
                  const auto bytes = nb::cast<nb::bytes>(value);
                  return std::string(bytes.c_str(), bytes.size());
                });
              }};
}

}  // namespace

Membership membership_of(int rank, int ranks, const nb::object& all_gather, const nb::object& store) {
  return {.rank = rank,
          .ranks = ranks,
          .all_gather = all_gather.is_none() ? nullptr : all_gather_by(all_gather),
          .store = store.is_none() ? Store{} : store_by(store),
          .replaces = all_gather.is_none()};
}

void bind_masking(nb::module_& m, nb::class_<TensorGroup>& bound) {
  nb::class_<Member>(m, "Member")
      .def_ro("masked", &Member::masked)
      .def_ro("sequence", &Member::sequence)
      .def_ro("rejoining", &Member::rejoining);
  bound.def("list_masked", &TensorGroup::list_masked, nb::arg().none(), nb::arg())
      .def("lost_tokens", &TensorGroup::lost_tokens)
      .def("members", &unlocked<&Group::members>)
      .def("mask", [](const TensorGroup& self, int rank,
                      std::uintptr_t stream) { self.open()->mask(rank, stream_at(stream)); })
      .def("rejoin", [](const TensorGroup& self, const std::vector<int>& ranks, bool wait) {
        const std::shared_ptr<Group> group = self.open();
        without_gil([&] { group->rejoin(ranks, wait); });
      });
}

}  // namespace ferry::python
