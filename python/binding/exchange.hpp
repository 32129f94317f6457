// DLPack's exchange interface, through which torch describes a tensor with no call into Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace ferry::python {

namespace nb = nanobind;

// Valid until the tensor is changed or Python runs again. Strides count elements.
using Description = nb::dlpack::dltensor;

class Exchange {
 public:
  explicit Exchange(nb::handle tensor_type)
      : table_(static_cast<const Table*>(
            nb::cast<nb::capsule>(tensor_type.attr("__dlpack_c_exchange_api__")).data())) {
    if (table_->major != 1) throw nb::import_error("ferry: this torch speaks a DLPack other than 1.x");
  }

  [[nodiscard]] Description describe(nb::handle tensor) const {
    Description description;
    if (table_->describe(tensor.ptr(), &description) != 0) throw nb::python_error();
    return description;
  }

 private:
  // The start of `DLPackExchangeAPI`.
  struct Table {
    std::uint32_t major, minor;
    const void* older;
    const void* owning_functions[3];
    int (*describe)(void* tensor, Description* out);
  };

  const Table* table_;
};

}  // namespace ferry::python
