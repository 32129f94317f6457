// From what a kernel saw when it gave up, to a record and its line.
#pragma once

#include <span>

#include "core/mailbox.hpp"
#include "runtime/lookout.hpp"

namespace ferry::runtime {

// `sightings` and `conditions` have an entry a rank.
Timeout timeout_of(const core::TimeoutReport& report, i32 rank, i32 lane,
                   std::span<const core::Sighting> sightings, std::span<const Condition> conditions,
                   const GroupOptions& options);
Timeout timeout_of(const core::Loss& loss, i32 rank, i32 lane, const Condition& condition,
                   const GroupOptions& options);

}  // namespace ferry::runtime
