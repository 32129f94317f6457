// Strided arrays as the protocol sees them. Strides count bytes, and offsets are 64-bit.
#pragma once

#include <type_traits>

#include "core/loops.hpp"

namespace ferry::core {

template <class Byte>
struct Strided {
  Byte* data = nullptr;
  i64 row_stride = 0;
  i64 column_stride = 0;

  FERRY_HD explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] FERRY_HD Byte* address(i64 row, i64 column = 0) const {
    return data + row * row_stride + column * column_stride;
  }

  template <class T>
  [[nodiscard]] FERRY_HD auto& at(i64 row, i64 column = 0) const {
    return *reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(address(row, column));
  }
};

using Input = Strided<const byte>;
using Output = Strided<byte>;

// Calls `use` with an unsigned integer of `size` bytes, so that loops over opaque elements are typed.
template <class Use>
FERRY_HD void with_word(int size, Use use) {
  if (size == 4) {
    use(u32{});
  } else if (size == 1) {
    use(u8{});
  } else if (size == 2) {
    use(u16{});
  } else {
    use(u64{});
  }
}

}  // namespace ferry::core
