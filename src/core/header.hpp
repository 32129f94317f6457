// What each rank tells every other at the start of a call.
#pragma once

#include <array>

#include "core/loops.hpp"
#include "core/quantize.hpp"

namespace ferry::core {

enum class Operation : u8 { dispatch, redispatch, combine, barrier, unknown };

// Everything on which the ranks must agree.
struct alignas(16) Shape {
  Operation operation = Operation::dispatch;
  Layout layout = Layout::compact;
  Type type = Type::byte;
  u8 scale_size = 0;
  bool weights = false;       // a float a pick travels with the rows
  bool each_row = false;      // combine: rows travel one by one, not summed
  Quantization quantization;  // `type` is then that of the rows before it
  i32 columns = 0;
  i32 row_bytes = 0;
  i32 scales = 0;
  i32 picks = 0;
  i32 experts = 0;
  i32 alignment = 0;
  u32 placement = 0;  // a hash of the table
  i32 route = 0;      // the stamp of the route that the call follows
  u64 unused = 0;     // in place of padding

  // By words, which a GPU loads all at once.
  FERRY_HD bool operator==(const Shape& other) const {
    using Words = std::array<u64, sizeof(Shape) / sizeof(u64)>;
    const auto mine = std::bit_cast<Words>(*this);
    const auto theirs = std::bit_cast<Words>(other);
    u64 differences = 0;
    for (std::size_t i = 0; i < mine.size(); ++i) differences |= mine[i] ^ theirs[i];
    return differences == 0;
  }

  // The bytes of the caller's row that make one that travels.
  [[nodiscard]] FERRY_HD i32 source_bytes_a_byte() const {
    return quantization ? quantization.elements_a_byte() * size_of(type) : 1;
  }
  [[nodiscard]] FERRY_HD i32 source_bytes() const { return columns * size_of(type); }
};
static_assert(std::has_unique_object_representations_v<Shape>);

enum class Status : u8 {
  ok,
  bad_argument,  // found on the host, which wrote the reason out
  bad_id,
  failed_route,
  stale_route,  // of another era
};

inline constexpr i32 kUnbounded = INT32_MAX;

struct alignas(16) Header {
  Shape shape;
  Status status = Status::ok;
  bool ahead = false;       // this rank has staged its whole batch, or is about to, without waiting
  bool host_waits = false;  // for the counts: another offer follows, unless the letter's suits them
  bool relays : 1 = false;  // it goes once a node, if all the others do
  bool light : 1 = false;   // it is ahead, in half of each ring: see `WindowLayout`
  bool wide : 1 = false;    // if it streams, that is by `Way::wide`
  i32 tokens = 0;
  i32 max_tokens = kUnbounded;
  i32 max_rows = kUnbounded;  // of the output, or of a slab
  i32 bad_pick = 0;
  i32 crossings = 0;  // the tokens for which the reader is this rank's gateway
  i64 bad_id = 0;

  [[nodiscard]] FERRY_HD bool is_light() const { return !FERRY_IS_LEAN && light; }
};

// If the size of a row is a multiple of this, so is the address of every row on offer.
inline constexpr i64 kRowAlignment = 16;

// Where a rank wants its rows written (dispatch), or lets them be read (combine).
struct alignas(16) Offer {
  static constexpr i64 kStaged = -1;

  i64 pool_offset = kStaged;
  i64 row_stride = 0;
  i32 slab_rows = 0;
  i32 expected_rows = 0;   // of an output that the host has made before it knows the counts
  bool withdrawn = false;  // the host could not make the output, and wrote the reason out

  // The caller keeps all of the memory, so most of it must be used.
  [[nodiscard]] FERRY_HD bool suits(i64 rows) const {
    return rows > 0 && rows <= expected_rows && 4 * rows >= 3 * i64{expected_rows};
  }
  [[nodiscard]] FERRY_HD bool in_pool() const { return pool_offset != kStaged; }
};

// Why a host refused a call, in words that follow "rank N".
struct Reason {
  static constexpr i32 kBytes = 256;
  char text[kBytes];

  // A plain assignment would hold all of it in registers.
  FERRY_HD void copy_to(Reason& other) const {
    for (const i32 i : below(kBytes)) other.text[i] = text[i];
  }
};

}  // namespace ferry::core
