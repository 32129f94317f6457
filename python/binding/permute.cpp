#include "permute.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "ferry/permute.hpp"
#include "tensors.hpp"
#include "waiting.hpp"

namespace ferry::python {
namespace {

using nb::handle;

struct GroupArguments {
  nb::object bounds;
  bool ends;
  nb::object alignment, used;
};

class TensorPermuter {
 public:
  TensorPermuter(const nb::object& device, Torch::Names names)
      : torch_(device, std::move(names)), permuter_(options_on(device)) {}

  void scatter(handle x, handle scales, handle picks, handle first_expert, const GroupArguments& groups,
               handle out, handle out_scales, handle places, handle labels, handle ends,
               std::uintptr_t stream) const {
    nb::object scratch;
    run(&Permuter::scatter, "scatter", stream, [&] {
      ToGroups move{{torch_.view(x, {"x"}), torch_.optional_view(scales, {"scales"})},
                    torch_.view(picks, {"picks", 2, kIntegers}),
                    torch_.small_integer(first_expert, "first_expert"),
                    read(groups),
                    {torch_.view(out, {"out"}), torch_.optional_view(out_scales, {"out_scales"})},
                    torch_.view(places, {"places", 2, kIntegers}),
                    torch_.view(labels, {"labels", 1, kIntegers}),
                    torch_.view(ends, {"ends", 1, kIntegers})};
      const auto experts = static_cast<int>(std::min<std::int64_t>(move.groups.bounds.rows, kMaxExperts));
      if (const std::int64_t words = Permuter::scratch_words(move.picks.rows * move.picks.columns, experts)) {
        scratch = torch_.empty(Form::dense(words), torch_.dtype_of(Type::int32));
        move.scratch = View{torch_.data_of(scratch), Type::int32, words};
      }
      return move;
    });
  }

  void gather(handle rows, handle places, handle weights, handle out, handle picks, handle addends,
              float factor, std::uintptr_t stream) const {
    run(&Permuter::gather, "gather", stream, [&] {
      return ToTokens{torch_.view(rows, {"rows", 2, kSummable}),
                      torch_.view(places, {"places", 2, kIntegers}),
                      torch_.view(weights, {"weights", 2, {Type::float32}}),
                      torch_.view(out, {"out", 2, kSummable}),
                      torch_.optional_view(picks, {"picks", 2, kIntegers}),
                      torch_.optional_view(addends, {"addends", 2, kSummable}),
                      factor};
    });
  }

  void to_slabs(handle x, handle scales, const GroupArguments& groups, std::int64_t slab_rows, handle out,
                handle out_scales, handle counts, std::uintptr_t stream) const {
    run(&Permuter::to_slabs, "to_slabs", stream, [&] {
      return ToSlabs{{torch_.view(x, {"x"}), torch_.optional_view(scales, {"scales"})},
                     read(groups),
                     slab_rows,
                     {torch_.view(out, {"out"}), torch_.optional_view(out_scales, {"out_scales"})},
                     torch_.view(counts, {"counts", 1, kIntegers})};
    });
  }

  void from_slabs(handle rows, const GroupArguments& groups, std::int64_t slab_rows, handle out,
                  handle weights, std::uintptr_t stream) const {
    run(&Permuter::from_slabs, "from_slabs", stream, [&] {
      return FromSlabs{torch_.view(rows, {"rows", 2, {}, slab_rows}), read(groups), slab_rows,
                       torch_.view(out, {"out"}),
                       torch_.optional_view(weights, {"weights", 1, {Type::float32}})};
    });
  }

  void label(const GroupArguments& groups, handle labels, std::uintptr_t stream) const {
    const auto label = [](const Permuter& permuter, const std::pair<Groups, View>& both, Stream in) {
      permuter.label(both.first, both.second, in);
    };
    run(label, "label", stream,
        [&] { return std::pair(read(groups), torch_.view(labels, {"labels", 1, kIntegers})); });
  }

  void check() const { permuter_.check(); }

 private:
  [[nodiscard]] Groups read(const GroupArguments& groups) const {
    return {torch_.view(groups.bounds, {"bounds", 1, kIntegers}), groups.ends,
            torch_.small_integer(groups.alignment, "alignment"),
            torch_.optional_view(groups.used, {"used", 1, kIntegers})};
  }

  template <class Method, class Read>
  void run(Method method, const char* name, std::uintptr_t stream, Read read_arguments) const {
    try {
      const auto arguments = read_arguments();
      without_gil([&] { std::invoke(method, permuter_, arguments, stream_at(stream)); });
    } catch (const Complaint& complaint) {
      throw InvalidArgument(fmt::format("ferry: {}: the caller {}", name, complaint.what()));
    }
  }

  Torch torch_;
  Permuter permuter_;
};

}  // namespace

void bind_permuter(nb::module_& m) {
  // Any argument may be None, for the call itself to check.
  const auto any = nb::arg().none();
  nb::class_<GroupArguments>(m, "Groups")
      .def(nb::init<nb::object, bool, nb::object, nb::object>(), any, any, any, any);
  nb::class_<TensorPermuter>(m, "Permuter")
      .def(nb::init<const nb::object&, Torch::Names>())
      .def("scatter", &TensorPermuter::scatter, any, any, any, any, any, any, any, any, any, any, any)
      .def("gather", &TensorPermuter::gather, any, any, any, any, any, any, any, any)
      .def("to_slabs", &TensorPermuter::to_slabs, any, any, any, any, any, any, any, any)
      .def("from_slabs", &TensorPermuter::from_slabs, any, any, any, any, any, any)
      .def("label", &TensorPermuter::label, any, any, any)
      .def("check", &TensorPermuter::check);
}

}  // namespace ferry::python
