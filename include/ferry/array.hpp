// Two-dimensional arrays, in the memory of a group's device.
#pragma once

#include <cstdint>
#include <memory>

namespace ferry {

/// `byte` stands for anything that Ferry only carries: FP8, packed FP4, UE8M0 scales, a mask.
enum class Type : std::uint8_t { byte, int32, int64, float16, bfloat16, float32 };

constexpr int size_of(Type type) {
  switch (type) {
    case Type::byte:
      return 1;
    case Type::float16:
    case Type::bfloat16:
      return 2;
    case Type::int32:
    case Type::float32:
      return 4;
    case Type::int64:
      return 8;
  }
  return 0;
}

/// An array that Ferry reads. Strides count elements; `data` may be null if there are none.
struct ConstView {
  const void* data = nullptr;
  Type type = Type::byte;
  std::int64_t rows = 0;
  std::int64_t columns = 1;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;
  const char* name = nullptr;  ///< What errors call it. Default: the name of the field that it is passed in.
};

/// An array that Ferry writes.
struct View {
  void* data = nullptr;
  Type type = Type::byte;
  std::int64_t rows = 0;
  std::int64_t columns = 1;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;
  const char* name = nullptr;

  operator ConstView() const { return {data, type, rows, columns, row_stride, column_stride, name}; }
};

/// A view that shares ownership of its memory, which outlasts later calls and the group itself.
///
/// On a GPU, memory goes back to the stream that it was made for. Keep an array until other streams are done
/// with it, and for as long as a graph uses it unless it was made during that graph's capture.
struct Array : View {
  std::shared_ptr<void> storage;
};

}  // namespace ferry
