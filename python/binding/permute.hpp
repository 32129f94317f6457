// The permutes, on tensors. ferry/_core.pyi has the types of the arguments.
#pragma once

#include <nanobind/nanobind.h>

namespace ferry::python {

void bind_permuter(nanobind::module_& m);

}  // namespace ferry::python
