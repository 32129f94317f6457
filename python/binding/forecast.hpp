// What the next dispatch that waits for its counts will probably need.
//
// Its rows cannot move until the host has made the outputs. So while sizes are steady, the host makes them
// during the wait, as large as they have lately been.
#pragma once

#include <nanobind/nanobind.h>

#include <array>

#include "ferry/dispatch.hpp"

namespace ferry::python {

namespace nb = nanobind;

template <class T>
using ByPart = std::array<T, static_cast<std::size_t>(Part::weights) + 1>;

// The room of one output.
struct Room {
  nb::object dtype;
  std::size_t bytes = 0;

  // A tensor keeps all of its room, so it must use most of it.
  [[nodiscard]] bool suits(const Room& needed) const {
    return dtype.is(needed.dtype) && needed.bytes <= bytes && 4 * needed.bytes >= 3 * bytes;
  }
};

// Whoever uses it holds the GIL.
class Forecast {
 public:
  // Without bytes, if there is no telling.
  [[nodiscard]] Room room() const { return steady_ ? largest_ : Room{}; }

  void note(const Room& needed) {
    // Beside the time of so many bytes, the host's does not count.
    constexpr std::size_t kMostBytes = std::size_t{128} << 20U;
    const bool smaller = largest_.suits(needed);
    const bool larger = needed.suits(largest_);
    if (!smaller) largest_ = needed;
    steady_ = (smaller || larger) && largest_.bytes <= kMostBytes;
  }

 private:
  Room largest_;  // since sizes last jumped
  bool steady_ = false;
};

}  // namespace ferry::python
