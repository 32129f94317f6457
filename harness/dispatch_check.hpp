// Compares every element of a dispatch's results with the model.
#pragma once

#include <fmt/format.h>

#include <stdexcept>

#include "harness/machine.hpp"
#include "harness/model.hpp"

namespace ferry::harness {

class Mismatch : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

void expect_bytes(std::span<const std::byte> found, std::span<const std::byte> expected,
                  std::string_view what, std::int64_t index);

template <class T>
void expect_equal(const std::vector<T>& found, const std::vector<T>& expected, std::string_view what) {
  if (found.size() != expected.size()) {
    throw Mismatch(fmt::format("{} has {} elements, not {}", what, found.size(), expected.size()));
  }
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (found[i] != expected[i])
      throw Mismatch(fmt::format("{}[{}] is {}, not {}", what, i, found[i], expected[i]));
  }
}

void check_dispatch(const Scenario& scenario, const Model& model, Machine& machine, const Received& received);

}  // namespace ferry::harness
