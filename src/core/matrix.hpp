// Strided arrays as the protocol sees them. Strides count bytes, and offsets are 64-bit.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstring>
#include <type_traits>

#include "core/divisor.hpp"
#include "core/loops.hpp"
#include "ferry/dispatch.hpp"

namespace ferry::core {

// A row or a column. It is not negative, and a GPU multiplies in half the instructions if it knows that.
struct Subscript {
  i64 value;

  template <std::integral Integer>
  FERRY_HD Subscript(Integer index)  // NOLINT(google-explicit-constructor)
      : value(static_cast<i64>(static_cast<std::make_unsigned_t<Integer>>(index))) {}
};

template <class Byte>
struct Strided {
  Byte* data = nullptr;
  i64 row_stride = 0;
  i64 column_stride = 0;

  FERRY_HD explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] FERRY_HD Byte* address(Subscript row, Subscript column = 0) const {
    return data + row.value * row_stride + column.value * column_stride;
  }

  template <class T>
  [[nodiscard]] FERRY_HD auto& at(Subscript row, Subscript column = 0) const {
    return *reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(address(row, column));
  }
};

using Input = Strided<const byte>;
using Output = Strided<byte>;

// An array of int32 or int64.
template <class Byte>
struct Integers : Strided<Byte> {
  bool wide = false;

  // Without a branch, so that the loads of several arrays are in flight together.
  [[nodiscard]] FERRY_HD i64 get(Subscript row, Subscript column = 0) const {
    const i32* const words = &this->template at<i32>(row, column);
    const i32 low = words[0];
    const i32 high = words[wide ? 1 : 0];
    return static_cast<i64>(static_cast<u64>(wide ? high : low >> 31) << 32U | static_cast<u32>(low));
  }
  FERRY_HD void set(Subscript row, Subscript column, i32 value) const {
    if (wide) {
      this->template at<i64>(row, column) = value;
    } else {
      this->template at<i32>(row, column) = value;
    }
  }
};

// Calls `use` with an unsigned integer of `size` bytes, so that loops over opaque elements are typed.
template <class Use>
FERRY_HD void with_word(int size, Use use) {
  if (FERRY_IS_LEAN || size == 4) {
    use(u32{});
  } else if (size == 1) {
    use(u8{});
  } else if (size == 2) {
    use(u16{});
  } else {
    use(u64{});
  }
}

// Calls `use` with `type` as its template argument. It is one of those that can be summed.
template <class Use>
FERRY_HD auto with_float(Type type, Use use) {
  if (type == Type::bfloat16) return use.template operator()<Type::bfloat16>();
  if (type == Type::float16) return use.template operator()<Type::float16>();
  return use.template operator()<Type::float32>();
}

// A CPU copies elements that lie side by side in one go. Returns whether it has.
FERRY_HD bool copy_at_once([[maybe_unused]] Input from, [[maybe_unused]] Output to,
                           [[maybe_unused]] i32 count, [[maybe_unused]] i32 size) {
#ifndef __CUDA_ARCH__
  if (count > 0 && from.column_stride == size && to.column_stride == size) {
    std::memcpy(to.data, from.data, i64{count} * size);
    return true;
  }
#endif
  return false;
}

// A CPU gets ready to write as many elements again, if they lie side by side. A store of its that misses
// holds up all behind it. GCC would drop the call, unless it is inlined.
#ifdef __CUDACC__
FERRY_HD void prefetch_following(Output /*row*/, i32 /*count*/, i32 /*size*/) {}
#else
[[gnu::always_inline]] inline void prefetch_following(Output row, i32 count, i32 size) {
  const i32 bytes = row.column_stride == size ? count * size : 0;
  for (i32 line = 0; line < bytes; line += 64) __builtin_prefetch(row.data + bytes + line + 63, 1);
}
#endif

// Sets `count` bytes. A CPU's threads share out no single array.
FERRY_HD void fill([[maybe_unused]] Share share, byte* bytes, byte value, i64 count) {
#ifdef __CUDA_ARCH__
  const u32 word = static_cast<u32>(value) * 0x0101'0101U;
  const i64 vectors = reinterpret_cast<std::uintptr_t>(bytes) % 16 == 0 ? count / 16 : 0;
  for (const i64 i : share.of(vectors)) reinterpret_cast<uint4*>(bytes)[i] = {word, word, word, word};
  for (const i64 i : share.of(count - vectors * 16)) bytes[vectors * 16 + i] = value;
#else
  std::fill_n(bytes, count, value);
#endif
}

// Whether what is stored will be read again soon, and should stay in the cache while other rows stream past.
enum class Reuse : u32 { none, soon };  // NOLINT(performance-enum-size): see `Leg`

// An agent copies the first `count` elements of a row, each of `size` bytes.
template <Reuse reuse = Reuse::none, class Agent>
FERRY_HD void copy_words(const Agent& agent, Input from, Output to, i32 count, i32 size) {
  if (copy_at_once(from, to, count, size)) return;
  with_word(size, [&]<class Word>(Word) {
    for (const i32 i : by_lane(agent, count)) {
      if constexpr (reuse == Reuse::soon) {
        to.at<Word>(0, i) = from.at<Word>(0, i);
      } else {
        store_streaming(to.at<Word>(0, i), from.at<Word>(0, i));
      }
    }
  });
}

// Scales as a GEMM takes them: with two strides or in tiles, within each run of `slab_rows` rows.
struct ScaleOutput {
  static constexpr i32 kTileRows = 128;

  Output scales;                  // tiled: the row stride is that of whole tiles
  Divisor slab_rows{UINT32_MAX};  // one run
  ScaleOrder order = ScaleOrder::row_major;
  i64 slab_stride = 0;

  // Of column-major scales. A tensor map takes multiples of 16 bytes.
  FERRY_HD static i64 column_length(i64 rows) { return round_up<i64>(rows, 4); }

  [[nodiscard]] FERRY_HD Output of_row(u32 row) const {
    const auto [slab, place] = slab_rows.divide(row);
    byte* const first = order == ScaleOrder::tiled ? scales.address(place / kTileRows) +
                                                         (place % 32 * 4 + place / 32 % 4) * sizeof(u32)
                                                   : scales.address(place);
    return {first + slab * slab_stride, 0, scales.column_stride};
  }
};

}  // namespace ferry::core
