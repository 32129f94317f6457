#include "runtime/arguments.hpp"

#include <algorithm>

#include "runtime/messages.hpp"

namespace ferry::runtime {
namespace {

void check_type(const ConstView& view, const Expect& expect) {
  const bool any = expect.types.size() == 0 && size_of(view.type) != 0;
  if (any || std::find(expect.types.begin(), expect.types.end(), view.type) != expect.types.end()) return;
  std::string names = expect.types.size() == 0 ? "a ferry::Type" : "";
  for (const Type type : expect.types)
    names += fmt::format("{}{}", names.empty() ? "" : " or ", name_of(type));
  throw Objection("passed {} of type {}; expected {}", expect.name, name_of(view.type), names);
}

void check_shape(const ConstView& view, const Expect& expect) {
  const bool rows_fit =
      expect.rows == kAny || view.rows == expect.rows || (expect.more_rows && view.rows > expect.rows);
  if (view.rows < 0 || view.columns < 0 || !rows_fit ||
      (expect.columns != kAny && view.columns != expect.columns)) {
    const auto size = [](i64 wanted) { return wanted == kAny ? "any" : std::to_string(wanted); };
    throw Objection("passed {} of shape [{}, {}]; expected [{}{}, {}]", expect.name, view.rows, view.columns,
                    size(expect.rows), expect.more_rows ? " or more" : "", size(expect.columns));
  }
}

void check_memory(const backend::Backend& backend, const ConstView& view, const Expect& expect) {
  if (view.rows == 0 || view.columns == 0) return;
  if (view.row_stride < 0 || view.column_stride < 0 ||
      (expect.dense_rows && view.columns > 1 && view.column_stride != 1)) {
    throw Objection("passed {} with strides ({}, {}); expected {}", expect.name, view.row_stride,
                    view.column_stride, expect.dense_rows ? "contiguous rows" : "none to be negative");
  }
  if (view.data == nullptr)
    throw Objection("passed a null pointer for {} of {} rows", expect.name, view.rows);
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.type) != 0) {
    throw Objection("passed {} at {}, which is not aligned for {}", expect.name, view.data,
                    name_of(view.type));
  }
  if (const auto kind = backend.foreign(view.data)) {
    throw Objection("passed {} at {}, which is {}; copy it to the group's device", expect.name, view.data,
                    *kind);
  }
}

}  // namespace

core::Input input(const backend::Backend& backend, const ConstView& view, Expect expect) {
  expect.name = name_or(view, expect.name);
  check_type(view, expect);
  check_shape(view, expect);
  check_memory(backend, view, expect);
  const i64 size = size_of(view.type);
  return {static_cast<const byte*>(view.data), view.row_stride * size, view.column_stride * size};
}

core::Output output(const backend::Backend& backend, const View& view, const Expect& expect) {
  input(backend, ConstView(view), expect);
  const bool by_row = view.row_stride >= view.columns * view.column_stride;
  const bool by_column = view.column_stride >= view.rows * view.row_stride;
  const bool distinct = (view.columns <= 1 || view.column_stride > 0) &&
                        (view.rows <= 1 || view.row_stride > 0) &&
                        (view.rows <= 1 || view.columns <= 1 || by_row || by_column);
  if (!distinct) {
    throw Objection("passed {} with strides ({}, {}), so its elements overlap", name_or(view, expect.name),
                    view.row_stride, view.column_stride);
  }
  return strided(view);
}

void check_range(std::string_view name, i64 value, i64 least, i64 most) {
  if (value < least || value > most)
    throw Objection("passed {} for {}; expected {} to {}", value, name, least, most);
}

void check_columns(std::string_view name, const ConstView& view, i64 most) {
  if (view.columns >= 1 && view.columns <= most) return;
  check_range(fmt::format("the columns of {}", name_or(view, name)), view.columns, 1, most);
}

i32 row_bytes(std::string_view name, const ConstView& view) {
  constexpr i64 kMaxRowBytes = i64{1} << 28;
  check_columns(name, view, kMaxRowBytes / size_of(view.type));
  return static_cast<i32>(view.columns * size_of(view.type));
}

}  // namespace ferry::runtime
