#include "tensors.hpp"

#include <algorithm>
#include <climits>

#include "reporting.hpp"

namespace ferry::python {
namespace {

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }
std::string kind_of(nb::handle object) {
  return object.is_none() ? "None" : "a " + text_of(object.type().attr("__name__"));
}

nb::dlpack::device place_of(nb::handle device) {
  const nb::object index = device.attr("index");
  if (index.is_none()) return {nb::device::cpu::value, 0};
  return {nb::device::cuda::value, nb::cast<int>(index)};
}

}  // namespace

GroupOptions options_on(nb::handle device) {
  const nb::dlpack::device place = place_of(device);
  return {.device = place.device_type == nb::device::cuda::value ? Device::cuda : Device::cpu,
          .cuda_device = place.device_id,
          .check_pointers = false,  // a tensor knows its device
          .log = write_log};
}

Torch::Torch(nb::object device, Names names)
    : device_(std::move(device)),
      place_(place_of(device_)),
      names_(std::move(names)),
      dtype_(interned("dtype")),
      keywords_(nb::make_tuple(dtype_, interned("device"))) {
  std::ranges::transform(std::array{"bool", "int32", "int64", "float16", "bfloat16", "float32"},
                         dtypes_.begin(), [&](const char* name) -> nb::object { return torch_.attr(name); });
}

const char* Torch::name_of(const char* name) const {
  const auto found = names_.find(std::string_view(name));
  return found == names_.end() ? name : found->second.c_str();
}

Type Torch::type_of(nb::handle tensor, const Wanted& wanted) const {
  const nb::object dtype = dtype_of(tensor);
  for (const Type type : wanted.types) {
    if (dtype.is(dtype_of(type))) return type;
  }
  if (wanted.types.size() > 0) {
    std::string expected;
    for (const Type type : wanted.types)
      expected += (expected.empty() ? "" : " or ") + text_of(dtype_of(type));
    throw Complaint("passed {} of dtype {}; expected {}", name_of(wanted.name), text_of(dtype), expected);
  }
  const auto* const known = std::ranges::find_if(dtypes_, [&](nb::handle other) { return dtype.is(other); });
  if (known != dtypes_.end()) return static_cast<Type>(known - dtypes_.begin());
  // Ferry only carries the others, so any type of their size will do.
  const int size = nb::cast<int>(dtype.attr("itemsize"));
  for (const Type type : {Type::byte, Type::float16, Type::int32, Type::int64}) {
    if (size_of(type) == size) return type;
  }
  throw Complaint("passed {} of dtype {}; expected at most 8 bytes an element", name_of(wanted.name),
                  text_of(dtype));
}

Description Torch::describe(nb::handle tensor, const char* name) const {
  if (PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) == 0)
    throw Complaint("passed {} for {}; expected a tensor", kind_of(tensor), name);
  try {
    const Description found = exchange_.describe(tensor);
    if (found.device.device_type == place_.device_type && found.device.device_id == place_.device_id)
      return found;
  } catch (const nb::python_error&) {
    if (tensor.attr("device").equal(device_))
      throw Complaint("passed {} that is sparse, quantized or fake; expected a plain tensor", name);
  }
  throw Complaint("passed {} on device {}; expected {}", name, text_of(tensor.attr("device")),
                  text_of(device_));
}

View Torch::view(nb::handle tensor, const Wanted& wanted) const {
  const char* const name = name_of(wanted.name);
  const auto shape = [&] { return text_of(nb::list(nb::handle(tensor.attr("shape")))); };
  const Description found = describe(tensor, name);
  const int dimensions = wanted.dimensions + (wanted.slab_rows ? 1 : 0);
  if (found.ndim != dimensions) {
    throw Complaint("passed {} of shape {}; expected {} dimension{}", name, shape(), dimensions,
                    dimensions > 1 ? "s" : "");
  }
  View view{found.data, Type::byte, found.shape[0], 1, found.strides[0], 1, name};
  if (wanted.dimensions == 2) {
    view.columns = found.shape[dimensions - 1];
    view.column_stride = found.strides[dimensions - 1];
  }
  if (wanted.slab_rows) {
    const std::int64_t rows = found.shape[1];
    if (rows != *wanted.slab_rows)
      throw Complaint("passed {} of shape {}; expected slabs of {} rows", name, shape(), *wanted.slab_rows);
    if (view.rows > 1 && rows > 1 && view.row_stride != rows * found.strides[1]) {
      throw Complaint("passed {} with strides {}; expected no gaps between its slabs", name,
                      text_of(tensor.attr("stride")()));
    }
    view.rows *= rows;
    if (rows > 1) view.row_stride = found.strides[1];
  }
  view.type = type_of(tensor, wanted);
  return view;
}

std::optional<View> Torch::optional_view(nb::handle tensor, const Wanted& wanted) const {
  if (tensor.is_none()) return std::nullopt;
  return view(tensor, wanted);
}

std::int64_t Torch::integer(nb::handle value, const char* name) const {
  std::int64_t number = 0;
  if (nb::try_cast(value, number)) return number;
  throw Complaint("passed {} for {}; expected an integer of at most 64 bits", nb::repr(value).c_str(),
                  name_of(name));
}

int Torch::small_integer(nb::handle value, const char* name) const {
  const std::int64_t number = integer(value, name);
  if (number >= INT_MIN && number <= INT_MAX) return static_cast<int>(number);
  throw Complaint("passed {} for {}; expected an integer of at most 32 bits", number, name_of(name));
}

nb::object Torch::empty(const Form& form, nb::handle dtype) const {
  const std::array arguments{form.sizes.ptr(), form.strides.ptr(), dtype.ptr(), device_.ptr()};
  PyObject* const tensor = PyObject_Vectorcall(empty_strided_.ptr(), arguments.data(), 2, keywords_.ptr());
  if (tensor == nullptr) throw nb::python_error();
  return nb::steal(tensor);
}

}  // namespace ferry::python
