// The rows that the next dispatch that waits for its counts will probably need: see `Outputs::expected_rows`.
#pragma once

#include <algorithm>
#include <cstdint>

namespace ferry::python {

// While sizes are steady, it expects the largest of them. Whoever uses it holds the GIL.
class Forecast {
 public:
  // 0: there is no telling.
  [[nodiscard]] std::int64_t rows(std::int64_t row_bytes) const {
    // Beside the time of more bytes, the host's does not count, and the memory to spare would.
    constexpr std::int64_t kMostBytes = std::int64_t{256} << 20U;
    return steady_ && row_bytes <= kMostBytes / std::max<std::int64_t>(largest_, 1) ? largest_ : 0;
  }

  void note(std::int64_t rows) {
    const auto [less, more] = std::minmax(rows, largest_);
    steady_ = 4 * less >= 3 * more;  // the range that `Outputs::expected_rows` accepts
    largest_ = steady_ ? more : rows;
  }

 private:
  std::int64_t largest_ = 0;  // since sizes last jumped
  bool steady_ = false;
};

}  // namespace ferry::python
