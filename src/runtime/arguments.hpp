// Checks of a call's arrays, on the host.
#pragma once

#include <fmt/format.h>

#include <initializer_list>
#include <stdexcept>

#include "backend/backend.hpp"

namespace ferry::runtime {

// What this rank did wrong, in words that follow "rank N".
class Objection : public std::runtime_error {
 public:
  template <class... Args>
  explicit Objection(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

inline constexpr i64 kAny = -1;
inline constexpr std::initializer_list<Type> kFloats{Type::bfloat16, Type::float16, Type::float32};

struct Expect {
  std::string_view name;
  std::initializer_list<Type> types = {};  // empty: any
  i64 rows = kAny;
  i64 columns = kAny;
  bool more_rows = false;   // `rows` is a minimum
  bool dense_rows = false;  // a row's elements are adjacent
};

// Each throws an `Objection` unless the array is as expected and in the device's memory.
core::Input input(const backend::Backend& backend, const ConstView& view, Expect expect);
core::Output output(const backend::Backend& backend, const View& view, const Expect& expect);

inline core::Input input(const backend::Backend& backend, const std::optional<ConstView>& view,
                         const Expect& expect) {
  return view ? input(backend, *view, expect) : core::Input{};
}

inline core::Output output(const backend::Backend& backend, const std::optional<View>& view,
                           const Expect& expect) {
  return view ? output(backend, *view, expect) : core::Output{};
}

// What the caller calls an array.
inline std::string_view name_or(const ConstView& view, std::string_view usual) {
  return view.name != nullptr ? view.name : usual;
}

void check_range(std::string_view name, i64 value, i64 least, i64 most);

void check_columns(std::string_view name, const ConstView& view, i64 most);

// The bytes of one row of `view`, which must have some.
i32 row_bytes(std::string_view name, const ConstView& view);

// An array that Ferry made, and so needs no check.
inline core::Output strided(const View& view) {
  const i64 size = size_of(view.type);
  return {static_cast<byte*>(view.data), view.row_stride * size, view.column_stride * size};
}

}  // namespace ferry::runtime
