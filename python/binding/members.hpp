// Who is in a group: how its ranks meet, and the calls of one that masks.
#pragma once

#include "group.hpp"

namespace ferry::python {

// `all_gather` is None for a replacement. `store` is None, or its set and get.
Membership membership_of(int rank, int ranks, const nb::object& all_gather, const nb::object& store);

void bind_masking(nb::module_& m, nb::class_<TensorGroup>& bound);

}  // namespace ferry::python
